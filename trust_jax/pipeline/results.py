"""The folder that `detect` writes, and how to read it back."""

import bisect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trust_jax.data.storage import atomic_write, check_version, read_json_object
from trust_jax.errors import InputError
from trust_jax.pipeline.growing_array import open_records, read_blocks

VERSION = 1

RUN = "run.json"
DETECTIONS = "detections.jsonl"
BOXES = "boxes.npy"
TIMELINE = "timeline.npy"
VIDEO = "annotated.mp4"
CHECKPOINT = "checkpoint.npz"
METRICS = "metrics.json"
SUMMARY, TRACKS, PLOT = SUMMARY_FILES = "summary.json", "tracks.csv", "summary.png"
FILES = (CHECKPOINT, RUN, DETECTIONS, BOXES, TIMELINE, VIDEO, METRICS, *SUMMARY_FILES)

_KINDS: dict[str, Any] = {
    "input": str,
    "classes": list,
    "threshold": (int, float),
    "frames": int,
    "class_thresholds": dict,
    "settings": dict,
    "given_settings": list,
}
# What `run.json` means by lacking them.
_OPTIONAL: dict[str, Any] = {
    "input": "",
    "tile_size": 0,
    "class_thresholds": {},
    "settings": {},
    "given_settings": [],
}

BOX = np.dtype(
    [("frame", "<i4"), ("box", "<f4", 4), ("score", "<f4"), ("label", "<u2"), ("track_id", "<i4")]
)
"""One record of `boxes.npy`. Records are in order of frame, then of falling score."""

MOMENT = np.dtype([("time", "<f8"), ("score", "<f4"), ("detector_score", "<f4")])
"""One record of `timeline.npy`: a frame's shown boxes' mean score, with and without adaptation."""


def count_boxes(folder: Path, num_frames: int) -> int:
    """Returns how many `BOX` records the first `num_frames` frames have."""
    return bisect.bisect_left(open_records(folder / BOXES, BOX)["frame"], num_frames)


def box_blocks(folder: Path, num_frames: int) -> Iterator[np.ndarray]:
    """Yields the `BOX` records of the first `num_frames` frames, in blocks of bounded size."""
    num_classes = len(read_run(folder)["classes"])
    for boxes in read_blocks(folder / BOXES, BOX, count_boxes(folder, num_frames)):
        if boxes["label"].max() >= num_classes:
            raise InputError(f"{folder / RUN} is damaged: it lacks some classes of {BOXES}.")
        yield boxes


def frame_boxes(folder: Path, num_frames: int) -> Iterator[np.ndarray]:
    """Yields the `BOX` records of each of the first `num_frames` frames."""
    frame, rest = 0, np.empty(0, BOX)
    for block in box_blocks(folder, num_frames):
        block = np.concatenate([rest, block])
        later = np.arange(frame + 1, block["frame"][-1] + 1)
        *whole, rest = np.split(block, np.searchsorted(block["frame"], later))
        frame += len(whole)
        yield from whole
    for _ in range(frame, num_frames):
        yield rest
        rest = rest[:0]


def read_run(folder: Path) -> dict[str, Any]:
    """Returns the contents of `run.json`."""
    path = folder / RUN
    if not path.is_file():
        raise InputError(f"{folder} holds no results of `trust-jax detect`: it has no {RUN}.")
    run = read_json_object(path)
    check_version(path, run.get("version"), VERSION)
    run = _OPTIONAL | run
    for key, kind in _KINDS.items():
        if not isinstance(run.get(key), kind):
            raise InputError(f"{path} is damaged: {key!r} is {run.get(key)!r}.")
    if not all(isinstance(name, str) for name in run["classes"]):
        raise InputError(f"{path} is damaged: a class's name is not text.")
    if not all(isinstance(value, int | float) for value in run["class_thresholds"].values()):
        raise InputError(f"{path} is damaged: a class's threshold is not a number.")
    return run


def write_run(folder: Path, run: Mapping[str, Any]) -> None:
    """Replaces `run.json` in one step."""
    with atomic_write(folder / RUN) as file:
        file.write(json.dumps({"version": VERSION, **run}, indent=2).encode() + b"\n")
