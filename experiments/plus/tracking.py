"""HOTA and IDF1 of trust_plus and of other trackers on public benchmarks, from the same boxes.

python -m experiments.plus.tracking --data=DATA
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import flags

from experiments.harness import Output
from experiments.plus import peers, trials
from experiments.plus.trials import Trial
from trust_jax.evaluation.report import markdown
from trust_jax.evaluation.tracking import TrackCounts, count_tracks, pooled_tracking
from trust_jax.runs.results import BoxTable

FLAGS = flags.FLAGS
_LIBRARY = ", the library's constants"


def measure() -> Output:
    sections, details = ["# Tracking"], {}
    for name in FLAGS.sets:
        videos = trials.load(name)
        rows = _ours(videos, "") | _ours([x._replace(fit=None) for x in videos], _LIBRARY)
        for peer in peers.PEERS:
            rows |= {tracker: _scores(each) for tracker, each in _theirs(peer, videos).items()}
        details[name] = rows
        header = [name, "HOTA", "IDF1", "Tracks for each object found"]
        sections.append(markdown(header, [[tracker, *row] for tracker, row in rows.items()]))
    return Output("\n\n".join(sections), details, None)


def _scores(counts: Sequence[TrackCounts], tracks_per_object: str = "") -> list[Any]:
    return [*pooled_tracking(counts)[:2], tracks_per_object]


def _ours(videos: Sequence[Trial], suffix: str) -> dict[str, list[Any]]:
    rows, passes = {}, [video.causal_and_offline() for video in videos]
    for name in passes[0]:
        runs = [(video, found[name]) for video, found in zip(videos, passes, strict=True)]
        counts = [count_tracks(video.alignment, found, video.threshold) for video, found in runs]
        shown = [video.shown(found) for video, found in runs]
        ratio = sum(x.found_tracks for x in shown) / sum(x.found_objects for x in shown)
        rows[name + suffix] = _scores(counts, f"{ratio:.2f}")
    return rows


def _theirs(peer: str, videos: Sequence[Trial]) -> dict[str, list[TrackCounts]]:
    """Each video gets the settings that are best on the other half of its own benchmark."""
    candidates, everyone = peers.candidates(peer, FLAGS.trials), range(len(videos))

    @functools.cache
    def tracked(candidate: int, index: int) -> BoxTable:
        found, fps = _detector_boxes(videos[index]), videos[index].recording.fps
        ids = peers.track_ids(peer, candidates[candidate], found, fps)
        return dataclasses.replace(found, track_id=ids)

    @functools.cache
    def counted(candidate: int, index: int) -> TrackCounts:
        return count_tracks(videos[index].alignment, tracked(candidate, index), 0)

    def best(index: int) -> int:
        others = [i for i in everyone if videos[i].held_out != videos[index].held_out]
        return max(range(len(candidates)), key=lambda k: _scores([counted(k, i) for i in others]))

    filled = (peers.filled(tracked(best(i), i), videos[i].recording.fps) for i in everyone)
    return {
        peer: [counted(0, index) for index in everyone],
        f"{peer}, tuned": [counted(best(index), index) for index in everyone],
        f"{peer}, tuned and filled": [
            count_tracks(video.alignment, found, 0)
            for video, found in zip(videos, filled, strict=True)
        ],
    }


def _detector_boxes(video: Trial) -> BoxTable:
    frames: Any = next(video.recording.chunks(len(video.recording)))
    rows = np.nonzero(frames.scores > 0)
    columns = frames.boxes[rows], frames.scores[rows], frames.class_probs[rows].argmax(axis=-1)
    names, untracked = video.recording.spec.class_names, np.full_like(rows[0], -1)
    return BoxTable(names, len(video.recording), rows[0], *columns, untracked)


if __name__ == "__main__":
    flags.DEFINE_list("sets", list(trials.BENCHMARKS), "The benchmarks to run.")
    flags.DEFINE_integer("trials", 6, "How many settings each peer tries.", 1)
    trials.main("tracking", measure)
