"""CVAT's XML 1.1, "for images" and "for video"."""

import itertools
from pathlib import Path
from xml.etree.ElementTree import Element

from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.labels import file_names, table
from trust_jax.data.labels.table import AnnotatedImage, Annotation, Box, Labels, class_name
from trust_jax.errors import InputError

_SHAPES = ("box", "polygon", "ellipse", "mask")
"""Those with an area. Points, lines, skeletons and tags are no objects to detect."""


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    if source.xml.tag != "annotations":
        return None
    root, path = source.xml, source.path
    has_images = root.find("image") is not None
    is_video = not has_images or root.find("meta//original_size") is not None
    if is_video and len(root.findall("meta//task")) > 1:
        raise InputError(f"{path} is a CVAT project of several videos. Export each task by itself.")
    declared = root.findall("meta/*/labels/label")
    names = [class_name(label.findtext("name"), str(path)) for label in declared]
    if has_images:
        return {"": Labels.from_images(names, [_image(i, path) for i in root.findall("image")])}

    # Frame numbers are the video's own, also in a job that starts later or skips frames.
    step = int((root.findtext("meta//frame_filter") or "step=1").removeprefix("step="))
    tracks = [_track(track, step, path) for track in root.findall("track")]
    annotations = list(itertools.chain(*tracks))
    if all(len(track) <= 1 for track in tracks):  # CVAT writes a lone shape as a track too.
        annotations = [annotation._replace(track=None) for annotation in annotations]
    first = int(root.findtext("meta//start_frame") or 0)
    last = root.findtext("meta//stop_frame") or max((a.frame for a in annotations), default=-1)
    size = [float(root.findtext(f"meta//original_size/{key}") or 0) for key in ("width", "height")]
    frames = table.frame_range(first, int(last) + 1, str(path))[::step]
    return {"": Labels.from_annotations(names, annotations, frames, size)}


def _image(image: Element, path: Path) -> AnnotatedImage:
    name = file_names.base_name(image.attrib["name"])
    place = f"{path}, image {name}"
    annotations = [
        Annotation(place, 0, class_name(shape.get("label"), place), _box(shape))
        for shape in image
        if shape.tag in _SHAPES
    ]
    return AnnotatedImage(
        name, (float(image.get("width", 0)), float(image.get("height", 0))), annotations
    )


def _track(track: Element, step: int, path: Path) -> list[Annotation]:
    place = f"{path}, track {track.attrib['id']}"
    name = class_name(track.get("label"), place)
    shapes = sorted((s for s in track if s.tag in _SHAPES), key=lambda s: int(s.attrib["frame"]))
    keys = [Annotation(place, int(s.attrib["frame"]), name, _box(s), place) for s in shapes]
    return [
        annotation
        for shape, key, following in zip(shapes, keys, [*keys[1:], None], strict=False)
        if shape.get("outside") != "1"
        for annotation in (table.interpolated(key, following)[::step] if following else [key])
    ]


def _box(shape: Element) -> Box:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    if shape.tag == "polygon":
        points = list(map(float, shape.attrib["points"].replace(";", ",").split(",")))
        return table.bounds(points[::2], points[1::2])
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        x0, y0, x1, y1 = x - rx, y - ry, x + rx, y + ry
    else:
        x0, y0, x1, y1 = numbers("xtl", "ytl", "xbr", "ybr")
    centre = (x0 + x1) / 2, (y0 + y1) / 2
    return table.rotated((x0, y0, x1, y1), float(shape.get("rotation", 0)), centre)
