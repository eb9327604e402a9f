"""The folder that `detect` writes, and how to read it back."""

import bisect
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from jaxtyping import Int

from trust_jax.data.growing_array import open_records, read_blocks
from trust_jax.data.storage import atomic_write, check_version, read_json_object
from trust_jax.data.text import expecting
from trust_jax.errors import InputError
from trust_jax.pipeline.run_migration import current_run

VERSION = 2

RUN = "run.json"
DETECTIONS = "detections.jsonl"
BOXES = "boxes.npy"
TIMELINE = "timeline.npy"
FRAMES = "frames.jsonl"
VIDEO = "annotated.mp4"
CHECKPOINT = "checkpoint.npz"
METRICS = "metrics.json"
SUMMARY, TRACKS, PLOT = SUMMARY_FILES = "summary.json", "tracks.csv", "summary.png"
GROWING_FILES = DETECTIONS, BOXES, TIMELINE, FRAMES
FILES = (RUN, CHECKPOINT, VIDEO, METRICS, *GROWING_FILES, *SUMMARY_FILES)

_KINDS: dict[str, dict[str, Any]] = {
    "detect": {"threshold": (int, float), "class_thresholds": dict, "given_settings": list},
    "segment": {},
}
_SHARED_KINDS = {"input": str, "classes": list, "frames": int, "settings": dict, "complete": bool}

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


def frame_sizes(folder: Path) -> Int[np.ndarray, "frames 2"] | None:
    """Returns each frame's width and height, or None if the run does not know them all."""
    sizes = _frame_values(folder, "size")
    return None if sizes is None else np.array(sizes, int)


def frame_names(folder: Path) -> list[str] | None:
    """Returns each frame's file name, or None unless the frames were image files."""
    return _frame_values(folder, "file")


def _frame_values(folder: Path, key: str) -> list[Any] | None:
    count = read_run(folder)["frames"]
    if not (count and (folder / FRAMES).exists()):
        return None
    with (folder / FRAMES).open("rb") as lines, expecting("JSON lines", folder / FRAMES):
        frames = json.loads(b"[%s]" % b",".join(itertools.islice(lines, count)))
        values = [frame.get(key) for frame in frames]
    return None if len(values) < count or None in values else values


def command_of(folder: Path) -> str | None:
    """Returns which command wrote the run.json in `folder`; None if trust-jax did not."""
    run = _json_object(folder / RUN)
    is_own = isinstance(run.get("versions"), dict) and "trust_jax" in run["versions"]
    return run.get("command", "detect") if is_own else None


def read_run(folder: Path, command: str = "detect") -> dict[str, Any]:
    """Returns the contents of `run.json`, which `command` must have written."""
    path = folder / RUN
    if not path.is_file():
        raise InputError(f"{folder} holds no results of `trust-jax {command}`: it has no {RUN}.")
    run = read_json_object(path)
    check_version(path, run.get("version"), VERSION)
    run = current_run(run, command)
    if run.get("command") != command:
        raise InputError(f"{folder} holds results of {run.get('command')}, not of {command}.")
    for key, kind in (_SHARED_KINDS | _KINDS[command]).items():
        if not isinstance(run.get(key), kind):
            raise InputError(f"{path} is damaged: {key!r} is {run.get(key)!r}.")
    if not all(isinstance(name, str) for name in run["classes"]):
        raise InputError(f"{path} is damaged: a class's name is not text.")
    if not all(isinstance(v, int | float) for v in run.get("class_thresholds", {}).values()):
        raise InputError(f"{path} is damaged: a class's threshold is not a number.")
    return run


def write_run(folder: Path, run: Mapping[str, Any]) -> None:
    """Replaces `run.json` in one step."""
    with atomic_write(folder / RUN) as file:
        file.write(json.dumps({"version": VERSION, **run}, indent=2).encode() + b"\n")


def is_metrics(path: Path) -> bool:
    """Returns whether `evaluate` or `segment` wrote the file, judging by its keys."""
    keys = _json_object(path).keys()
    return {"version", "frames", "per_class"} <= keys and bool({"per_video", "reliability"} & keys)


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    """Writes metrics.json, with null for NaN, unless the file there is someone else's."""
    if os.path.lexists(path := folder / METRICS) and not is_metrics(path):
        raise InputError(f"{path} was not written by trust-jax, so it is never replaced. Move it.")
    options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    with atomic_write(path) as file:
        file.write(orjson.dumps(metrics, lambda value: value._asdict(), options))


def remove_metrics(folder: Path) -> None:
    """Removes scores that a change to the results makes stale."""
    if is_metrics(folder / METRICS):
        (folder / METRICS).unlink()


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return read_json_object(path) if path.is_file() else {}
    except InputError:
        return {}
