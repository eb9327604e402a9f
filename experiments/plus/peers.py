"""The trackers of the `trackers` package, on a recording's boxes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import supervision
import trackers

from trust_jax.runs.results import BoxTable

_SHARED = {"lost_track_buffer": (15, 120), "high_conf_det_threshold": (0.4, 0.8)}
_BIRTH = {"track_activation_threshold": (0.5, 0.85)}
_TWO_ROUNDS = {
    "minimum_iou_threshold_first_assoc": (0.05, 0.3),
    "minimum_iou_threshold_second_assoc": (0.2, 0.6),
}

PEERS: dict[str, tuple[Callable[..., Any], dict[str, tuple[float, float]]]] = {
    "ByteTrack": (trackers.ByteTrackTracker, _BIRTH | {"minimum_iou_threshold": (0.05, 0.3)}),
    "OC-SORT": (
        trackers.OCSORTTracker,
        {"minimum_iou_threshold": (0.1, 0.35), "direction_consistency_weight": (0.0, 0.3)},
    ),
    "BoT-SORT": (
        functools.partial(trackers.BoTSORTTracker, enable_cmc=False),
        _BIRTH | _TWO_ROUNDS,
    ),
    "C-BIoU": (trackers.CBIoUTracker, _BIRTH | _TWO_ROUNDS),
}
"""Each tracker's constructor, and the ranges of its own settings that are worth searching."""

_MAX_GAP_SECONDS, _MIN_TRACK_SECONDS = 1.0, 0.3


def candidates(peer: str, count: int) -> list[dict[str, Any]]:
    """The defaults, then seeded uniform draws."""
    rng = np.random.default_rng(0)

    def draw(low: float, high: float) -> float:
        return round(rng.uniform(low, high), None if isinstance(low, int) else 2)

    ranges = _SHARED | PEERS[peer][1]
    return [{}, *({name: draw(*ends) for name, ends in ranges.items()} for _ in range(count - 1))]


def track_ids(
    peer: str, settings: dict[str, Any], found: BoxTable, fps: float, images: Any = None
) -> np.ndarray:
    """Returns the id that `peer` gives each box, or -1. Each class has a tracker of its own."""
    ids = np.full(len(found.score), -1)
    for label in np.unique(found.label):
        tracker, first = PEERS[peer][0](frame_rate=fps, **settings), ids.max() + 1
        own = np.flatnonzero(found.label == label)
        frames = np.split(own, np.searchsorted(found.frame[own], range(1, found.num_frames)))
        for frame, rows in enumerate(frames):
            image = images and np.ascontiguousarray(images[frame][..., ::-1])  # OpenCV's order.
            given = supervision.Detections(
                found.box[rows], confidence=found.score[rows], data={"row": rows}
            )
            if len(answer := tracker.update(given, image)):
                ids[answer["row"]] = np.where(answer.tracker_id < 0, -1, first + answer.tracker_id)
    return ids


def filled(found: BoxTable, fps: float) -> BoxTable:
    """The usual offline pass: it drops short tracks, and fills short gaps with straight lines."""
    parts = []
    for track in np.unique(found.track_id[found.track_id >= 0]):
        own = found.select(found.track_id == track)
        if len(own.frame) >= _MIN_TRACK_SECONDS * fps:
            frame = np.arange(own.frame[0], own.frame[-1] + 1)
            after = np.searchsorted(own.frame, frame)
            gap = np.diff(own.frame, prepend=own.frame[0])[after]
            frame = frame[(own.frame[after] == frame) | (gap <= _MAX_GAP_SECONDS * fps)]
            box = np.column_stack([np.interp(frame, own.frame, edge) for edge in own.box.T])
            parts.append((frame, box, *(np.full(len(frame), x) for x in (1, own.label[0], track))))
    if not parts:
        return found.select(np.zeros(len(found.frame), bool))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    names = "frame", "box", "score", "label", "track_id"
    return dataclasses.replace(found, **{k: x[order] for k, x in zip(names, columns, strict=True)})
