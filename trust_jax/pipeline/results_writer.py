"""Appends detections to a results folder, and cuts it back to a checkpoint."""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import orjson
from numpy.lib import format as npy

from trust_jax.data.storage import sync
from trust_jax.errors import InputError
from trust_jax.pipeline import results
from trust_jax.types import Detections

WEAK_BOXES_PER_CLASS = 100
"""COCO's mAP reads no more than this many boxes of a class in a frame."""


class ResultsWriter:
    """Writes `detections.jsonl` and `boxes.npy`. What `commit` has seen survives a crash."""

    def __init__(
        self, folder: Path, class_names: Sequence[str], threshold: float, start: int = 0
    ) -> None:
        """Keeps the first `start` frames that `folder` already holds, and drops the rest."""
        self._folder, self._class_names, self._threshold = folder, class_names, threshold
        self.num_frames, self._num_boxes, line_bytes = start, 0, 0
        if start:
            self._num_boxes = bisect.bisect_left(results.open_boxes(folder)["frame"], start)
            line_bytes = _length_of_lines(folder / results.DETECTIONS, start)
        self._lines = (folder / results.DETECTIONS).open("ab")
        self._boxes = (folder / results.BOXES).open("r+b" if start else "wb")
        _write_header(self._boxes, self._num_boxes)
        self._boxes.seek(self._num_boxes * results.BOX.itemsize, os.SEEK_CUR)
        self._boxes.truncate()
        self._lines.truncate(line_bytes)

    def write(self, time: float, detections: Detections) -> np.ndarray:
        """Adds the next frame, and returns its `BOX` records that reach the threshold."""
        boxes = _records(self.num_frames, detections, self._threshold)
        shown = self._shown(boxes)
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
        self._lines.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
        self._lines.flush()  # For whoever follows the file as it grows.
        self._boxes.write(boxes.tobytes())
        self._num_boxes += len(boxes)
        self.num_frames += 1
        return shown

    def written(self) -> Iterator[np.ndarray]:
        """Yields what `write` returned for each frame so far."""
        self.commit()
        boxes, first = results.open_boxes(self._folder), 0
        for frame in range(self.num_frames):
            stop = bisect.bisect_right(boxes["frame"], frame, first)
            yield self._shown(boxes[first:stop])
            first = stop

    def commit(self) -> None:
        """Puts everything written so far on disk."""
        sync(self._lines)
        sync(self._boxes)  # The records first, so that the header never counts missing ones.
        _write_header(self._boxes, self._num_boxes)
        self._boxes.seek(0, os.SEEK_END)

    def close(self) -> None:
        self._boxes.close()
        self._lines.close()

    def _shown(self, boxes: np.ndarray) -> np.ndarray:
        return boxes[: np.count_nonzero(boxes["score"] >= self._threshold)]


def _records(frame: int, detections: Detections, threshold: float) -> np.ndarray:
    """Returns the boxes that are shown or can count towards mAP, best first."""
    scores, labels = np.asarray(detections.scores), np.asarray(detections.labels)
    rows = np.flatnonzero(detections.valid)
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    if len(rows) > WEAK_BOXES_PER_CLASS:
        by_class = np.argsort(labels[rows], kind="stable")
        grouped = labels[rows[by_class]]
        rank = np.empty_like(rows)
        rank[by_class] = np.arange(len(rows)) - np.searchsorted(grouped, grouped)
        rows = rows[(rank < WEAK_BOXES_PER_CLASS) | (scores[rows] >= threshold)]
    records = np.empty(len(rows), results.BOX)
    records["frame"] = frame
    records["box"] = detections.boxes[rows]
    records["score"] = scores[rows]
    records["label"] = labels[rows]
    records["track_id"] = detections.track_ids[rows]
    return records


def _write_header(file: IO[bytes], count: int) -> None:
    """NumPy leaves room in a header for the first axis to grow, so it can be rewritten in place."""
    file.seek(0)
    header = {"descr": npy.dtype_to_descr(results.BOX), "fortran_order": False, "shape": (count,)}
    npy.write_array_header_1_0(file, header)
    sync(file)


def _length_of_lines(path: Path, count: int) -> int:
    with path.open("rb") as file:
        if sum(line.endswith(b"\n") for line in itertools.islice(file, count)) < count:
            raise InputError(f"{path} has lost some of its {count} lines. Use --overwrite.")
        return file.tell()
