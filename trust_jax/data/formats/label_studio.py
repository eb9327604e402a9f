"""Label Studio's own JSON: tasks that are images, or videos whose boxes have keyframes."""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.labels import file_names, table
from trust_jax.data.labels.table import AnnotatedImage, Annotation, Box, Labels, class_name
from trust_jax.errors import InputError

_Fields = Mapping[str, Any]


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    tasks = source.json if isinstance(source.json, list) else [source.json]
    if not (tasks and isinstance(tasks[0], dict) and {"data", "annotations"} <= tasks[0].keys()):
        return None
    images, videos = [], {}
    for task in tasks:
        if not (done := [entry for entry in task["annotations"] if not entry.get("was_cancelled")]):
            continue  # An unlabelled task is not an empty image, so it is not scored.
        chosen = max(done, key=lambda e: (bool(e.get("ground_truth")), e.get("updated_at") or ""))
        file, regions = _file_name(task["data"], source.path), _regions(chosen["result"])
        place = f"{source.path}, {file}"
        if tracks := [region for region in regions if "sequence" in region]:
            if (name := file_names.as_uploaded(PurePath(file).stem)) in videos:
                raise InputError(f"{source.path} has two tasks for the video {name!r}. Keep one.")
            videos[name] = tracks, place
        else:
            images.append(_image(file, regions, place))
    if not videos:
        return {"": Labels.from_images([], images)}
    # A class that one video lacks was still labelled in it.
    names = [_class_of(track, place) for tracks, place in videos.values() for track in tracks]
    return {name: _video(names, *video) for name, video in videos.items()}


def _file_name(data: _Fields, path: Path) -> str:
    """The field's name is the project's own choice, and its value an upload, a path or a URL."""
    usual = [data[key] for key in ("image", "img", "video", "video_url") if key in data]
    values = usual or [v for v in data.values() if isinstance(v, str) and PurePath(v).suffix]
    if len(values) != 1:
        raise InputError(f"{path}: cannot tell which of {list(data)} is the file. Call it 'image'.")
    url = urlsplit(values[0])
    return file_names.base_name(parse_qs(url.query).get("d", [unquote(url.path)])[0])


def _regions(results: list[_Fields]) -> list[dict[str, Any]]:
    """Joins the results that share an id, since a shape and its class may come apart."""
    regions: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    for index, result in enumerate(results):
        regions[result.get("id", index)] |= {**result, **result.get("value", {})}
    return list(regions.values())


def _class_of(region: _Fields, place: str) -> str:
    keys = "rectanglelabels", "polygonlabels", "labels"
    return class_name(next((region[key][0] for key in keys if region.get(key)), None), place)


def _box(shape: _Fields, width: float, height: float) -> Box:
    """Shapes are in percent of the image, and a rectangle turns about its top left corner."""
    across, down = width / 100, height / 100
    if "points" in shape:
        xs, ys = zip(*shape["points"], strict=True)
        return table.bounds([float(x) * across for x in xs], [float(y) * down for y in ys])
    x, y = float(shape["x"]) * across, float(shape["y"]) * down
    box = table.bounds(
        [x, x + float(shape["width"]) * across], [y, y + float(shape["height"]) * down]
    )
    return table.rotated(box, float(shape.get("rotation") or 0), (x, y))


def _image(file: str, regions: list[dict[str, Any]], place: str) -> AnnotatedImage:
    shapes = [region for region in regions if "height" in region or "points" in region]
    size = next(((float(s["original_width"]), float(s["original_height"])) for s in shapes), (0, 0))
    return AnnotatedImage(
        file, size, [Annotation(place, 0, _class_of(s, place), _box(s, *size)) for s in shapes]
    )


def _video(class_names: list[str], tracks: list[dict[str, Any]], place: str) -> Labels:
    keyframes = [key for track in tracks for key in track["sequence"]]
    last, time = max((int(key["frame"]), float(key.get("time") or 0)) for key in keyframes)
    length = max(last, *(int(track.get("framesCount") or 0) for track in tracks))
    frames = table.frame_range(0, length, place)
    boxes = [box for i, track in enumerate(tracks) for box in _track(track, i, length, place)]
    # Label Studio counts frames at the project's frameRate, 24 by default, not the video's.
    fps = last / time if time else 0
    return Labels.from_annotations(class_names, boxes, frames, table.FRACTIONS, fps=fps)


def _track(track: _Fields, identity: int, length: int, place: str) -> Iterator[Annotation]:
    """An enabled keyframe leads on to the next, or stays until the end. Frames count from 1."""
    keys = sorted(track["sequence"], key=lambda key: int(key["frame"]))
    name = _class_of(track, place)
    if any(float(key.get("rotation") or 0) for key in keys):
        raise InputError(f"{place} has a rotated box, but not the video's shape. Set it upright.")
    boxes = [
        Annotation(place, int(k["frame"]) - 1, name, _box(k, *table.FRACTIONS), identity)
        for k in keys
    ]
    for index, (key, box) in enumerate(zip(keys, boxes, strict=True)):
        following = boxes[index + 1] if index + 1 < len(boxes) else box._replace(frame=length)
        yield from table.interpolated(box, following) if key.get("enabled", True) else [box]
