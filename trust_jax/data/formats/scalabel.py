"""Scalabel JSON, the format of SHIFT's det_2d.json and of BDD100K."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from trust_jax.data.class_names import plain_name
from trust_jax.data.formats.detections import ExportFrame, json_list
from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.labels.table import Annotation, Labels, Numbering, Role, class_name
from trust_jax.data.text import parse_table, read_text
from trust_jax.errors import InputError

_BDD_CLASSES = ("pedestrian", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle")
_BDD_IGNORED = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}
"""BDD100K's unscored categories, and the class for which each is a region to ignore."""
_BDD_NAME = "{}-{:07d}.jpg"

# Scalabel's schema calls these optional, but under pydantic 2 its loader insists on them.
_OTHER_SHAPES = dict.fromkeys(("box3d", "poly2d", "rle", "graph"))

_TAGS = {
    "timeofday": "timeofday",
    "timeofday_coarse": "timeofday",
    "weather": "weather",
    "weather_coarse": "weather",
    "shift_type": "shift_type",
    "shift_length": "shift_length",
}


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    """Returns each video's labels by name. A seq.csv beside the file fills in missing tags."""
    document, path = source.json, source.path
    if isinstance(document, list) and all(
        isinstance(e, dict) and "name" in e for e in document[:1]
    ):
        document = {"frames": document}
    if not (isinstance(document, dict) and "frames" in document):
        return None
    sequence_tags = _read_sequence_table(path.with_name("seq.csv"))

    frames: dict[str, dict[int, dict[str, str]]] = collections.defaultdict(dict)
    annotations: dict[str, list[Annotation]] = collections.defaultdict(list)
    sizes = {}
    for entry in document["frames"]:
        file_name = PurePosixPath(entry["name"])
        video = str(entry.get("videoName") or entry.get("video_name") or file_name.stem)
        frame = int(next((n for n in map(entry.get, ("frameIndex", "index")) if n is not None), 0))
        place = f"{path}, frame {frame} of {video}"
        if frame in frames[video]:
            raise InputError(f"{place} is listed twice.")
        frames[video][frame] = {
            "name": entry["name"],
            "file": file_name.name,
            **sequence_tags.get(video, {}),
            **_tags(entry.get("attributes") or {}),
        }
        size = entry.get("size") or (document.get("config") or {}).get("imageSize") or {}
        sizes[video, frame] = size.get("width") or 0, size.get("height") or 0
        annotations[video] += [
            _annotation(label, frame, place)
            for label in entry.get("labels") or []
            if label.get("box2d")
        ]

    declared = _leaf_names((document.get("config") or {}).get("categories") or [])
    found = sorted({str(box.class_name) for boxes in annotations.values() for box in boxes})
    spellings = {plain_name(name): name for name in found}
    if not declared and spellings.keys() <= set(_BDD_CLASSES):
        # A class that one video lacks was still labelled in it.
        declared = [spellings.get(name, name) for name in _BDD_CLASSES]
    class_names = list(dict.fromkeys([*declared, *found]))
    return {
        video: Labels.from_annotations(
            class_names,
            annotations[video],
            video_frames,
            [sizes[video, frame] for frame in sorted(video_frames)],
            numbering=Numbering.FROM_0_OR_1,
        )
        for video, video_frames in frames.items()
    }


def write(frames: Iterable[ExportFrame]) -> Iterator[bytes]:
    return json_list(
        {
            "name": _in_utf8(frame.file_name or _BDD_NAME.format(frame.video, frame.number + 1)),
            "videoName": _in_utf8(frame.video),
            "frameIndex": frame.number,
            "url": None,
            "labels": list(_written_labels(frame)),
        }
        for frame in frames
    )


def _written_labels(frame: ExportFrame) -> Iterator[dict[str, Any]]:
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


def _annotation(label: Mapping[str, Any], frame: int, place: str) -> Annotation:
    x0, y0, x1, y1 = (float(label["box2d"][key]) for key in ("x1", "y1", "x2", "y2"))
    flags = {key.casefold(): value for key, value in (label.get("attributes") or {}).items()}
    name = class_name(label["category"], place)
    ignored = plain_name(name) in _BDD_IGNORED or flags.get("crowd") or flags.get("ignored")
    return Annotation(
        place,
        frame,
        _BDD_IGNORED.get(plain_name(name), name),
        (x0, y0, x1 + 1, y1 + 1),  # Scalabel's far corner is the last pixel inside the box.
        label.get("id"),
        Role.REGION if ignored else Role.OBJECT,
    )


def _leaf_names(categories: list[Any]) -> list[str]:
    return [
        name
        for category in categories
        for name in _leaf_names(category.get("subcategories") or []) or [str(category["name"])]
    ]


def _tags(attributes: Mapping[str, Any]) -> dict[str, str]:
    return {tag: str(attributes[key]) for key, tag in _TAGS.items() if attributes.get(key)}


def _read_sequence_table(path: Path) -> dict[str, dict[str, str]]:
    """Returns the tags with which each of SHIFT's sequences starts, if the table is there."""
    if not path.exists():
        return {}
    rows = parse_table(read_text(path), path)
    for header, row in enumerate(rows):  # A title may come first.
        columns = [plain_name(name).replace(" ", "_").removeprefix("start_") for name in row.fields]
        if "video" in columns:
            entries = [dict(zip(columns, row.fields, strict=False)) for row in rows[header + 1 :]]
            return {entry.get("video", ""): _tags(entry) for entry in entries}
    raise InputError(f"{path}: a line must name the columns, 'video' among them.")
