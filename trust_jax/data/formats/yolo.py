"""YOLO: a text file for each image, with boxes in fractions of its size.

Darknet, Ultralytics, CVAT, Roboflow and Label Studio differ in where the files and names lie.
"""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from trust_jax.data import text
from trust_jax.data.exported_folder import Files
from trust_jax.data.formats.detections import ExportFrame
from trust_jax.data.formats.parsed_file import ParsedFile, sample_row
from trust_jax.data.images import IMAGE_SUFFIXES, list_files
from trust_jax.data.labels import file_names
from trust_jax.data.labels.table import (
    FRACTIONS,
    AnnotatedImage,
    Annotation,
    Labels,
    bounds,
    class_name,
)
from trust_jax.errors import InputError

NAME_FILES = ("data.yaml", "dataset.yaml", "obj.names", "classes.txt", "_darknet.labels")

_FRACTION = re.compile(r"-?[01]([.,]\d*)?|\d\.?\d*[eE]-\d+")

# Without a `path`, Ultralytics looks beside the file, so the folder can be moved.
_SPLITS = """train: images
val: images  # Scores on the training images flatter. Name other images here, labelled by hand.
"""


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    row = sample_row(files := _label_files(source.path))
    are_fractions = len(row) > 5 and all(map(_FRACTION.fullmatch, row[1:5]))
    if not (source.path.name in NAME_FILES or len(row) == 5 or are_fractions):
        return None
    names_file = _names_file(source.path)
    names, has_keypoints = _read_names(names_file) if names_file else (None, False)
    images = [
        AnnotatedImage(
            file.stem, FRACTIONS, [_annotation(row, names, has_keypoints) for row in _rows(file)]
        )
        for file in files
    ]
    if names_file and names_file.name != "classes.txt" and files != [source.path]:
        # In a data set made for training, an image without a file has no objects.
        empty = _listed_images(source.path, files) - {file.stem for file in files}
        images += [AnnotatedImage(name, FRACTIONS, []) for name in sorted(empty)]
    return {"": Labels.from_images(list((names or {}).values()), images)}


def write_set(frames: Iterable[ExportFrame]) -> Files:
    """Ultralytics' layout. An image without objects has an empty text file."""
    classes: Sequence[tuple[Any, str]] = ()
    for frame in frames:
        yield f"images/{frame.file_name}", [frame.jpeg]
        yield f"labels/{file_names.stem(str(frame.file_name))}.txt", _written_rows(frame)
        classes = frame.classes
    # Always in quotes, since YAML's versions disagree on which bare words are text.
    names = (
        yaml.safe_dump(name, default_style='"', allow_unicode=True, width=sys.maxsize)
        for _, name in classes
    )
    entries = "".join(f"  {number}: {name}" for number, name in enumerate(names))
    yield "data.yaml", [f"{_SPLITS}nc: {len(classes)}\nnames:\n{entries}".encode()]


def _written_rows(frame: ExportFrame) -> Iterator[bytes]:
    # A centre has one more decimal than the corners, so that no box is rounded out of the image.
    low, high = np.hsplit((frame.boxes["box"] / np.tile(frame.size, 2)).round(6), 2)
    rows = np.column_stack([frame.boxes["label"], (low + high) / 2, high - low])
    return (b"%d %.7f %.7f %.6f %.6f\n" % tuple(row) for row in rows.tolist())


def _label_files(path: Path) -> list[Path]:
    folder = path.parent if path.name in NAME_FILES else path
    if not folder.is_dir():
        return [path]
    has_names = any((folder / name).exists() for name in NAME_FILES)
    splits = ["*/labels/*.txt"] if has_names else []
    files = ParsedFile(folder).files("labels/**/*.txt", "obj_*_data/**/*.txt", *splits, "*.txt")
    return [file for file in files if file.name not in (*NAME_FILES, "labels.txt")]


def _names_file(path: Path) -> Path | None:
    """Looks in `path`, and above it only if that is a known part of a data set."""
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    if "labels" in (folder.name, folder.parent.name):  # labels/train, or train/labels
        folders = [folder, *folder.parents[:2]]
    else:
        is_part = folder.match("obj_*_data") or (folder / "labels").is_dir()
        folders = [folder, folder.parent] if is_part else [folder]
    return next(filter(Path.is_file, (f / name for f in folders for name in NAME_FILES)), None)


def _read_names(path: Path) -> tuple[dict[int, str], bool]:
    """Returns each class number's name, and whether rows end in keypoints."""
    if path.suffix != ".yaml":
        return dict(enumerate(read_name_list(path))), False
    with text.expecting("YOLO YAML", path):
        try:  # This loader builds only text, lists and dicts, so a class "no" keeps its name.
            document: Any = yaml.load(text.read_text(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(" ".join(str(error).split())) from None
        names = document["names"]
        if isinstance(names, str):
            raise ValueError("names must be a list")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(i): class_name(name, str(path)) for i, name in pairs}, "kpt_shape" in document


def read_name_list(path: Path) -> list[str]:
    """Reads one class name a line."""
    return [line.strip() for line in text.read_text(path).splitlines() if line.strip()]


def _rows(path: Path) -> list[text.Row]:
    """Leaves out a title or header, which holds no fraction."""
    rows = text.parse_table(text.read_text(path), path)
    return list(itertools.dropwhile(lambda row: not any(map(_FRACTION.match, row.fields)), rows))


def _annotation(row: text.Row, names: dict[int, str] | None, has_keypoints: bool) -> Annotation:
    count = 5 if has_keypoints else len(row.fields)
    if len(row.fields) < 5 or (count > 6 and count % 2 == 0):
        raise InputError(f"{row.place}: {len(row.fields)} columns are no YOLO box or polygon.")
    if count == 6 and not row.number(5).is_integer():
        raise InputError(f"{row.place} ends in a score, so it is a detection and not a label.")
    values = [row.number(column) for column in range(1, 5 if count == 6 else count)]
    if max(map(abs, values)) > 2:
        raise InputError(f"{row.place}: YOLO gives fractions of the image, not {max(values):g}.")
    if count > 6:
        box = bounds(values[::2], values[1::2])
    else:
        x, y, width, height = values
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    number = row.integer(0)
    if names is not None and number not in names:
        raise InputError(f"{row.place}: class {number} is not among the {len(names)} named ones.")
    track = row.integer(5) if count == 6 else None  # CVAT can add it.
    return Annotation(row.place, 0, names[number] if names else str(number), box, track)


def _listed_images(path: Path, files: list[Path]) -> set[str]:
    """Returns the stems of the images beside the label files, and in lists such as train.txt."""
    names = []
    for folder in {file.parent for file in files}:
        twin = Path(re.sub(r"(.*)\blabels\b", r"\1images", str(folder.absolute())))
        names += [f.name for f in list_files(twin if twin.is_dir() else folder, IMAGE_SUFFIXES)]
    for listing in set(ParsedFile(path if path.is_dir() else path.parent).files("*.txt")) - set(
        files
    ):
        names += map(file_names.base_name, read_name_list(listing))
    return {stem for name in names if (stem := file_names.stem(name)) != name}
