"""CVAT's XML 1.1, "for images" and "for video"."""

import contextlib
import itertools
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from trust_jax.data.exported_folder import Files
from trust_jax.data.formats.detections import ExportFrame
from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.labels import file_names, table
from trust_jax.data.labels.table import AnnotatedImage, Annotation, Box, Labels, class_name
from trust_jax.errors import InputError

_SHAPES = ("box", "polygon", "ellipse", "mask")
"""Those with an area. Points, lines, skeletons and tags are no objects to detect."""

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_HEAD = """<?xml version="1.0" encoding="utf-8"?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <id>0</id>
      <name>{name}</name>
      <size>{count}</size>
      <mode>interpolation</mode>
      <start_frame>0</start_frame>
      <stop_frame>{last}</stop_frame>
      <frame_filter>step={step}</frame_filter>
      <labels>
{labels}      </labels>
      <original_size><width>{size[0]}</width><height>{size[1]}</height></original_size>
    </task>
  </meta>
"""
_LABEL = "        <label><name>{}</name><attributes></attributes></label>\n"
# CVAT drops a box that is not a keyframe, and puts its own interpolation there.
_BOX = (
    b'    <box frame="%d" outside="%d" occluded="0" keyframe="1" '
    b'xtl="%.2f" ytl="%.2f" xbr="%.2f" ybr="%.2f" z_order="0"></box>\n'
)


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


def write_set(frames: Iterable[ExportFrame]) -> Files:
    """One video's tracks, under its own frame numbers, as a task with a frame step has them."""
    # The file is ordered by track. A nameless database sorts on disk, so memory stays flat.
    with contextlib.closing(sqlite3.connect("")) as boxes, _disk_errors():
        boxes.execute("CREATE TABLE boxes (track, label, frame, x0, y0, x1, y1)")
        count, sizes, lone_ids = 0, set(), itertools.count(-1, -1)
        for count, frame in enumerate(frames, start=1):
            if count == 1:
                names = [_as_xml(name) for _, name in frame.classes]
            yield f"images/frame_{frame.number:06d}.jpg", [frame.jpeg]
            rows = (
                (track if track >= 0 else next(lone_ids), label, frame.number, *box)
                for box, _, label, track in frame.rows(frame.boxes["box"])
            )
            boxes.executemany("INSERT INTO boxes VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            sizes.add(frame.size)
        step = frame.number // (count - 1) if count > 1 else 1
        head = _HEAD.format(
            name=_as_xml(_NOT_IN_XML.sub("_", frame.video)),
            count=count,
            last=frame.number,
            step=step,
            labels="".join(map(_LABEL.format, names)),
            size=frame.size if len(sizes) == 1 else (0, 0),  # Datumaro needs one, even if unknown.
        )
        ordered = boxes.execute("SELECT * FROM boxes ORDER BY track < 0, abs(track), label, frame")
        tracks = _written_tracks(ordered, names, step, frame.number)
        yield "annotations.xml", itertools.chain([head.encode()], tracks, [b"</annotations>\n"])


def _written_tracks(
    boxes: Iterable[tuple], names: Sequence[str], step: int, last: int
) -> Iterator[bytes]:
    """A track of CVAT's has one label, and lasts until a box says that it is outside."""
    for number, ((_, label), rows) in enumerate(itertools.groupby(boxes, lambda row: row[:2])):
        yield f'  <track id="{number}" label="{names[label]}" source="auto">\n'.encode()
        for (_, _, frame, *box), following in itertools.pairwise(itertools.chain(rows, [()])):
            yield _BOX % (frame, False, *box)
            if frame < last and following[2:3] != (frame + step,):
                yield _BOX % (frame + step, True, *box)
        yield b"  </track>\n"


def _as_xml(name: str) -> str:
    if _NOT_IN_XML.search(name):
        raise InputError(f"XML cannot hold the class name {name!a}. Choose another --format.")
    return escape(name, {'"': "&quot;", "\t": "&#9;", "\n": "&#10;", "\r": "&#13;"})


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise InputError(f"Cannot sort the tracks: {error}. Set TMPDIR to a roomy disk.") from None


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
