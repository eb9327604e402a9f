"""Two faults that mAP hardly sees: labels that flip, and boxes of classes that are not there."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from experiments.plus.trials import rows_by_frame
from trust_jax.data.labels.table import Labels, Role
from trust_jax.detection.boxes import iou
from trust_jax.runs.results import BoxTable

_MIN_OVERLAP = 0.5


class Flips(NamedTuple):
    """How often the labelled objects were found, and how often their class then changed."""

    flips: int
    sightings: int
    tracks: int


def count_flips(labels: Labels, found: BoxTable, threshold: float) -> Flips:
    """Follows the labelled tracks, so that a method needs no tracks of its own.

    Each box from `threshold` up belongs to the object that it overlaps most, whatever its class.
    An object's class in a frame is that of its best box. A flip is a change since the last frame
    in which the object had one.
    """
    objects = labels.role == Role.OBJECT
    latest: dict[int, int] = {}
    flips = sightings = 0
    for frame, rows in enumerate(rows_by_frame(found, found.score >= threshold)):
        present = np.flatnonzero(objects & (labels.frame == frame))
        if not len(present):
            continue
        rows = rows[np.argsort(found.score[rows])]  # So that the best box is written last.
        overlap = iou(found.box[rows, None], labels.box[present])
        hit = overlap.max(axis=1) >= _MIN_OVERLAP
        owners = labels.track_id[present[overlap.argmax(axis=1)]]
        now = dict(zip(owners[hit].tolist(), found.label[rows[hit]].tolist(), strict=True))
        flips += sum(latest.get(track, label) != label for track, label in now.items())
        sightings += len(now)
        latest |= now
    return Flips(flips, sightings, len(np.unique(labels.track_id[objects])))


def count_absent(found: BoxTable, absent: Collection[str], threshold: float) -> int:
    """Returns how many boxes from `threshold` up name one of the `absent` classes."""
    is_absent = np.array([name in absent for name in found.class_names])
    return int(np.sum(is_absent[found.label] & (found.score >= threshold)))
