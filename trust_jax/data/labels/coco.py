"""COCO JSON, with the frame, video and track fields that video data sets add."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from natsort import natsorted, ns

from trust_jax.data.labels.table import Annotation, Labels, Role, class_name, plain_name
from trust_jax.errors import InputError


def read_coco(document: Mapping[str, Any], path: Path) -> dict[str, Labels]:
    """Returns each video's labels by name."""
    names = category_names(document, path)
    places = image_places(document, path)

    frames: dict[str, dict[int, dict[str, str]]] = collections.defaultdict(dict)
    for image in document["images"]:
        video, frame = places[image["id"]]
        if frame in frames[video]:
            raise InputError(
                f"{path}: two images are frame {frame} of one video. Give each image a video_id."
            )
        frames[video][frame] = {"image_id": json.dumps(image["id"])}
        if file_name := image.get("file_name"):
            frames[video][frame]["file"] = PurePosixPath(file_name).name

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

    ids: dict[str, Any] = {}
    for category, name in names.items():
        ids.setdefault(plain_name(name), category)  # Spellings of one class are merged.
    return {
        video: dataclasses.replace(
            Labels.from_annotations(list(names.values()), annotations[video], video_frames),
            class_ids=tuple(ids.values()),
        )
        for video, video_frames in frames.items()
    }


def category_names(document: Mapping[str, Any], path: Path) -> dict[Any, str]:
    return {entry["id"]: class_name(entry["name"], str(path)) for entry in document["categories"]}


def image_places(document: Mapping[str, Any], path: Path) -> dict[Any, tuple[str, int]]:
    """Returns the video and frame of each image id.

    Images without a `frame_id` follow each other in the order in which their files would be read.
    """
    video_names = {
        video["id"]: video.get("name", video.get("file_name", video["id"]))
        for video in document.get("videos", [])
    }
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
    ordered = natsorted(
        images, key=lambda image: image.get("file_name", image["id"]), alg=ns.IGNORECASE
    )
    rank = {image["id"]: frame for frame, image in enumerate(ordered)}
    return [rank[image["id"]] for image in images]


def _track(entry: Mapping[str, Any]) -> str | None:
    # MMTracking writes instance_id, and CVAT puts track_id among the attributes.
    fields = {**(entry.get("attributes") or {}), **entry}
    track = fields.get("track_id", fields.get("instance_id"))
    return None if track in (None, -1, "-1") else str(track)
