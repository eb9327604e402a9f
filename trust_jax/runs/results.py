"""Reads the results of `detect`: the boxes, and what is known of each frame."""

import bisect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from trust_jax.data.growing_array import open_records, read_blocks
from trust_jax.data.text import expecting
from trust_jax.errors import InputError
from trust_jax.runs.manifest import DetectManifest

BOXES, TIMELINE, FRAMES = "boxes.npy", "timeline.npy", "frames.jsonl"

BOX = np.dtype(
    [("frame", "<i4"), ("box", "<f4", 4), ("score", "<f4"), ("label", "<u2"), ("track_id", "<i4")]
)
"""One record of `boxes.npy`. Records are in order of frame, then of falling score."""

MOMENT = np.dtype([("time", "<f8"), ("score", "<f4"), ("detector_score", "<f4")])
"""One record of `timeline.npy`: a frame's shown boxes' mean score, with and without adaptation."""


def shown(boxes: np.ndarray, thresholds: Float[np.ndarray, " classes"]) -> np.ndarray:
    """Returns the `BOX` records that reach the threshold of their class."""
    return boxes[boxes["score"] >= thresholds[boxes["label"]]]


def count_boxes(folder: Path, num_frames: int) -> int:
    """Returns how many `BOX` records the first `num_frames` frames have."""
    return bisect.bisect_left(open_records(folder / BOXES, BOX)["frame"], num_frames)


def box_blocks(folder: Path, run: DetectManifest) -> Iterator[np.ndarray]:
    """Yields the `BOX` records of the run's frames, in blocks of bounded size."""
    for boxes in read_blocks(folder / BOXES, BOX, count_boxes(folder, run.frames)):
        if boxes["label"].max() >= len(run.classes):
            raise InputError(f"{folder / 'run.json'} is damaged: it lacks some classes of {BOXES}.")
        yield boxes


def frame_boxes(folder: Path, run: DetectManifest) -> Iterator[np.ndarray]:
    """Yields the `BOX` records of each of the run's frames."""
    frame, rest = 0, np.empty(0, BOX)
    for block in box_blocks(folder, run):
        block = np.concatenate([rest, block])
        later = np.arange(frame + 1, block["frame"][-1] + 1)
        *whole, rest = np.split(block, np.searchsorted(block["frame"], later))
        frame += len(whole)
        yield from whole
    for _ in range(frame, run.frames):
        yield rest
        rest = rest[:0]


def frame_sizes(folder: Path) -> Int[np.ndarray, "frames 2"] | None:
    """Returns each frame's width and height, or None if the run does not know them all."""
    sizes = _frame_values(folder, "size")
    return None if sizes is None else np.array(sizes, int)


def frame_names(folder: Path) -> list[str] | None:
    """Returns each frame's file name, or None unless the frames were image files."""
    return _frame_values(folder, "file")


def _frame_values(folder: Path, key: str) -> list[Any] | None:
    count = DetectManifest.read(folder).frames
    if not (count and (folder / FRAMES).exists()):
        return None
    with (folder / FRAMES).open("rb") as lines, expecting("JSON lines", folder / FRAMES):
        frames = json.loads(b"[%s]" % b",".join(itertools.islice(lines, count)))
        values = [frame.get(key) for frame in frames]
    return None if len(values) < count or None in values else values
