"""The trackers of the `trackers` package, on a recording's boxes. None of them sees pixels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import supervision
import trackers

from experiments.plus.trials import Ranges, rows_by_frame
from trust_jax.runs.results import BoxTable

_SHARED: Ranges = {
    "lost_track_buffer": (10, 90),
    "minimum_consecutive_frames": (1, 3),
    "high_conf_det_threshold": (0.6, 0.95),
}


class Peer(NamedTuple):
    """A tracker's constructor, and the ranges to search, which suit scores that crowd near 1."""

    make: Callable[..., Any]
    ranges: Ranges


PEERS = {
    "ByteTrack": Peer(
        trackers.ByteTrackTracker,
        {
            **_SHARED,
            "track_activation_threshold": (0.7, 0.97),
            "minimum_iou_threshold": (0.05, 0.3),
        },
    ),
    "OC-SORT": Peer(
        trackers.OCSORTTracker,
        {
            **_SHARED,
            "minimum_iou_threshold": (0.1, 0.35),
            "direction_consistency_weight": (0.0, 0.3),
        },
    ),
    "BoT-SORT": Peer(
        functools.partial(trackers.BoTSORTTracker, enable_cmc=False),
        {
            **_SHARED,
            "track_activation_threshold": (0.7, 0.97),
            "minimum_iou_threshold_first_assoc": (0.05, 0.3),
            "minimum_iou_threshold_second_assoc": (0.2, 0.6),
        },
    ),
}


def as_frames(found: BoxTable, floor: float) -> list[supervision.Detections]:
    """Returns each frame's boxes that score `floor` or more, with their rows in `found`."""
    return [
        supervision.Detections(found.box[rows], confidence=found.score[rows], data={"row": rows})
        for rows in rows_by_frame(found, found.score >= floor)
    ]


def tracked(found: BoxTable, tracker: Any, floor: float) -> BoxTable:
    """Returns `found` with the ids that a fresh `tracker` gives to its boxes from `floor` up."""
    ids = np.full(len(found.score), -1)
    for answer in map(tracker.update, as_frames(found, floor)):
        if len(answer):
            ids[answer.data["row"]] = answer.tracker_id
    return dataclasses.replace(found, track_id=ids)
