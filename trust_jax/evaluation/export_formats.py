"""COCO results, MOTChallenge and Scalabel, written a frame at a time."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from trust_jax.evaluation.predictions import xywh

# Scalabel's schema calls these optional, but under pydantic 2 its loader insists on them.
_OTHER_SHAPES = dict.fromkeys(("box3d", "poly2d", "rle", "graph"))


class Frame(NamedTuple):
    """One frame's boxes, with what each format calls the frame and the classes.

    Attributes:
        video: Its video's name.
        number: Scalabel's `frameIndex`.
        mot_number: MOTChallenge's, from 1.
        picture: Its file's name.
        image_id: COCO's.
        classes: The id and the name of each class.
        boxes: `BOX` records, whose labels index `classes`.
    """

    video: str
    number: int
    mot_number: int
    picture: str
    image_id: Any
    classes: Sequence[tuple[Any, str]]
    boxes: np.ndarray

    def rows(self, geometry: np.ndarray) -> Iterator[tuple[list[float], float, int, int]]:
        """Yields each box's `geometry`, score, label and track as plain numbers."""
        # Scores keep every digit: rounding would tie them, and ties change mAP.
        columns = geometry.round(4), *(self.boxes[name] for name in ("score", "label", "track_id"))
        return zip(*(column.tolist() for column in columns), strict=True)


def _coco(frames: Iterable[Frame]) -> Iterator[bytes]:
    return _json_list(
        {
            "image_id": frame.image_id,
            "category_id": frame.classes[label][0],
            "bbox": box,
            "score": score,
            **({"track_id": track} if track >= 0 else {}),
        }
        for frame in frames
        for box, score, label, track in frame.rows(xywh(frame.boxes["box"]))
    )


def _mot(frames: Iterable[Frame], *, with_classes: bool) -> Iterator[bytes]:
    """Frames, pixels, tracks and classes all count from 1, and every box is fully visible.

    TrackEval refuses any class above 1, so unless asked, several classes are all -1: unstated.
    """
    for frame in frames:
        is_stated = with_classes or len(frame.classes) == 1
        geometry = xywh(frame.boxes["box"]) + np.array([1, 1, 0, 0])
        for box, score, label, track in frame.rows(geometry):
            identity, kind = track + 1 if track >= 0 else -1, label + 1 if is_stated else -1
            fields = frame.mot_number, identity, *box, score, kind, 1, -1
            yield f"{','.join(map(str, fields))}\n".encode()


MOT_LINE = re.compile(rb"\d+,-?\d+(,-?\d+\.\d{1,4}){4},[\d.e-]+,(-?\d+,1|[1-9]\d*,-1),-1\n")
"""A line as this release or 0.2.0 writes it. Other trackers end theirs in -1,-1,-1."""


def _scalabel(frames: Iterable[Frame]) -> Iterator[bytes]:
    return _json_list(
        {
            "name": _in_utf8(frame.picture),
            "videoName": _in_utf8(frame.video),
            "frameIndex": frame.number,
            "url": None,
            "labels": list(_scalabel_labels(frame)),
        }
        for frame in frames
    )


def _scalabel_labels(frame: Frame) -> Iterator[dict[str, Any]]:
    corners = frame.boxes["box"].astype(np.float64)
    corners[:, 2:] -= 1  # Scalabel's far corner is the last pixel inside the box.
    for row, (box, score, label, track) in enumerate(frame.rows(corners)):
        yield {
            "id": str(track) if track >= 0 else f"{frame.number}-{row}",
            "category": frame.classes[label][1],
            "score": score,
            "box2d": dict(zip(("x1", "y1", "x2", "y2"), box, strict=True)),
            **_OTHER_SHAPES,
        }


def _in_utf8(file_name: str) -> str:
    return file_name.encode(errors="replace").decode()


def _json_list(entries: Iterable[Any]) -> Iterator[bytes]:
    yield b"["
    for index, entry in enumerate(entries):
        yield (b",\n" if index else b"\n") + orjson.dumps(entry)
    yield b"\n]\n"


class Format(NamedTuple):
    """How to write a format, and which boxes its usual tools expect."""

    encode: Callable[[Iterable[Frame]], Iterator[bytes]]
    boxes: str
    holds_one_video: bool = False


FORMATS = {
    "coco": Format(_coco, "all"),
    "mot": Format(functools.partial(_mot, with_classes=False), "tracked", True),
    "mot_classes": Format(functools.partial(_mot, with_classes=True), "tracked", True),
    "scalabel": Format(_scalabel, "all"),
}
