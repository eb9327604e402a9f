"""Every format of labels and detections, and the functions that recognise a file's format.

To add one, write its module in this folder and list it in `FORMATS`.
"""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from trust_jax.data import text
from trust_jax.data.exported_folder import Files
from trust_jax.data.formats import (
    coco,
    csv_table,
    cvat,
    kitti,
    label_studio,
    mot,
    roboflow,
    scalabel,
    visdrone,
    voc,
    yolo,
)
from trust_jax.data.formats.detections import DetectionFile, ExportFrame, Hints
from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.labels.table import Labels, Numbering
from trust_jax.errors import InputError


class Writer(NamedTuple):
    """How `export` writes a format that is one file.

    Attributes:
        write: Encodes the frames, one in memory at a time.
        boxes: The choice of --boxes that the format's usual tools expect.
        line: For a format with a text file for each video, what a written line looks like.
        needs_image_ids: Whether frames of different videos must have different ids.
    """

    write: Callable[[Iterable[ExportFrame]], Iterator[bytes]]
    boxes: str
    line: re.Pattern[bytes] | None = None
    needs_image_ids: bool = False


class SetWriter(NamedTuple):
    """How `export` writes a training set: a folder of images and their labels.

    Attributes:
        write: Yields the files, with one frame in memory at a time.
        suffix: That of the file with all the labels, if there is one. It can be written alone.
        is_per_video: Whether each video needs a folder of its own.
        boxes: The default of --boxes.
    """

    write: Callable[[Iterable[ExportFrame]], Files]
    suffix: str | None = None
    is_per_video: bool = False
    boxes: str = "shown"


class Format(NamedTuple):
    """A format's readers, which return None for a file in another format, and its writers.

    Attributes:
        read_labels: Returns labels by the video's name, or by "" where the file gives none.
        read_detections: Returns another detector's boxes for one video.
        writers: By their name for `export --format`.
    """

    read_labels: Callable[[ParsedFile], dict[str, Labels] | None] | None = None
    read_detections: Callable[[ParsedFile, Hints], DetectionFile | None] | None = None
    writers: Mapping[str, Writer | SetWriter] = {}


_COCO: dict[str, Writer | SetWriter] = {
    "coco": Writer(coco.write, "all", needs_image_ids=True),
    "coco_dataset": SetWriter(coco.write_set, ".json"),
}
_CVAT = {"cvat": SetWriter(cvat.write_set, ".xml", is_per_video=True)}
_SCALABEL = {"scalabel": Writer(scalabel.write, "all")}
_MOT = {
    name: Writer(functools.partial(mot.write, with_classes=stated), "tracked", mot.EXPORTED_LINE)
    for name, stated in (("mot", False), ("mot_classes", True))
}

FORMATS = {
    "YOLO": Format(yolo.read_labels, writers={"yolo": SetWriter(yolo.write_set)}),
    "COCO JSON": Format(coco.read_labels, coco.read_detections, _COCO),
    "Label Studio JSON": Format(label_studio.read_labels),
    "Scalabel JSON": Format(scalabel.read_labels, writers=_SCALABEL),
    "CVAT XML": Format(cvat.read_labels, writers=_CVAT),
    "Pascal VOC XML": Format(voc.read_labels),
    "KITTI tracking": Format(kitti.read_labels),
    "VisDrone": Format(visdrone.read_labels),
    "CSV": Format(writers={"csv": Writer(csv_table.write, "shown")}),
    "MOTChallenge": Format(mot.read_labels, mot.read_detections, _MOT),
}
"""The readers are tried in this order. MOTChallenge is last, since it takes any table."""

WRITERS = dict(sorted(pair for each in FORMATS.values() for pair in each.writers.items()))

DETECTION_SUFFIXES = (".csv", ".json", ".txt")

_LAYOUTS = (
    ("gt/gt.txt",),
    ("*/gt/gt.txt", "*/labels.json", "*/annotations.xml", *(f"*/{n}" for n in yolo.NAME_FILES)),
    ("*.json", "*.xml"),
    ("annotations/*.json", "*/_annotations.coco.json", "annotations/*.txt", "label_02/*.txt"),
    ("*.txt",),
    ("*.csv",),
)
"""Where a folder keeps a file for each video. The first line with any file is taken."""

SIDE_FILES = ("labels.txt", "seqinfo.ini", "seq.csv", "README.roboflow.txt", *yolo.NAME_FILES)
"""What the formats read beside or above a label file."""

_TOOLS_OWN_NAMES = ("annotations.xml", "_annotations.coco.json", "result.json", *yolo.NAME_FILES)


def read_label_set(
    path: str | os.PathLike[str], first_frame: int | None = None
) -> dict[str, Labels]:
    """Returns the labels of every video, by name. `fit_labels` lines them up with its frames.

    Args:
        path: A file or folder in one of `FORMATS`, or a folder with such a file for each video.
        first_frame: The labelled frame with which each video begins, counted from 0 in text
            formats and otherwise as written. It settles any doubt about the numbering.
    """
    videos = _read(ParsedFile(Path(path)))
    if not any(len(labels.frames) for labels in videos.values()):
        raise InputError(f"{path} labels no frames.")
    if first_frame is not None:
        return {name: labels.starting_at(first_frame) for name, labels in videos.items()}
    # A video that starts at 0, or skips from 1, shows that all of them count from 0.
    if all(labels.frames[:2].tolist() in ([1], [1, 2]) for labels in videos.values()):
        return videos
    return {
        name: dataclasses.replace(labels, numbering=Numbering.FROM_0)
        if labels.numbering is Numbering.FROM_0_OR_1
        else labels
        for name, labels in videos.items()
    }


def read_detections(path: Path, hints: Hints) -> DetectionFile:
    """Reads one video's boxes from another detector's output file."""
    source = ParsedFile(path)
    readers = filter(None, (each.read_detections for each in FORMATS.values()))
    return next(filter(None, (read(source, hints) for read in readers)))


def own_name(path: Path) -> str:
    """Returns the video that a file is about: its stem, or its folder if the stem is generic."""
    if path.stem in ("gt", "det", "labels") or path.name in _TOOLS_OWN_NAMES:
        return mot.sequence_folder(path).name
    return path.absolute().name if path.is_dir() else path.stem


def _read(source: ParsedFile) -> dict[str, Labels]:
    readers = {title: each.read_labels for title, each in FORMATS.items() if each.read_labels}
    for title, read in readers.items():
        with text.expecting(title, source.path):
            if (videos := read(source)) is not None:
                return {
                    name or own_name(source.path): roboflow.as_resized(labels, source.path)
                    for name, labels in videos.items()
                }
    layouts = ([file for glob in layout for file in source.files(glob)] for layout in _LAYOUTS)
    if files := next(filter(None, layouts), None):
        return _read_each(files)
    raise InputError(f"{source.path} labels no frames in any known format: {', '.join(readers)}.")


def _read_each(files: list[Path]) -> dict[str, Labels]:
    """Files that call their one video by the same name are told apart by their own names."""
    contents = {file: _read(ParsedFile(file)) for file in files}
    uses = collections.Counter(name for videos in contents.values() for name in videos)
    owners: dict[str, Path] = {}
    label_set = {}
    for file, videos in contents.items():
        for given, labels in videos.items():
            name = own_name(file) if uses[given] > 1 and len(videos) == 1 else given
            if owners.setdefault(name, file) != file:
                raise InputError(
                    f"{owners[name]} and {file} both label a video called {name!r}. Give one of "
                    "them, or name the videos apart."
                )
            label_set[name] = labels
    return label_set
