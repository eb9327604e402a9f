"""What adaptation changed, measured without labels. docs/seeing.md defines the measures.

The detector's boxes and the adapted ones go through the same code, on the same frames. It reads no
track ids, which only one side has.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from hotcoco.primitives import bbox_iou
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment

from trust_jax.data.formats.detections import xywh
from trust_jax.runs import results
from trust_jax.runs.manifest import DetectManifest

SAME_FRAME_IOU, NEXT_FRAME_IOU = 0.5, 0.3
"""The overlap from which two boxes are taken for one object. Between frames, it moves."""


class _Boxes(NamedTuple):
    corners: Float[np.ndarray, "boxes 4"]
    extents: Float[np.ndarray, "boxes 4"]
    labels: Int[np.ndarray, " boxes"]

    @classmethod
    def of(cls, records: np.ndarray) -> _Boxes:
        return cls(records["box"], xywh(records["box"]), records["label"])


def _pairs(one: _Boxes, other: _Boxes, min_iou: float) -> Int[np.ndarray, "2 pairs"]:
    """Matches boxes by overlap. A box of the same class comes first, so no flip is made up."""
    if not (len(one.labels) and len(other.labels)):
        return np.empty((2, 0), int)
    overlap = bbox_iou(one.extents, other.extents, [False] * len(other.labels))
    gain = np.where(overlap >= min_iou, overlap + (one.labels[:, None] == other.labels), 0)
    rows, columns = pairs = np.array(linear_sum_assignment(gain, maximize=True))
    return pairs[:, gain[rows, columns] > 0]


@dataclasses.dataclass
class Side:
    """The counts so far of the detector's boxes, or of the adapted ones."""

    boxes: int = 0
    flicker: int = 0
    label_flips: int = 0
    total_jitter: float = 0.0
    _last: _Boxes | None = None
    _earlier: Float[np.ndarray, "boxes 4"] | None = None  # Where each of those was before, or NaN.

    def add(self, boxes: _Boxes, share: float) -> Float[np.ndarray, " boxes"]:
        """Takes a frame. Returns the jitter of each box of the last, or NaN where it has none.

        That frame's time lies at `share` of the way from the one before it to this one.
        """
        last, before = self._last, self._earlier
        self._last, self._earlier = boxes, np.full(boxes.corners.shape, np.nan)
        self.boxes += len(boxes.labels)
        if last is None or before is None:
            return np.empty(0)
        old, new = _pairs(last, boxes, NEXT_FRAME_IOU)
        self.flicker += len(last.labels) + len(boxes.labels) - 2 * len(old)
        self.label_flips += int(np.count_nonzero(last.labels[old] != boxes.labels[new]))
        self._earlier[new] = middle = last.corners[old]
        expected = (1 - share) * before[old] + share * boxes.corners[new]
        errors = np.abs(middle - expected).reshape(-1, 2, 2) / last.extents[old, None, 2:]
        jitter = np.full(len(last.labels), np.nan)
        jitter[old] = errors.sum(axis=(1, 2)) / 4
        return jitter


class Changes:
    """Compares the two sides frame by frame, and keeps only the last two frames."""

    def __init__(self) -> None:
        self.before, self.after = Side(), Side()
        self.frames = self.added = self.removed = self.relabelled = self.jitter_boxes = 0
        self._times, self._shared = (math.nan, math.nan), np.empty((2, 0), int)

    def add(self, time: float, before: np.ndarray, after: np.ndarray) -> tuple[int, int]:
        """Takes a frame's shown boxes. Returns how many were added, and how many removed."""
        own, adapted = _Boxes.of(before), _Boxes.of(after)
        first, middle = self._times
        share = (middle - first) / (time - first) if first < middle < time else 0.5
        jitters = self.before.add(own, share), self.after.add(adapted, share)
        # Only where both sides have the object, so that neither gains by hiding or predicting it.
        both = np.array([side[rows] for side, rows in zip(jitters, self._shared, strict=True)])
        both = both[:, np.isfinite(both).all(axis=0)]
        self.before.total_jitter += both[0].sum()
        self.after.total_jitter += both[1].sum()
        self.jitter_boxes += both.shape[1]

        self._times, self._shared = (middle, time), _pairs(own, adapted, SAME_FRAME_IOU)
        old, new = self._shared
        self.frames += 1
        added, removed = len(after) - len(new), len(before) - len(old)
        self.added, self.removed = self.added + added, self.removed + removed
        self.relabelled += int(np.count_nonzero(own.labels[old] != adapted.labels[new]))
        return added, removed

    def report(self) -> dict[str, Any]:
        """Returns the totals, as summary.json has them. Jitter is in percent, or None."""
        names, count = ("frames", "added", "removed", "relabelled"), self.jitter_boxes
        sides = {
            name: {
                "boxes": side.boxes,
                "flicker": side.flicker,
                "label_flips": side.label_flips,
                "jitter": round(100 * float(side.total_jitter) / count, 3) if count else None,
            }
            for name, side in (("before", self.before), ("after", self.after))
        }
        return {name: getattr(self, name) for name in names} | sides


def unshared(before: np.ndarray, after: np.ndarray) -> list[Bool[np.ndarray, " boxes"]]:
    """Marks, on each side of one frame, the boxes that the other lacks."""
    old, new = _pairs(_Boxes.of(before), _Boxes.of(after), SAME_FRAME_IOU)
    alone = [np.ones(len(before), bool), np.ones(len(after), bool)]
    alone[0][old] = alone[1][new] = False
    return alone


class BothSides(NamedTuple):
    """One frame's shown boxes.

    Attributes:
        before: The detector's; None unless the run stored a pass.
        after: The adapted ones.
        is_measured: Whether that pass saw the plain image. Other views make the detector err in
            other ways on purpose, so it would seem to flicker more than it does alone.
    """

    before: np.ndarray | None
    after: np.ndarray
    is_measured: bool


def both_sides(folder: Path, run: DetectManifest) -> Iterator[BothSides]:
    """Yields each frame's boxes that reach the thresholds of `run`."""
    thresholds = run.thresholds
    frames = zip(
        results.frame_notes(folder, run),
        results.frame_boxes(folder, run, results.DETECTOR_BOXES),
        results.frame_boxes(folder, run),
        strict=True,
    )
    for note, own, adapted in frames:
        before = results.shown(own, thresholds) if note.get("observed") else None
        is_measured = before is not None and not note.get("other_view")
        yield BothSides(before, results.shown(adapted, thresholds), is_measured)
