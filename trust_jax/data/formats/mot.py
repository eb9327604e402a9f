"""MOTChallenge text: frame, id, left, top, width, height, confidence, and more."""

import configparser
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trust_jax.data import text
from trust_jax.data.formats.detections import DetectionFile, ExportFrame, Hints, frame_index, xywh
from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.formats.yolo import read_name_list
from trust_jax.data.labels.table import Annotation, Box, Labels, Role, corners, frame_range
from trust_jax.errors import InputError

EXPORTED_LINE = re.compile(rb"\d+,-?\d+(,-?\d+\.\d{1,4}){4},[\d.e-]+,(-?\d+,1|[1-9]\d*,-1),-1\n")
"""A line as this release or 0.2.0 writes it. Other trackers end theirs in -1,-1,-1."""

_CLASS_NAME = "pedestrian"
_CLASS_FIELD = re.compile(r"\d+(\.0+)?|[^\W\d].*")  # A whole number or a name.
_PEDESTRIAN = {-1, 1}
_ON_VEHICLE, _NON_MOTORISED_VEHICLE = 2, 6
_LOOK_ALIKES = {7, 8, 12}
"""Static person, distractor and reflection."""

_COLUMN_NAMES = {
    "frame": r"frame(id|index|idx|no|number)?",
    "id": r"(track|target|object)?id",
    "left": r"left|x(0|1|min|tl)",
    "top": r"top|y(0|1|min|tl)",
    "width": r"w(idth)?",
    "height": r"h(eight)?",
    "confidence": r"conf(idence)?|score",
    "class": r"(class|category)(id)?",
    "visibility": r"vis(ibility)?",
    "right, bottom or centre": r"right|bottom|[xy](2|max|br|c|center|centre)|(c|center|centre)[xy]",
}
"""MOTChallenge's columns in their order, then those it lacks, and how headers spell each."""


class _SequenceInfo(NamedTuple):
    """What a seqinfo.ini says. Whatever is unknown is 0."""

    num_frames: int = 0
    image_size: tuple[float, float] = (0, 0)
    fps: float = 0


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    """Reads a gt.txt. A labels.txt beside it, as CVAT exports, names the classes."""
    if not source.sample:
        return None
    rows, path = ordered_rows(*source.table), source.path
    columns = len(rows[0].fields) if rows else 0
    # With ten columns (MOT15), the eighth is usually a position in the world.
    has_classes = columns in (8, 9) or (
        columns > 9
        and all(row.number(7).is_integer() and row.number(7) >= 0 for row in rows)
        and any(row.number(7) for row in rows)
    )
    class_ids = [row.integer(7) if has_classes else 1 for row in rows]
    if names := names_beside(path):
        boxes = [_named(row, number, names) for row, number in zip(rows, class_ids, strict=True)]
    else:
        sequence = sequence_folder(path).name if path.stem == "gt" else path.stem
        boxes = [_standard(row, n, sequence, path) for row, n in zip(rows, class_ids, strict=True)]

    if boxes and all(0 <= row.number(4) <= 1 for row in rows):
        raise InputError(f"{path}: column 5 is never over 1, so it is not MOTChallenge's width.")
    length, size, fps = _sequence_info(path)
    frames = frame_range(0, length, f"The seqinfo.ini of {path}") or None
    return {"": Labels.from_annotations(names or [_CLASS_NAME], boxes, frames, size, fps=fps)}


def read_detections(source: ParsedFile, hints: Hints) -> DetectionFile:
    """Reads a det.txt, whose boxes are all of one class."""
    path, classes = source.path, hints.classes or [_CLASS_NAME]
    if len(classes) > 1:
        raise InputError(f"{path} holds one class, but {len(classes)} names were given.")
    length, size, fps = _sequence_info(path)
    first = 1 if hints.first_frame is None else hints.first_frame
    rows: list[tuple[float, ...]] = []
    table = ordered_rows(*text.parse_number_table(source.content, path), min_columns=7)
    kinds = {row.fields[7] for row in table if len(row.fields) > 7}  # Or MOT15's world position.
    if not hints.classes and len(kinds) > 1 and all(map(_CLASS_FIELD.fullmatch, kinds)):
        raise InputError(
            f"{path} has {len(kinds)} classes in column 8, but a det.txt is read as one. Give COCO "
            "results instead, or one name for them all with --classes."
        )
    for row in table:
        frame = frame_index(row.integer(0), first, row.place)
        if 0 < length <= frame:
            raise InputError(
                f"{row.place}: frame {row.fields[0]}, but seqinfo.ini says that the video has "
                f"{length}. Correct it, or move it if it describes another video."
            )
        rows.append((frame, 0, row.number(6), *_box(row, first_pixel=1)))
    return DetectionFile(rows, classes, length, size if all(size) else None, fps)


def write(frames: Iterable[ExportFrame], *, with_classes: bool) -> Iterator[bytes]:
    """Frames, pixels, tracks and classes all count from 1, and every box is fully visible.

    TrackEval refuses any class above 1, so unless asked, a run of several classes writes -1.
    """
    for frame in frames:
        is_stated = with_classes or len(frame.classes) == 1
        geometry = xywh(frame.boxes["box"]) + np.array([1, 1, 0, 0])
        for box, score, label, track in frame.rows(geometry):
            identity, kind = track + 1 if track >= 0 else -1, label + 1 if is_stated else -1
            fields = frame.mot_number, identity, *box, score, kind, 1, -1
            yield f"{','.join(map(str, fields))}\n".encode()


def ordered_rows(
    headings: list[text.Row], rows: list[text.Row], min_columns: int = 6
) -> list[text.Row]:
    """Puts the columns in MOTChallenge's order, if a header names them in another."""
    if not rows:
        if headings and len(headings[-1].fields) < min_columns:
            raise InputError(f"{headings[0].place}: expected a table of numbers, but found text.")
        return []
    headers = (heading for heading in headings if len(heading.fields) == len(rows[0].fields))
    if order := next(filter(None, map(_column_order, headers)), None):
        rows = [
            row._replace(fields=["-1" if n is None else row.fields[n] for n in order])
            for row in rows
        ]
    if (found := len(rows[0].fields)) < min_columns:
        raise InputError(
            f"{rows[0].place}: found {found} columns, but expected {min_columns}: "
            f"{', '.join(list(_COLUMN_NAMES)[:min_columns])}."
        )
    return rows


def _column_order(header: text.Row) -> list[int | None]:
    """Returns where each of MOTChallenge's columns is, or nothing if none is out of place."""
    names = [re.sub(r"\(.*\)|[\W_]", "", field.casefold()) for field in header.fields]
    found = {
        role: column
        for column, name in enumerate(names)
        for role, spellings in _COLUMN_NAMES.items()
        if re.fullmatch(f"(bb|b?box)?({spellings})", name)
    }
    # MOT15 has both a box and a position x, y in the world.
    for role, name in ("left", "x"), ("top", "y"):
        if name in names[: len(names) if "width" in found else 6]:
            found.setdefault(role, names.index(name))
    roles = list(_COLUMN_NAMES)
    if all(column == roles.index(role) for role, column in found.items() if column < 7):
        return []
    needed = {"frame", "left", "top", "width", "height"}
    if found.keys() & {"class", "visibility"}:
        needed.add("confidence")
    if not needed <= found.keys() or roles[-1] in found:
        raise InputError(
            f"{header.place}: the columns are not MOTChallenge's. Give {', '.join(roles[:7])}."
        )
    return [found.get(role) for role in roles[: max(map(roles.index, found)) + 1]]


def names_beside(path: Path) -> list[str]:
    names_path = path.with_name("labels.txt")
    return read_name_list(names_path) if names_path != path and names_path.exists() else []


def _sequence_info(path: Path) -> _SequenceInfo:
    """Reads the seqinfo.ini that belongs to a gt.txt or det.txt, if there is one."""
    if not (info_path := next(sequence_folder(path).glob("[sS]eq[iI]nfo.[iI][nN][iI]"), None)):
        return _SequenceInfo()
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    with text.expecting("seqinfo.ini", info_path):
        try:
            # An indented line would be taken for the rest of the value above it.
            parser.read_file(line.strip() for line in text.read_text(info_path).splitlines())
        except configparser.Error as error:
            raise ValueError(error.message.splitlines()[0].rstrip(".")) from None
        info = {name.strip().title(): parser[name] for name in parser}["Sequence"]

        def positive(key: str) -> float:
            value = info[key].strip("\"'")
            if not re.fullmatch(r"\d+([.,]\d+)?", value) or not float(value.replace(",", ".")):
                raise ValueError(f"{key} must be a positive number, not {value[:40]!r}")
            if key != "frameRate" and not re.fullmatch(r"\d+([.,]00?)?", value):
                raise ValueError(f"{key} must be a whole number in plain digits, not {value!r}")
            return float(value.replace(",", "."))

        optional = "imWidth", "imHeight", "frameRate"
        width, height, fps = (positive(key) if key in info else 0 for key in optional)
        return _SequenceInfo(int(positive("seqLength")), (width, height), fps)


def sequence_folder(path: Path) -> Path:
    """Returns SEQUENCE for SEQUENCE/gt/gt.txt or SEQUENCE/det/det.txt, else the file's folder."""
    folder = path.absolute().parent
    return folder.parent if folder.name in ("gt", "det") else folder


def frame_of(row: text.Row) -> int:
    """Returns a labelled row's frame, counted from 0."""
    if row.integer(0) < 1:
        raise InputError(f"{row.place}: frame {row.fields[0]}, but MOTChallenge counts from 1.")
    return row.integer(0) - 1


def track_of(row: text.Row) -> int | None:
    return row.integer(1) if row.integer(1) >= 0 else None


def _box(row: text.Row, first_pixel: int) -> Box:
    left, top, width, height = map(row.number, range(2, 6))
    return corners(left - first_pixel, top - first_pixel, width, height)


def _standard(row: text.Row, class_id: int, sequence: str, path: Path) -> Annotation:
    """Reads a row as TrackEval does, but refuses other data sets' classes, which it would drop."""
    annotation = _annotation(row, _CLASS_NAME, first_pixel=1)
    if class_id in _PEDESTRIAN:
        return annotation
    is_known = sequence.startswith("MOT") or class_id in _LOOK_ALIKES
    if annotation.role == Role.OBJECT and not is_known:
        raise InputError(
            f"{row.place}: class {class_id} is not MOTChallenge's pedestrian (1). "
            f"Name the classes, one a line from class 1, in {path.with_name('labels.txt')}."
        )
    is_distractor = class_id in (_ON_VEHICLE, *_LOOK_ALIKES) or (
        class_id == _NON_MOTORISED_VEHICLE and sequence.startswith("MOT20")
    )
    return annotation._replace(role=Role.DISTRACTOR if is_distractor else Role.UNSCORED)


def _named(row: text.Row, class_id: int, names: Sequence[str]) -> Annotation:
    if class_id == 0 and len(row.fields) == 10 and row.number(6) == 0:  # VisDrone's region.
        return _annotation(row, None, first_pixel=0)._replace(role=Role.REGION)
    if not 1 <= class_id <= len(names):
        raise InputError(f"{row.place}: class {class_id}, but labels.txt names 1 to {len(names)}.")
    return _annotation(row, names[class_id - 1], first_pixel=0)  # CVAT counts pixels from 0.


def _annotation(row: text.Row, class_name: str | None, first_pixel: int) -> Annotation:
    frame, box = frame_of(row), _box(row, first_pixel)
    role = Role.UNSCORED if len(row.fields) > 6 and row.number(6) == 0 else Role.OBJECT
    return Annotation(row.place, frame, class_name, box, track_of(row), role)
