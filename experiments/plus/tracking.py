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


def measure() -> Output:
    sections, details = ["# Tracking"], {}
    for name in FLAGS.sets:
        videos = trials.load(name)
        counts, tracks_per_object = _ours(videos)
        for peer in peers.PEERS:
            counts |= _theirs(peer, videos)
        details[name] = rows = {
            tracker: [x for part in trials.parts(videos, own).values() for x in _scores(part)]
            for tracker, own in counts.items()
        }
        header = [name, "HOTA, held out", "IDF1, held out", "HOTA, all", "IDF1, all"]
        sections += [
            markdown(header, [[tracker, *row] for tracker, row in rows.items()]),
            f"Offline tracks per labelled object found: {tracks_per_object:.2f}.",
        ]
    return Output("\n\n".join(sections), details, None)


def _scores(counts: Sequence[TrackCounts]) -> tuple[float, float]:
    return pooled_tracking(counts)[:2]


def _ours(videos: Sequence[Trial]) -> tuple[dict[str, list[TrackCounts]], float]:
    counts: dict[str, list[TrackCounts]] = {}
    tracks = objects = 0.0
    for video in videos:
        for name, found in video.causal_and_offline().items():
            counts.setdefault(name, []).append(
                count_tracks(video.alignment, found, video.threshold)
            )
        shown = video.shown(found)
        tracks, objects = tracks + shown.found_tracks, objects + shown.found_objects
    return counts, tracks / objects


def _theirs(peer: str, videos: Sequence[Trial]) -> dict[str, list[TrackCounts]]:
    """The peer is tuned on the fitted half of this benchmark alone."""
    candidates, everyone = peers.candidates(peer, FLAGS.trials), range(len(videos))

    @functools.cache
    def tracked(candidate: int, index: int) -> BoxTable:
        found, fps = _detector_boxes(videos[index]), videos[index].recording.fps
        ids = peers.track_ids(peer, candidates[candidate], found, fps)
        return dataclasses.replace(found, track_id=ids)

    @functools.cache
    def counted(candidate: int, index: int) -> TrackCounts:
        return count_tracks(videos[index].alignment, tracked(candidate, index), 0)

    fitted = [index for index in everyone if not videos[index].held_out]
    best = max(range(len(candidates)), key=lambda k: _scores([counted(k, i) for i in fitted]))
    filled = (peers.filled(tracked(best, i), videos[i].recording.fps) for i in everyone)
    return {
        peer: [counted(0, index) for index in everyone],
        f"{peer}, tuned": [counted(best, index) for index in everyone],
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
