"""Other detectors' output files as recordings: MOTChallenge det.txt and COCO results."""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from trust_jax.data import text
from trust_jax.data.labels import coco, mot
from trust_jax.data.labels.table import MAX_FRAMES
from trust_jax.data.recording.read import Recording
from trust_jax.errors import InputError

DEFAULT_FPS = 30.0
MAX_VALUES = 500_000_000
"""The most numbers that a file may grow to once every frame is padded to the fullest: 2 GB."""

_logger = logging.getLogger(__name__)


class _Contents(NamedTuple):
    """A file's boxes as (frame, label, score, x0, y0, x1, y1), and what is known of the video."""

    rows: list[tuple[float, ...]]
    class_names: Sequence[str]
    num_frames: int = 0
    image_size: tuple[float, float] | None = None
    fps: float | None = None
    first_image_id: int | None = None
    file_names: Mapping[int, str] = {}


def read_detection_file(
    path: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    image_size: tuple[float, float] | None = None,
    fps: float | None = None,
    labels: str | os.PathLike[str] | None = None,
    first_frame: int | None = None,
) -> Recording:
    """Reads one video's detections as a recording without features.

    Args:
        path: A MOTChallenge det.txt, or a COCO results list.
        classes: Names for the file's classes. MOTChallenge has one, "pedestrian". COCO results
            take them in the order of their category ids, or from `labels`, or else use the ids.
        image_size: Width and height. By default from seqinfo.ini or `labels`, else the boxes.
        fps: By default from seqinfo.ini or `labels`, else 30.
        labels: The COCO file whose image and category ids the results use. Without it, image
            ids are frame numbers.
        first_frame: The number that the file, or `labels`, gives the video's first frame. By
            default it is 1 in a det.txt and 0 in `labels`. For image ids it is 1 unless one is 0.
    """
    path = Path(path)
    content = text.read_text(path)
    if not text.is_json(content, path):
        contents = _read_mot(content, path, classes, 1 if first_frame is None else first_frame)
    else:
        results = text.parse_json(content, path)
        if not isinstance(results, list):
            raise InputError(f"{path} is not a COCO results file, which holds a list of boxes.")
        with text.expecting("COCO results JSON", path):
            contents = (
                _read_numbered_results(results, path, classes, first_frame)
                if labels is None
                else _read_labelled_results(results, path, Path(labels), first_frame or 0)
            )
    known = contents._replace(image_size=image_size or contents.image_size, fps=fps or contents.fps)
    return _pad(known, path)


def _read_mot(content: str, path: Path, classes: Sequence[str] | None, first: int) -> _Contents:
    if classes and len(classes) > 1:
        raise InputError(f"{path} holds one class, but {len(classes)} names were given.")
    contents = _Contents([], classes or [mot.CLASS_NAME])
    if info := mot.read_sequence_info(path):
        size = info.image_size if all(info.image_size) else None
        contents = contents._replace(
            num_frames=info.num_frames, image_size=size, fps=info.fps or None
        )
    for row in text.parse_frame_table(content, path, mot.MIN_COLUMNS + 1):
        frame = _frame_index(row.integer(0), first, row.place)
        if 0 < contents.num_frames <= frame:
            raise InputError(
                f"{row.place}: frame {row.fields[0]}, but seqinfo.ini says that the video has "
                f"{contents.num_frames}. Correct it, or move it if it describes another video."
            )
        left, top, width, height, score = (row.number(column) for column in range(2, 7))
        left, top = left - 1, top - 1  # MOTChallenge counts pixels from 1.
        contents.rows.append((frame, 0, score, left, top, left + width, top + height))
    return contents


def _frame_index(number: int, first: int, place: object) -> int:
    if number < first:
        raise InputError(
            f"{place}: frame {number}, but the first is {first}. If the file counts from "
            f"{number}, pass --first_frame={number}."
        )
    return number - first


def _read_numbered_results(
    results: list[Any], path: Path, classes: Sequence[str] | None, first: int | None
) -> _Contents:
    """Reads results whose image ids are frame numbers.

    Results list only what was found, so a lowest id of 1 does not prove that ids count from 1. The
    recording keeps the id that was taken for frame 0, to be checked when it meets labels.
    """
    ids = sorted({_whole_id(entry, "category_id") for entry in results})
    if ids and classes and len(classes) != len(ids):
        numberings = [range(start, start + len(classes)) for start in (0, 1)]
        fitting = [n for n in numberings if ids[0] in n and ids[-1] in n]
        if len(fitting) != 1:
            raise InputError(
                f"{path} uses category ids {ids}. Give one class name for each, in that order, "
                "or the COCO file that names them as --coco_labels."
            )
        ids = list(fitting[0])
    label_of = {category: label for label, category in enumerate(ids)}
    numbers = [_whole_id(entry, "image_id") for entry in results]
    if first is None:
        first = 0 if 0 in numbers else 1
    rows = [
        _result_row(entry, _frame_index(n, first, path), label_of[int(entry["category_id"])])
        for entry, n in zip(results, numbers, strict=True)
    ]
    return _Contents(rows, classes or [str(category) for category in ids], first_image_id=first)


def _whole_id(entry: Any, key: str) -> int:
    if not re.fullmatch(r"-?\d+(\.0)?", str(entry[key])):
        raise ValueError(f"{key} {entry[key]!r} is not a whole number, so it needs --coco_labels")
    return int(float(entry[key]))


def _read_labelled_results(results: list[Any], path: Path, labels: Path, first: int) -> _Contents:
    document = text.parse_json(text.read_text(labels), labels)
    with text.expecting("COCO JSON", labels):
        names, places = coco.category_names(document, labels), coco.image_places(document, labels)
        images = {image["id"]: image for image in document["images"]}
    # A detector may know more classes than were labelled; those keep their ids as names.
    names |= {
        e["category_id"]: str(e["category_id"]) for e in results if e["category_id"] not in names
    }
    label_of = {category: label for label, category in enumerate(names)}
    found = [coco.look_up(places, entry, "image_id", f"{path}, with {labels}") for entry in results]
    videos = {video for video, _ in found or places.values()}
    if len(videos) != 1:
        raise InputError(f"{path} covers {len(videos)} videos. Split it into one file for each.")
    frames = {
        image_id: _frame_index(frame, first, labels)
        for image_id, (video, frame) in places.items()
        if video in videos
    }
    image = images[next(iter(frames))]
    return _Contents(
        [_result_row(e, frames[e["image_id"]], label_of[e["category_id"]]) for e in results],
        list(names.values()),
        max(frames.values()) + 1,
        (float(image["width"]), float(image["height"])) if "width" in image else None,
        (document.get("info") or {}).get("fps"),
        file_names={
            frame: PureWindowsPath(images[image_id]["file_name"]).name  # Splits at either slash.
            for image_id, frame in frames.items()
            if images[image_id].get("file_name")
        },
    )


def _result_row(entry: Any, frame: int, label: int) -> tuple[float, ...]:
    return (float(frame), label, float(entry["score"]), *coco.corners(entry))


def _pad(contents: _Contents, path: Path) -> Recording:
    """Gives every frame as many rows as the fullest, keeping the file's order within a frame."""
    table = np.array(contents.rows, np.float64).reshape(-1, 7)
    if not (len(table) or contents.num_frames):
        raise InputError(f"{path} holds no detections.")
    if not np.isfinite(table).all():
        raise InputError(f"{path}: entry {np.isfinite(table).all(1).argmin()} is not finite.")
    if table[:, 0].min(initial=0) < 0 or table[:, 0].max(initial=contents.num_frames) >= MAX_FRAMES:
        raise InputError(f"{path}: a frame number is before the first or over {MAX_FRAMES:,}.")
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

    if contents.fps is None:
        _logger.warning("%s gives no frame rate; assuming %g a second.", path, DEFAULT_FPS)
    recording = Recording.from_arrays(
        boxes=boxes,
        scores=scores,
        class_probs=class_probs,
        class_names=np.array(contents.class_names),
        image_size=np.array(contents.image_size or np.ceil(table[:, 5:].max(axis=0, initial=1))),
        fps=np.array(contents.fps or DEFAULT_FPS),
    )
    names = contents.file_names
    return dataclasses.replace(
        recording,
        frame_names=tuple(names.get(n, "") for n in range(len(recording))) if names else None,
        has_image_size=contents.image_size is not None,
        first_image_id=contents.first_image_id,
    )


def _as_probabilities(scores: np.ndarray, path: Path) -> np.ndarray:
    """Keeps scores within 0-1 as they are, and maps others (DPM's, ACF's) there in order."""
    if not len(scores) or 0 <= scores.min() <= scores.max() <= 1:
        return scores
    low, high = scores.min(), scores.max()
    _logger.warning("%s has scores from %g to %g; mapping them to 0.01-1.", path, low, high)
    return np.interp(scores, [low, high], [0.01, 1.0])
