"""COCO JSON: labels, with the frame, video and track fields of video data sets, and results."""

import collections
import dataclasses
import itertools
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import orjson

from trust_jax.data import text
from trust_jax.data.class_names import plain_name
from trust_jax.data.exported_folder import Files
from trust_jax.data.formats import detections
from trust_jax.data.formats.detections import DetectionFile, ExportFrame, Hints, frame_index
from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.labels import file_names
from trust_jax.data.labels.table import Annotation, Labels, Numbering, Role, class_name, frame_range
from trust_jax.data.storage import printable
from trust_jax.errors import InputError

_Fields = Mapping[str, Any]


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    if not (isinstance(source.json, dict) and "images" in source.json):
        return None
    document, path = source.json, source.path
    names, videos, places = _index(document, path)
    annotations = collections.defaultdict(list)
    for index, entry in enumerate(document["annotations"]):
        place = f"{path}, annotations[{index}]"
        video, frame = _look_up(places, entry, "image_id", place)
        name = _look_up(names, entry, "category_id", place)
        ignored = int(entry.get("iscrowd") or 0) or int(entry.get("ignore") or 0)
        role = Role.REGION if ignored else Role.OBJECT
        annotations[video].append(Annotation(place, frame, name, _box(entry), _track(entry), role))

    # Spellings of one class are merged, under the id that the boxes use: Roboflow lists a parent
    # category without boxes first, often by the name of a real one.
    uses = collections.Counter(entry["category_id"] for entry in document["annotations"])
    ids = {plain_name(names[id_]): id_ for id_ in sorted(names, key=uses.__getitem__)}
    label_set = {}
    for video, images in videos.items():
        is_numbered = any("frame_id" in image for image in images.values())
        labels = Labels.from_annotations(
            list(names.values()),
            annotations[video],
            {frame: _tags(image) for frame, image in images.items()},
            [_size(images[frame]) for frame in sorted(images)],
            numbering=Numbering.FROM_0_OR_1 if is_numbered else Numbering.FILE_NAMES,
            fps=_fps(document),
        )
        class_ids = tuple(ids[plain_name(name)] for name in labels.class_names)
        label_set[video] = dataclasses.replace(labels, class_ids=class_ids)
    return label_set


def read_detections(source: ParsedFile, hints: Hints) -> DetectionFile | None:
    if source.kind != "json":
        return None
    results, path = source.json, source.path
    if not isinstance(results, list):
        raise InputError(f"{path} is not a COCO results file, which holds a list of boxes.")
    with text.expecting("COCO results JSON", path):
        if hints.labels is None:
            return _numbered_results(results, path, hints.classes, hints.first_frame)
        return _labelled_results(results, path, hints.labels, hints.first_frame or 0)


def write(frames: Iterable[ExportFrame]) -> Iterator[bytes]:
    return detections.json_list(
        _box_fields(frame.image_id, frame.classes[label][0], box, score, track)
        for frame in frames
        for box, score, label, track in frame.rows(detections.xywh(frame.boxes["box"]))
    )


def write_set(frames: Iterable[ExportFrame]) -> Files:
    """COCO's own layout, in which Datumaro and CVAT look for the labels by their name."""
    videos: dict[str, int] = {}
    classes: Sequence[tuple[Any, str]] = ()
    with tempfile.TemporaryFile() as images, tempfile.TemporaryFile() as boxes:
        box_ids = itertools.count(1)  # pycocotools takes an id of 0 for no match.
        for image_id, frame in enumerate(frames, start=1):
            yield f"images/{frame.file_name}", [frame.jpeg]
            image = {
                "id": image_id,
                "file_name": frame.file_name,
                "width": frame.size[0],
                "height": frame.size[1],
                "video_id": videos.setdefault(frame.video, len(videos) + 1),
                "frame_id": frame.number,
            }
            _append(images, image)
            for box, score, label, track in frame.rows(detections.xywh(frame.boxes["box"])):
                fields = _box_fields(image_id, frame.classes[label][0], box, score, track)
                extent = {"area": round(box[2] * box[3], 4), "iscrowd": 0, "segmentation": []}
                _append(boxes, {"id": next(box_ids), **fields, **extent})
            classes = frame.classes
        head = {
            "info": {"description": "Labelled by a model, with trust-jax"},
            "licenses": [],
            "categories": [{"id": id_, "name": name, "supercategory": ""} for id_, name in classes],
            "videos": [{"id": id_, "name": printable(name)} for name, id_ in videos.items()],
        }
        images.seek(0)
        boxes.seek(0)
        opening = orjson.dumps(head).removesuffix(b"}") + b',\n"images":['
        document = [opening], images, [b'\n],\n"annotations":['], boxes, [b"\n]}\n"]
        yield "annotations/instances_default.json", itertools.chain(*document)


def _box_fields(
    image_id: Any, category_id: Any, box: list[float], score: float, track: int
) -> dict[str, Any]:
    fields = {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score}
    return fields | ({"track_id": track} if track >= 0 else {})


def _append(entries: IO[bytes], entry: _Fields) -> None:
    """Adds to the inside of a JSON list, which waits on disk so that memory stays flat."""
    entries.write((b",\n" if entries.tell() else b"\n") + orjson.dumps(entry))


def _numbered_results(
    results: list[Any], path: Path, classes: Sequence[str] | None, first: int | None
) -> DetectionFile:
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
        _result_row(entry, frame_index(n, first, path), label_of[int(entry["category_id"])])
        for entry, n in zip(results, numbers, strict=True)
    ]
    return DetectionFile(rows, classes or [str(category) for category in ids], first_image_id=first)


def _labelled_results(results: list[Any], path: Path, labels: Path, first: int) -> DetectionFile:
    """Reads results that use the image and category ids of the label file `labels`."""
    document = text.parse_json(text.read_text(labels), labels)
    with text.expecting("COCO JSON", labels):
        names, videos, places = _index(document, labels)
    found = [_look_up(places, entry, "image_id", f"{path}, with {labels}") for entry in results]
    covered = {video for video, _ in found} or set(videos)
    if len(covered) != 1:
        raise InputError(f"{path} covers {len(covered)} videos. Split it into one file for each.")
    images = {frame_index(n, first, labels): image for n, image in videos[covered.pop()].items()}
    frames = frame_range(0, max(images) + 1, str(labels))
    # A detector may know more classes than were labelled; those keep their ids as names.
    classes = [names.get(entry["category_id"], str(entry["category_id"])) for entry in results]
    label_of = {name: i for i, name in enumerate(dict.fromkeys([*names.values(), *classes]))}
    sizes = {frame: _size(image) for frame, image in images.items() if all(_size(image))}
    usual_size = next(iter(sizes.values()), None)
    return DetectionFile(
        [
            _result_row(entry, frame - first, label_of[name])
            for entry, (_, frame), name in zip(results, found, classes, strict=True)
        ],
        list(label_of),
        len(frames),
        usual_size and [sizes.get(frame, usual_size) for frame in frames],
        _fps(document),
        file_names={n: file for n, image in images.items() if (file := _tags(image).get("file"))},
    )


def _index(
    document: _Fields, path: Path
) -> tuple[dict[Any, str], dict[str, dict[int, _Fields]], dict[Any, tuple[str, int]]]:
    """Returns each category id's name, each video's images by frame, and where each image id is."""
    names = {entry["id"]: class_name(entry["name"], str(path)) for entry in document["categories"]}
    video_names = {
        video["id"]: video.get("name", video.get("file_name", video["id"]))
        for video in document.get("videos", [])
    }
    ids = {image.get("video_id", "") for image in document["images"]}
    if len(ids) == 1 and isinstance(video_names.get(only := ids.pop(), only), int):
        video_names[only] = ""  # A lone video with only a number is named after the file.
    listed = collections.defaultdict(list)
    for image in document["images"]:
        video_id = image.get("video_id", "")
        listed[str(video_names.get(video_id, video_id))].append(image)

    videos: dict[str, dict[int, _Fields]] = collections.defaultdict(dict)
    places = {}
    for video, images in listed.items():
        for image, frame in zip(images, _frame_numbers(images), strict=True):
            if image["id"] in places:
                raise InputError(f"{path}: two images have the same id.")
            if frame in videos[video]:
                raise InputError(
                    f"{path}: two images are frame {frame} of one video. "
                    "Give each image a video_id."
                )
            videos[video][frame], places[image["id"]] = image, (video, frame)
    return names, videos, places


def _tags(image: _Fields) -> dict[str, str]:
    file = {"file": file_names.base_name(image["file_name"])} if image.get("file_name") else {}
    return {"image_id": json.dumps(image["id"]), **file}


def _size(image: _Fields) -> tuple[float, float]:
    return float(image.get("width") or 0), float(image.get("height") or 0)


def _fps(document: _Fields) -> float:
    fps = info.get("fps") if isinstance(info := document.get("info"), dict) else None
    return fps if isinstance(fps, int | float) else 0


def _result_row(entry: _Fields, frame: int, label: int) -> tuple[float, ...]:
    return (float(frame), label, float(entry["score"]), *_box(entry))


def _whole_id(entry: Any, key: str) -> int:
    if not re.fullmatch(r"-?\d+(\.0)?", str(entry[key])):
        raise ValueError(f"{key} {entry[key]!r} is not a whole number, so it needs --coco_labels")
    return int(float(entry[key]))


def _look_up(table: Mapping[Any, Any], entry: _Fields, key: str, place: str) -> Any:
    if entry[key] not in table:
        raise InputError(f"{place}: {key} {entry[key]!r} is not defined.")
    return table[entry[key]]


def _box(entry: _Fields) -> tuple[float, float, float, float]:
    left, top, width, height = map(float, entry["bbox"])
    return left, top, left + width, top + height


def _frame_numbers(images: Sequence[_Fields]) -> list[int]:
    """Images without a `frame_id` are counted in the order of their file names."""
    if any("frame_id" in image for image in images):
        return [int(image["frame_id"]) for image in images]
    return file_names.ranks(
        [file_names.base_name(str(image.get("file_name") or image["id"])) for image in images]
    )


def _track(entry: _Fields) -> str | None:
    # MMTracking writes instance_id, and CVAT puts track_id among the attributes.
    fields = {**(entry.get("attributes") or {}), **entry}
    track = fields.get("track_id", fields.get("instance_id"))
    return None if track in (None, -1, "-1") else str(track)
