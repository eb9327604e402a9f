"""COCO JSON, with the frame, video and track fields that video data sets add."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trust_jax.data.labels import file_names
from trust_jax.data.labels.source import Source
from trust_jax.data.labels.table import Annotation, Labels, Numbering, Role, class_name, plain_name
from trust_jax.errors import InputError


def recognises(source: Source) -> bool:
    return isinstance(source.json, dict) and "images" in source.json


def read(source: Source) -> dict[str, Labels]:
    document, path = source.json, source.path
    names = category_names(document, path)
    places = image_places(document, path)

    frames: dict[str, dict[int, dict[str, str]]] = collections.defaultdict(dict)
    sizes, numbered = {}, set()
    for image in document["images"]:
        video, frame = places[image["id"]]
        if frame in frames[video]:
            raise InputError(
                f"{path}: two images are frame {frame} of one video. Give each image a video_id."
            )
        frames[video][frame] = {"image_id": json.dumps(image["id"])}
        if file_name := image.get("file_name"):
            frames[video][frame]["file"] = file_names.base_name(file_name)
        sizes[video, frame] = image.get("width") or 0, image.get("height") or 0
        if "frame_id" in image:
            numbered.add(video)

    annotations = collections.defaultdict(list)
    for index, entry in enumerate(document["annotations"]):
        place = f"{path}, annotations[{index}]"
        video, frame = look_up(places, entry, "image_id", place)
        name = look_up(names, entry, "category_id", place)
        ignored = int(entry.get("iscrowd") or 0) or int(entry.get("ignore") or 0)
        role = Role.REGION if ignored else Role.OBJECT
        annotations[video].append(
            Annotation(place, frame, name, corners(entry), _track(entry), role)
        )

    # Spellings of one class are merged, under the id that the boxes use: Roboflow lists a parent
    # category without boxes first, often by the name of a real one.
    uses = collections.Counter(entry["category_id"] for entry in document["annotations"])
    ids = {plain_name(names[id_]): id_ for id_ in sorted(names, key=uses.__getitem__)}
    info = document.get("info")
    fps = info.get("fps") if isinstance(info, dict) else None
    videos = {}
    for video, video_frames in frames.items():
        labels = Labels.from_annotations(list(names.values()), annotations[video], video_frames)
        videos[video] = dataclasses.replace(
            labels.with_size([sizes[video, frame] for frame in sorted(video_frames)]),
            class_ids=tuple(ids[plain_name(name)] for name in labels.class_names),
            numbering=Numbering.FROM_0_OR_1 if video in numbered else Numbering.FILE_NAMES,
            fps=fps if isinstance(fps, int | float) else 0,
        )
    return videos


def category_names(document: Mapping[str, Any], path: Path) -> dict[Any, str]:
    return {entry["id"]: class_name(entry["name"], str(path)) for entry in document["categories"]}


def image_places(document: Mapping[str, Any], path: Path) -> dict[Any, tuple[str, int]]:
    """Returns the video and frame of each image id.

    Images without a `frame_id` are counted in the order of their file names.
    """
    video_names = {
        video["id"]: video.get("name", video.get("file_name", video["id"]))
        for video in document.get("videos", [])
    }
    ids = {image.get("video_id", "") for image in document["images"]}
    if len(ids) == 1 and isinstance(video_names.get(only := ids.pop(), only), int):
        video_names[only] = ""  # A bare number names nothing, so the file's name will.
    videos = collections.defaultdict(list)
    for image in document["images"]:
        video_id = image.get("video_id", "")
        videos[str(video_names.get(video_id, video_id))].append(image)
    places = {
        image["id"]: (video, frame)
        for video, images in videos.items()
        for image, frame in zip(images, _frame_numbers(images), strict=True)
    }
    if len(places) < len(document["images"]):
        raise InputError(f"{path}: two images have the same id.")
    return places


def look_up(table: Mapping[Any, Any], entry: Mapping[str, Any], key: str, place: str) -> Any:
    if entry[key] not in table:
        raise InputError(f"{place}: {key} {entry[key]!r} is not defined.")
    return table[entry[key]]


def corners(entry: Mapping[str, Any]) -> tuple[float, float, float, float]:
    x, y, width, height = map(float, entry["bbox"])
    return x, y, x + width, y + height


def _frame_numbers(images: Sequence[Mapping[str, Any]]) -> list[int]:
    if any("frame_id" in image for image in images):
        return [int(image["frame_id"]) for image in images]
    return file_names.ranks(
        [file_names.base_name(str(image.get("file_name") or image["id"])) for image in images]
    )


def _track(entry: Mapping[str, Any]) -> str | None:
    # MMTracking writes instance_id, and CVAT puts track_id among the attributes.
    fields = {**(entry.get("attributes") or {}), **entry}
    track = fields.get("track_id", fields.get("instance_id"))
    return None if track in (None, -1, "-1") else str(track)
