"""What the readers and writers of detections share, whatever the format."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from jaxtyping import Float
from numpy.typing import ArrayLike

from trust_jax.data.labels.table import frame_range
from trust_jax.errors import InputError

DEFAULT_FPS = 30.0
MAX_VALUES = 500_000_000
"""The most numbers that a file may grow to once every frame is padded to the fullest: 2 GB."""

logger = logging.getLogger(__name__)


class Hints(NamedTuple):
    """What the user says about a file of detections. `load_recording` describes each."""

    classes: Sequence[str] | None
    labels: Path | None
    first_frame: int | None


class DetectionFile(NamedTuple):
    """A file's boxes as (frame, label, score, x0, y0, x1, y1), and what is known of the video."""

    rows: list[tuple[float, ...]]
    class_names: Sequence[str]
    num_frames: int = 0
    image_size: ArrayLike | None = None
    fps: float = 0
    first_image_id: int | None = None
    file_names: Mapping[int, str] = {}


class ExportFrame(NamedTuple):
    """One frame's boxes, with what each format calls the frame and the classes.

    Attributes:
        video: Its video's name.
        number: Scalabel's `frameIndex`.
        mot_number: MOTChallenge's, from 1.
        file_name: Its image's, if it has one. No two frames of a training set share a stem.
        image_id: COCO's.
        classes: The id and the name of each class.
        boxes: `BOX` records, whose labels index `classes`.
        time: Seconds from the video's first frame.
        size: In a training set, its image's width and height. The boxes then lie inside.
        jpeg: In a training set, its image.
    """

    video: str
    number: int
    mot_number: int
    file_name: str | None
    image_id: Any
    classes: Sequence[tuple[Any, str]]
    boxes: np.ndarray
    time: float | None = None
    size: tuple[int, int] = (0, 0)
    jpeg: bytes = b""

    def rows(self, geometry: np.ndarray) -> Iterator[tuple[list[float], float, int, int]]:
        """Yields each box's `geometry`, score, label and track as plain numbers."""
        # Scores keep every digit: rounding would tie them, and ties change mAP.
        columns = geometry.round(4), *(self.boxes[name] for name in ("score", "label", "track_id"))
        return zip(*(column.tolist() for column in columns), strict=True)


def json_list(entries: Iterable[Any]) -> Iterator[bytes]:
    """Encodes a JSON list piece by piece, an entry to a line."""
    yield b"["
    for index, entry in enumerate(entries):
        yield (b",\n" if index else b"\n") + orjson.dumps(entry)
    yield b"\n]\n"


def xywh(corners: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "boxes 4"]:
    """Returns boxes as left, top, width and height."""
    corners = corners.astype(np.float64)
    low, high = corners[:, :2], corners[:, 2:]
    return np.hstack([low, high - low])


def frame_index(number: int, first: int, place: object) -> int:
    """Counts a file's frame `number` from 0, given the number of its `first` frame."""
    if number < first:
        raise InputError(
            f"{place}: frame {number}, but the first is {first}. If the file counts from "
            f"{number}, pass --first_frame={number}."
        )
    return number - first


def padded(contents: DetectionFile, path: Path) -> dict[str, np.ndarray]:
    """Returns a recording's arrays: each frame has as many rows as the fullest, in file order."""
    table = np.array(contents.rows, np.float64).reshape(-1, 7)
    if not (len(table) or contents.num_frames):
        raise InputError(f"{path} holds no detections.")
    if not np.isfinite(table).all():
        raise InputError(f"{path}: entry {np.isfinite(table).all(1).argmin()} is not finite.")
    frame_range(0, int(table[:, 0].max(initial=contents.num_frames)) + 1, str(path))
    table = table[np.argsort(table[:, 0], kind="stable")]
    frame, label = table[:, :2].astype(int).T
    query = np.arange(len(frame)) - np.searchsorted(frame, frame)

    shape = max(contents.num_frames, frame.max(initial=0) + 1), query.max(initial=0) + 1
    num_classes = len(contents.class_names)
    if shape[0] * shape[1] * (5 + num_classes) > MAX_VALUES:
        raise InputError(
            f"{path} is too large at {shape[0]:,} frames of up to {shape[1]:,} boxes in "
            f"{num_classes} classes. Split it, or drop its weakest boxes."
        )
    boxes, scores = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32)
    class_probs = np.full((*shape, num_classes), 1 / num_classes, np.float32)
    boxes[frame, query] = table[:, 3:]
    scores[frame, query] = _as_probabilities(table[:, 2], path)
    class_probs[frame, query] = label[:, None] == np.arange(num_classes)

    if not contents.fps:
        logger.warning("%s gives no frame rate; assuming %g a second.", path, DEFAULT_FPS)
    extent = np.ceil(table[:, 5:].max(axis=0, initial=1))
    arrays = {
        "boxes": boxes,
        "scores": scores,
        "class_probs": class_probs,
        "class_names": np.array(contents.class_names),
        "image_size": np.array(extent if contents.image_size is None else contents.image_size),
        "fps": np.array(contents.fps or DEFAULT_FPS),
    }
    if names := contents.file_names:
        arrays["file_name"] = np.array([names.get(n, "") for n in range(len(scores))])
    return arrays


def _as_probabilities(scores: np.ndarray, path: Path) -> np.ndarray:
    """Keeps scores within 0-1 as they are, and maps others (DPM's, ACF's) there in order."""
    if not len(scores) or 0 <= scores.min() <= scores.max() <= 1:
        return scores
    low, high = scores.min(), scores.max()
    logger.warning("%s has scores from %g to %g; mapping them to 0.01-1.", path, low, high)
    return np.interp(scores, [low, high], [0.01, 1.0])
