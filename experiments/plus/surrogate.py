"""Stand-ins for HOTA, mAP@0.5 and F1 that take milliseconds, to steer a search.

Each box is tied to its nearest object once, whatever its score or id, where the real metrics solve
an assignment. No reported figure comes from here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from trust_jax.data.labels.table import Role
from trust_jax.detection import boxes
from trust_jax.evaluation.alignment import Alignment
from trust_jax.filters.arrays import TINY
from trust_jax.runs.results import BoxTable

Indices = Int[np.ndarray, " boxes"]
Values = Float[np.ndarray, " boxes"]

_FULL_CLASS = 200  # A class of fewer labelled boxes counts for less, as its AP is mostly noise.


class Judged(NamedTuple):
    """The boxes of one video that count, ordered by their nearest labels and then best first.

    Attributes:
        rows: Where each is among all the boxes.
        label: Its class.
        nearest: The row of the label that it overlaps most.
        overlap: Their IoU, or 0 if that label is not an object.
        identity: That label's object.
        object_frames: How often each object is labelled.
        class_frames: How often each class is labelled.
    """

    rows: Indices
    label: Indices
    nearest: Indices
    overlap: Values
    identity: Indices
    object_frames: Int[np.ndarray, " objects"]
    class_frames: Int[np.ndarray, " classes"]

    @classmethod
    def of(cls, alignment: Alignment, found: BoxTable) -> Judged:
        labels, label = alignment.labels, alignment.label_of[found.label]
        is_object = (labels.role == Role.OBJECT) & alignment.requested[labels.label]
        box, own = _same_frame(found.frame, labels.frame)
        alike = (label[box] == labels.label[own]) & (labels.role[own] != Role.UNSCORED)
        box, own = box[alike], own[alike]
        a, b, is_region = found.box[box], labels.box[own], labels.role[own] == Role.REGION
        shared = boxes.intersection(a, b)
        iou = ~is_region * shared / (boxes.area(a) + boxes.area(b) - shared + TINY)

        overlap, nearest = np.zeros(len(label)), np.zeros(len(label), int)
        np.maximum.at(overlap, box, iou)
        nearest[box[iou == overlap[box]]] = own[iou == overlap[box]]
        is_excused = boxes.sizes(found.box)[:, 1] <= labels.min_height
        is_excused[box[is_region & (shared > boxes.area(a) / 2)]] = True
        counts = np.where(overlap >= 0.5, is_object[nearest], ~is_excused)
        counts &= (label >= 0) & np.isin(found.frame, labels.frames)
        overlap *= is_object[nearest]

        rows = np.lexsort((-overlap, nearest))
        rows = rows[counts[rows]]
        identity = np.unique(labels.track_id, return_inverse=True)[1]
        return cls(
            rows,
            label[rows],
            nearest[rows],
            overlap[rows],
            identity[nearest[rows]],
            np.bincount(identity, is_object),
            np.bincount(labels.label, is_object, len(labels.class_names)),
        )

    def matches(self, shown: np.ndarray) -> Indices:
        """The best shown box of each label."""
        rows = np.flatnonzero(shown[self.rows] & (self.overlap > 0))
        return rows[np.diff(self.nearest[rows], prepend=-1) != 0]

    def tracking(self, shown: np.ndarray, ids: Indices) -> Float[np.ndarray, "4 classes"]:
        """What `hota` adds up: association, errors plus matches, tracks found, objects found."""
        ids, match, classes = ids[self.rows] + 1, self.matches(shown), len(self.class_frames)
        shown, identity, label = shown[self.rows], self.identity[match], self.label[match]
        pair = ids[match] * len(self.object_frames) + identity
        _, pair, together = np.unique(pair, return_inverse=True, return_counts=True)
        either = self.object_frames[identity] + np.bincount(ids, shown)[ids[match]]
        weight = (self.overlap[match] - 0.025) / 0.95  # The share of HOTA's thresholds met.
        total = self.class_frames + np.bincount(self.label, shown, classes)
        is_hit = self.overlap[match] >= 0.5
        return np.array(
            [
                np.bincount(label, weight * together[pair] / (either - together[pair]), classes),
                total - np.bincount(label, weight, classes),
                *(
                    np.bincount(label[is_hit][np.unique(x[is_hit], True)[1]], minlength=classes)
                    for x in (ids[match], identity)
                ),
            ]
        )

    def detection(self, scores: Values, threshold: float) -> Float[np.ndarray, " 3"]:
        """mAP@0.5, F1 and recall, in points."""
        shown, objects = scores >= threshold, self.class_frames.sum()
        hits = np.sum(self.overlap[self.matches(shown)] >= 0.5)
        order = np.argsort(-scores[self.rows])
        close, is_true = np.flatnonzero(self.overlap[order] >= 0.5), np.zeros(len(order), bool)
        is_true[close[np.unique(self.nearest[order[close]], return_index=True)[1]]] = True
        areas, labelled = [], np.flatnonzero(self.class_frames)
        for label in labelled:
            ranks = 1 + np.flatnonzero(is_true[self.label[order] == label])
            precisions = np.arange(1, len(ranks) + 1) / ranks
            areas.append(np.maximum.accumulate(precisions[::-1]).sum() / self.class_frames[label])
        f1 = 2 * hits / (shown[self.rows].sum() + objects)
        weights = np.minimum(self.class_frames[labelled], _FULL_CLASS)
        return 100 * np.array([np.average(areas, weights=weights), f1, hits / objects])


def _same_frame(left: Indices, right: Indices) -> tuple[Indices, Indices]:
    """All pairs of rows with equal frames. `right` is sorted."""
    starts, ends = (np.searchsorted(right, left, side) for side in ("left", "right"))
    rows = np.repeat(np.arange(len(left)), ends - starts)
    return rows, np.arange(len(rows)) + (ends - np.cumsum(ends - starts))[rows]


def hota(videos: Sequence[Float[np.ndarray, "4 classes"]]) -> tuple[float, float]:
    """Pools like videos' `Judged.tracking`. Returns HOTA, and the tracks for each object found."""
    association, total, tracks, objects = np.sum(videos, axis=0)
    per_class = np.sqrt(association / (total + TINY))[objects > 0]
    return 100 * per_class.mean(), tracks.sum() / objects.sum()
