"""Reads the results of `detect`: the boxes, and what is known of each frame."""

import bisect
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from trust_jax.data.growing_array import open_records, read_blocks
from trust_jax.data.text import expecting
from trust_jax.errors import InputError
from trust_jax.runs.manifest import DetectManifest

if TYPE_CHECKING:
    from trust_jax.types import Detections

BOXES, TIMELINE, FRAMES = "boxes.npy", "timeline.npy", "frames.jsonl"
DETECTOR_BOXES = "detector_boxes.npy"

MOMENT = np.dtype([("time", "<f8"), ("score", "<f4"), ("detector_score", "<f4")])
"""One record of `timeline.npy`: a frame's shown boxes' mean score, with and without adaptation."""


@dataclasses.dataclass(frozen=True, eq=False)
class BoxTable:
    """Every box of a run, weak ones included, ordered by frame.

    The columns' names and dtypes are the stored format of `boxes.npy`.

    Attributes:
        class_names: The classes that were requested.
        num_frames: How many frames ran, from frame 0.
        frame: Each box's frame.
        box: x0, y0, x1, y1 in pixels.
        score: Higher is surer.
        label: Indices into `class_names`.
        track_id: -1 for a box without a track.
    """

    class_names: tuple[str, ...]
    num_frames: int
    frame: Int[np.ndarray, " boxes"] = dataclasses.field(metadata={"dtype": "<i4"})
    box: Float[np.ndarray, "boxes 4"] = dataclasses.field(metadata={"dtype": ("<f4", 4)})
    score: Float[np.ndarray, " boxes"] = dataclasses.field(metadata={"dtype": "<f4"})
    label: Int[np.ndarray, " boxes"] = dataclasses.field(metadata={"dtype": "<u2"})
    track_id: Int[np.ndarray, " boxes"] = dataclasses.field(metadata={"dtype": "<i4"})

    @classmethod
    def from_detections(cls, detections: Detections, class_names: Sequence[str]) -> Self:
        """Collects the valid rows of detections that have a leading time axis."""
        valid = np.asarray(detections.valid)
        columns = detections.boxes, detections.scores, detections.labels, detections.track_ids
        rows = np.nonzero(valid)
        return cls(tuple(class_names), len(valid), rows[0], *(np.asarray(c)[rows] for c in columns))

    @classmethod
    def from_folder(cls, folder: str | os.PathLike) -> Self:
        """Reads what `detect` wrote: for an interrupted run, up to its last checkpoint."""
        run = DetectManifest.read(Path(folder))
        records = np.concatenate([np.empty(0, BOX), *box_blocks(Path(folder), run)])
        columns = {name: np.ascontiguousarray(records[name]) for name in _COLUMNS}
        columns["label"] = columns["label"].astype(np.int32)
        return cls(tuple(run.classes), run.frames, **columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins consecutive stretches of one video."""
        starts = np.cumsum([0, *(part.num_frames for part in parts)])
        columns = {name: np.concatenate([vars(part)[name] for part in parts]) for name in _COLUMNS}
        columns["frame"] = columns["frame"] + np.repeat(starts[:-1], [len(p.frame) for p in parts])
        return cls(parts[0].class_names, int(starts[-1]), **columns)

    def select(self, chosen: Bool[np.ndarray, " boxes"]) -> Self:
        return dataclasses.replace(self, **{name: vars(self)[name][chosen] for name in _COLUMNS})


_COLUMNS = {f.name: f.metadata["dtype"] for f in dataclasses.fields(BoxTable) if f.metadata}
BOX = np.dtype(list(_COLUMNS.items()))
"""One record of `boxes.npy`: a row of `BoxTable`. Within a frame, scores fall."""


def shown(boxes: np.ndarray, thresholds: Float[np.ndarray, " classes"]) -> np.ndarray:
    """Returns the `BOX` records that reach the threshold of their class."""
    least = thresholds[boxes["label"]]
    return boxes[boxes["score"] >= least]


def count_boxes(folder: Path, num_frames: int, name: str = BOXES) -> int:
    """Returns how many `BOX` records the first `num_frames` frames have."""
    return bisect.bisect_left(open_records(folder / name, BOX)["frame"], num_frames)


def box_blocks(folder: Path, run: DetectManifest, name: str = BOXES) -> Iterator[np.ndarray]:
    """Yields the `BOX` records of the run's frames, in blocks of bounded size."""
    for boxes in read_blocks(folder / name, BOX, count_boxes(folder, run.frames, name)):
        if boxes["label"].max() >= len(run.classes):
            raise InputError(f"{folder / 'run.json'} is damaged: it lacks some classes of {name}.")
        yield boxes


def frame_boxes(folder: Path, run: DetectManifest, name: str = BOXES) -> Iterator[np.ndarray]:
    """Yields the `BOX` records of each of the run's frames."""
    frame, rest = 0, np.empty(0, BOX)
    for block in box_blocks(folder, run, name):
        block = np.concatenate([rest, block])
        later = np.arange(frame + 1, block["frame"][-1] + 1)
        *whole, rest = np.split(block, np.searchsorted(block["frame"], later))
        frame += len(whole)
        yield from whole
    for _ in range(frame, run.frames):
        yield rest
        rest = rest[:0]


def frame_notes(folder: Path, run: DetectManifest) -> Iterator[dict[str, Any]]:
    """Yields each frame's line of frames.jsonl. It is empty where an earlier release wrote none."""
    count = 0
    if (folder / FRAMES).exists():
        with (folder / FRAMES).open("rb") as lines, expecting("JSON lines", folder / FRAMES):
            for line in itertools.islice(lines, run.frames):
                count += 1
                yield {**json.loads(line)}
    yield from itertools.repeat({}, run.frames - count)
