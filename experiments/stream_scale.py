"""What a `Tracker` loses by knowing neither the score scale, nor the image's size, nor the time.

python -m experiments.stream_scale --data=DATA
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import supervision

from experiments.harness import Output
from experiments.mimic import mimic_grounding_dino
from experiments.plus import trials
from experiments.plus.detection import yolo_like
from experiments.plus.trials import Trial
from trust_jax import Tracker
from trust_jax.evaluation.report import markdown
from trust_jax.evaluation.tracking import ShownCounts, count_shown, count_tracks, pooled_tracking
from trust_jax.runs.results import BoxTable

_WAYS = {
    "Replay": lambda video: _replayed(video),
    "Tracker, whole file's scale": lambda video: _tracked(video, video.recording.spec.score_scale),
    "Tracker": lambda video: _tracked(video),
    "Tracker, no times": lambda video: _tracked(video, has_times=False),
}


def measure() -> Output:
    clips = trials.load("Clips")
    sets = {name: trials.load(name) for name in trials.BENCHMARKS} | {
        "Clips, DETR": clips,
        "Clips, YOLO-like": [yolo_like(video) for video in clips],
        "Clips, Grounding DINO-like": [
            video._replace(recording=mimic_grounding_dino(video.recording, num_queries=300))
            for video in clips
        ],
    }
    details = {
        name: {way: _scores(videos, list(map(shown, videos))) for way, shown in _WAYS.items()}
        for name, videos in sets.items()
    }
    rows = [
        [name, *(f"{hota:.1f} / {f1:.1f}" for hota, f1 in ways.values())]
        for name, ways in details.items()
    ]
    return Output(f"# HOTA / mean F1\n\n{markdown(['Boxes', *_WAYS], rows)}", details, None)


def _replayed(video: Trial) -> BoxTable:
    found = video.boxes()
    return found.select(found.score >= video.threshold)


def _tracked(video: Trial, score_scale: Any = None, has_times: bool = True) -> BoxTable:
    """Returns the boxes that have an id."""
    names, parts = video.recording.spec.class_names, []
    tracker = Tracker(names, score_scale=score_scale)
    frames: Any = next(video.recording.chunks(len(video.recording)))
    for boxes, scores, probs, time in zip(*frames[:3], video.recording.times, strict=True):
        rows = scores > 0
        given = supervision.Detections(boxes[rows], None, scores[rows], probs[rows].argmax(axis=-1))
        found: Any = tracker.update(given, time=time if has_times else None)
        columns = found.xyxy, found.confidence, found.class_id, found.tracker_id
        parts.append(BoxTable(names, 1, np.zeros(len(found), int), *columns))
    table = BoxTable.concatenate(parts)
    return table.select(table.track_id >= 0)


def _scores(videos: Sequence[Trial], shown: Sequence[BoxTable]) -> tuple[float, float]:
    tracks, f1 = [], []
    for video, found in zip(videos, shown, strict=True):
        tracks.append(count_tracks(video.alignment, found, 0))
        counts = count_shown(video.alignment, found, 0).values()
        total = ShownCounts._make(np.sum(list(counts), axis=0))
        f1.append(200 * total.hits / (total.boxes + total.true_boxes))
    return pooled_tracking(tracks)[0], float(np.mean(f1))


if __name__ == "__main__":
    trials.main("stream_scale", measure)
