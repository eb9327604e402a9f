"""Appends detections to a results folder, and cuts it back to a checkpoint."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import orjson
from jaxtyping import Float

from trust_jax.data.growing_array import GrowingArray, open_records
from trust_jax.data.storage import sync
from trust_jax.errors import InputError
from trust_jax.pipeline import results, thresholds
from trust_jax.pipeline.steps import Step
from trust_jax.types import Detections

WEAK_BOXES_PER_CLASS = 100
"""COCO's mAP reads no more than this many boxes of a class in a frame."""


class ResultsWriter:
    """Writes the files that grow with each frame. What `commit` has seen survives a crash."""

    def __init__(
        self,
        folder: Path,
        class_names: Sequence[str],
        thresholds: Float[np.ndarray, " classes"],
        start: int = 0,
    ) -> None:
        """Keeps the first `start` frames that `folder` already holds, and drops the rest."""
        self._folder, self._class_names, self._thresholds = folder, class_names, thresholds
        self.num_frames = start
        num_boxes = results.count_boxes(folder, start) if start else 0
        line_bytes = _length_of_lines(folder / results.DETECTIONS, start) if start else 0
        self._boxes = GrowingArray(folder / results.BOXES, results.BOX, num_boxes)
        self._timeline = _open_timeline(folder, start)
        self._lines = (folder / results.DETECTIONS).open("ab")
        self._lines.truncate(line_bytes)
        self._frames = (folder / results.FRAMES).open("ab")
        if start and not self._frames.tell():  # Version 1 did not describe its frames.
            self._frames.write(b"{}\n" * start)
            self._frames.flush()
        self._frames.truncate(_length_of_lines(folder / results.FRAMES, start))

    def write(self, step: Step, **frame: object) -> np.ndarray:
        """Adds the next frame, and returns its `BOX` records that reach their threshold.

        `frame` has its `size` and its `file`, if they are known.
        """
        self._frames.write(json.dumps(frame).encode() + b"\n")
        detections = step.detections
        rows, is_shown = _kept_rows(detections, self._thresholds)
        boxes = np.empty(len(rows), results.BOX)
        boxes["frame"] = self.num_frames
        boxes["box"] = detections.boxes[rows]
        boxes["score"] = detections.scores[rows]
        boxes["label"] = detections.labels[rows]
        boxes["track_id"] = detections.track_ids[rows]
        shown = boxes[is_shown]

        self._lines.write(self._line(step.time, shown))
        self._lines.flush()  # For whoever follows the file as it grows.
        self._boxes.append(boxes)
        self._timeline.append(_moment(step, rows[is_shown]))
        self.num_frames += 1
        return shown

    def written(self) -> Iterator[np.ndarray]:
        """Yields what `write` returned for each frame so far."""
        self.commit()
        for boxes in results.frame_boxes(self._folder, self.num_frames):
            yield thresholds.shown(boxes, self._thresholds)

    def commit(self) -> None:
        """Puts everything written so far on disk."""
        sync(self._lines)
        sync(self._frames)
        self._boxes.commit()
        self._timeline.commit()

    def close(self) -> None:
        with contextlib.closing(self._boxes), contextlib.closing(self._timeline), self._frames:
            self._lines.close()

    def _line(self, time: float, shown: np.ndarray) -> bytes:
        columns = (
            shown["box"].astype(np.float64).round(2).tolist(),
            shown["score"].astype(np.float64).round(6).tolist(),
            [self._class_names[label] for label in shown["label"].tolist()],
            [None if track < 0 else track for track in shown["track_id"].tolist()],
        )
        line = {
            "frame": self.num_frames,
            "time": round(float(time), 6),
            "detections": [
                {"box": box, "score": score, "label": label, "track_id": track}
                for box, score, label, track in zip(*columns, strict=True)
            ],
        }
        return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def _kept_rows(
    detections: Detections, thresholds: Float[np.ndarray, " classes"]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that are shown or can count towards mAP, best first, and which are shown."""
    scores, labels = np.asarray(detections.scores), np.asarray(detections.labels)
    rows = np.flatnonzero(detections.valid)
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    is_shown = scores[rows] >= thresholds[labels[rows]]
    if len(rows) <= WEAK_BOXES_PER_CLASS:
        return rows, is_shown
    by_class = np.argsort(labels[rows], kind="stable")
    grouped = labels[rows[by_class]]
    rank = np.empty_like(rows)
    rank[by_class] = np.arange(len(rows)) - np.searchsorted(grouped, grouped)
    kept = (rank < WEAK_BOXES_PER_CLASS) | is_shown
    return rows[kept], is_shown[kept]


def _moment(step: Step, shown: np.ndarray) -> np.ndarray:
    """Returns the frame's `MOMENT` record. A coasting track has no score of the detector's."""
    detected = shown[step.detections.source_query[shown] >= 0]
    adapted = step.detections.scores[detected]
    unadapted = step.detector_scores[step.detections.source_query[detected]]
    means = [
        sum(scores.tolist()) / len(detected) if len(detected) else math.nan
        for scores in (adapted, unadapted)
    ]
    return np.array([(round(float(step.time), 6), *means)], results.MOMENT)


def _open_timeline(folder: Path, start: int) -> GrowingArray:
    path = folder / results.TIMELINE
    if not start or (path.exists() and len(open_records(path, results.MOMENT)) >= start):
        return GrowingArray(path, results.MOMENT, start)
    # Version 0.1.0 kept no timeline. The times are known, and the detector's scores are not.
    timeline = GrowingArray(path, results.MOMENT)
    with (folder / results.DETECTIONS).open("rb") as lines:
        for line in itertools.islice(lines, start):
            moment = orjson.loads(line)["time"], math.nan, math.nan
            timeline.append(np.array([moment], results.MOMENT))
    return timeline


def _length_of_lines(path: Path, count: int) -> int:
    with path.open("rb") as file:
        if sum(line.endswith(b"\n") for line in itertools.islice(file, count)) < count:
            raise InputError(f"{path} has lost some of its {count} lines. Use --overwrite.")
        return file.tell()
