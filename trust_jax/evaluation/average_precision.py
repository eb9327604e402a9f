"""COCO average precision, for one video or pooled over the frames of many.

hotcoco matches boxes to objects. It is a faster port of pycocotools, which the tests hold it to.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import hotcoco
import numpy as np
from jaxtyping import Bool, Float, Int

from trust_jax.data.formats.detections import xywh
from trust_jax.data.labels.table import Labels, Role
from trust_jax.evaluation.alignment import Alignment
from trust_jax.runs.results import BoxTable

MAX_DETECTIONS = 100
"""COCO scores this many boxes for each frame and class."""

_NUM_THRESHOLDS = 10  # IoU 0.5, 0.55, ... 0.95


class Precision(NamedTuple):
    """Average precision in percent, over the requested classes that have objects; NaN if none do.

    Attributes:
        map50: At IoU 0.5.
        map: The mean over IoU 0.5 to 0.95.
        per_class: Both figures for each class.
    """

    map50: float
    map: float
    per_class: dict[str, tuple[float, float]]


class Matches(NamedTuple):
    """How the boxes of one class fared in one video: all that pooling needs.

    Attributes:
        frame: Each box's frame.
        score: Each box's score.
        matched: Whether it found an object, at each IoU threshold.
        ignored: Whether it fell in a region to ignore.
        object_frame: The frame of each object that was there to find.
    """

    frame: Int[np.ndarray, " boxes"]
    score: Float[np.ndarray, " boxes"]
    matched: Bool[np.ndarray, "boxes thresholds"]
    ignored: Bool[np.ndarray, "boxes thresholds"]
    object_frame: Int[np.ndarray, " objects"]

    def within(self, frames: Int[np.ndarray, " frames"]) -> Matches:
        rows = np.isin(self.frame, frames)
        objects = self.object_frame[np.isin(self.object_frame, frames)]
        return Matches(
            self.frame[rows], self.score[rows], self.matched[rows], self.ignored[rows], objects
        )


class Scorer:
    """Prepares one video's labels once, to score any number of runs against them."""

    def __init__(self, alignment: Alignment) -> None:
        self.alignment = alignment
        labels = alignment.labels
        self._classes = np.flatnonzero(alignment.requested).tolist()
        self.class_names = [labels.class_names[label] for label in self._classes]
        self._truth = hotcoco.COCO(_as_coco(labels))

    def precision(self, predictions: BoxTable) -> Precision:
        """Returns this video's average precision. This is the quick path, for sweeps."""
        evaluation = self._evaluate(predictions)
        evaluation.accumulate()
        curves = evaluation.eval["precision"][..., 0, 0]  # thresholds, recalls, classes
        return _summarise(
            {
                name: curve.mean(axis=1)
                for name, curve in zip(self.class_names, np.moveaxis(curves, 2, 0), strict=True)
                if curve.min() >= 0  # -1 marks a class without objects.
            }
        )

    def matches(self, predictions: BoxTable) -> dict[str, Matches]:
        """Returns each requested class's matches, for `pooled_precision`."""
        labels = self.alignment.labels
        cells: dict[int, list[Any]] = {label: [] for label in self._classes}
        for cell in filter(None, self._evaluate(predictions).evalImgs):
            cells[cell["category_id"]].append(cell)
        objects = labels.role == Role.OBJECT
        return {
            labels.class_names[label]: _gather(
                found, labels.frame[objects & (labels.label == label)]
            )
            for label, found in cells.items()
        }

    def _evaluate(self, predictions: BoxTable) -> Any:
        found = self.alignment(predictions)
        table = np.column_stack([found.frame, xywh(found.box), found.score, found.label])
        results = self._truth.loadRes(table) if len(table) else hotcoco.COCO()
        evaluation = hotcoco.COCOeval(self._truth, results, "bbox")
        evaluation.params.catIds = self._classes
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e10]], ["all"]
        evaluation.params.maxDets = [MAX_DETECTIONS]
        evaluation.evaluate()
        return evaluation


def _as_coco(labels: Labels) -> dict[str, Any]:
    """Returns a COCO document, in which whatever is to be ignored is a crowd."""
    columns = labels.frame, labels.label, xywh(labels.box), (labels.role != Role.OBJECT).astype(int)
    rows = zip(*(column[labels.role != Role.UNSCORED].tolist() for column in columns), strict=True)
    return {
        "images": [{"id": frame} for frame in labels.frames.tolist()],
        "categories": [{"id": i, "name": name} for i, name in enumerate(labels.class_names)],
        "annotations": [
            {
                "id": number,
                "image_id": frame,
                "category_id": label,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": crowd,
            }
            # From 1, because the evaluator reads a match to id 0 as no match.
            for number, (frame, label, box, crowd) in enumerate(rows, start=1)
        ],
    }


def pooled_precision(videos: Sequence[Mapping[str, Matches]]) -> Precision:
    """Returns the average precision of the videos' frames taken as one set, as COCO would."""
    per_class = {}
    for name in dict.fromkeys(name for video in videos for name in video):
        parts = [video[name] for video in videos if name in video]
        _, score, matched, ignored, objects = map(np.concatenate, zip(*parts, strict=True))
        if len(objects):
            order = np.argsort(-score, kind="stable")  # Sorted once rather than ten times.
            score = score[order]
            per_class[name] = np.array(
                [
                    hotcoco.metrics.average_precision(score, hits, len(objects), skipped)
                    for hits, skipped in zip(matched[order].T, ignored[order].T, strict=True)
                ]
            )
    return _summarise(per_class)


def _gather(cells: list[Any], object_frame: Int[np.ndarray, " objects"]) -> Matches:
    """Joins the evaluator's records of one class, one for each frame."""
    cells = sorted(cells, key=lambda cell: cell["image_id"])
    frames = np.array([cell["image_id"] for cell in cells], np.int32)

    def flags(key: str) -> Bool[np.ndarray, "boxes thresholds"]:
        parts = [np.array(cell[key], bool).reshape(_NUM_THRESHOLDS, -1) for cell in cells]
        return np.hstack([np.zeros((_NUM_THRESHOLDS, 0), bool), *parts]).T

    return Matches(
        np.repeat(frames, [len(cell["dtScores"]) for cell in cells]),
        np.concatenate([[], *(cell["dtScores"] for cell in cells)]),
        flags("dtMatches"),
        flags("dtIgnore"),
        object_frame,
    )


def _summarise(by_class: Mapping[str, Float[np.ndarray, " thresholds"]]) -> Precision:
    per_class = {
        name: (100 * float(ap[0]), 100 * float(ap.mean())) for name, ap in by_class.items()
    }
    means = np.mean(list(per_class.values()) or [(np.nan, np.nan)], axis=0)
    return Precision(float(means[0]), float(means[1]), per_class)
