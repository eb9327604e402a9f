"""The folder that `detect` writes, and how to read it back."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from trust_jax.data.storage import atomic_write, check_version, read_json_object
from trust_jax.errors import InputError

VERSION = 1

RUN = "run.json"
DETECTIONS = "detections.jsonl"
BOXES = "boxes.npy"
VIDEO = "annotated.mp4"
CHECKPOINT = "checkpoint.npz"
METRICS = "metrics.json"
FILES = (CHECKPOINT, RUN, DETECTIONS, BOXES, VIDEO, METRICS)

BOX = np.dtype(
    [("frame", "<i4"), ("box", "<f4", 4), ("score", "<f4"), ("label", "<u2"), ("track_id", "<i4")]
)
"""One record of `boxes.npy`. Records are in order of frame, then of falling score."""


@dataclasses.dataclass(frozen=True)
class Results:
    """A run's boxes, the weak ones included, with one row per box.

    Attributes:
        class_names: What `label` indexes.
        threshold: The score from which the run showed a box.
        num_frames: How many frames ran. For an interrupted run, those up to its last checkpoint.
        frame: Counted from 0.
        box: x0, y0, x1, y1 in pixels.
        score: On the detector's scale.
        label: Index into `class_names`.
        track_id: -1 for a box without a track.
    """

    class_names: tuple[str, ...]
    threshold: float
    num_frames: int
    frame: Int[np.ndarray, " boxes"]
    box: Float[np.ndarray, "boxes 4"]
    score: Float[np.ndarray, " boxes"]
    label: Int[np.ndarray, " boxes"]
    track_id: Int[np.ndarray, " boxes"]


def read_results(folder: str | os.PathLike) -> Results:
    """Reads what `detect` wrote to `folder`."""
    run = read_run(Path(folder))
    boxes = open_boxes(Path(folder))
    boxes = boxes[boxes["frame"] < run["frames"]]
    return Results(
        class_names=tuple(run["classes"]),
        threshold=run["threshold"],
        num_frames=run["frames"],
        frame=np.array(boxes["frame"]),
        box=np.array(boxes["box"]),
        score=np.array(boxes["score"]),
        label=np.array(boxes["label"], np.int32),
        track_id=np.array(boxes["track_id"]),
    )


def open_boxes(folder: Path) -> np.ndarray:
    """Maps the `BOX` records into memory, without reading them."""
    path = folder / BOXES
    try:
        boxes = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    if boxes.dtype != BOX or boxes.ndim != 1:
        raise InputError(f"{path} was not written by `trust-jax detect`.")
    return np.asarray(boxes)


def read_run(folder: Path) -> dict[str, Any]:
    """Returns the contents of `run.json`."""
    path = folder / RUN
    if not path.is_file():
        raise InputError(f"{folder} holds no results of `trust-jax detect`: it has no {RUN}.")
    run = read_json_object(path)
    check_version(path, run.get("version"), VERSION)
    for key, kind in {"classes": list, "threshold": (int, float), "frames": int}.items():
        if not isinstance(run.get(key), kind):  # type: ignore[arg-type]
            raise InputError(f"{path} is damaged: {key!r} is {run.get(key)!r}.")
    return run


def write_run(folder: Path, run: Mapping[str, Any]) -> None:
    """Replaces `run.json` in one step."""
    with atomic_write(folder / RUN) as file:
        file.write(json.dumps({"version": VERSION, **run}, indent=2).encode() + b"\n")
