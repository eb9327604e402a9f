"""Reads a label file or folder, recognising its format from what it holds."""

import collections
import dataclasses
import os
from pathlib import Path

from trust_jax.data import text
from trust_jax.data.labels import (
    coco,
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
from trust_jax.data.labels.source import Source
from trust_jax.data.labels.table import Labels, Numbering
from trust_jax.errors import InputError, unknown_name

FORMATS = {
    "YOLO": yolo,
    "COCO JSON": coco,
    "Label Studio JSON": label_studio,
    "Scalabel JSON": scalabel,
    "CVAT XML": cvat,
    "Pascal VOC XML": voc,
    "VisDrone": visdrone,
    "KITTI tracking": kitti,
    "MOTChallenge": mot,
}
"""Tried in order. Each has `recognises(source)`, and `read(source)`, which returns labels by the
video's name, or by "" where the file gives none."""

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


def read_labels(path: str | os.PathLike[str], video: str | None = None) -> Labels:
    """Returns one video's labels. `video` chooses it when the file holds several."""
    videos = read_label_set(path)
    if video is None and len(videos) > 1:
        raise InputError(f"{path} labels {len(videos)} videos. Name one, such as {min(videos)!r}.")
    if video is not None and video not in videos:
        raise unknown_name(f"video in {path}:", video, videos)
    return videos[min(videos) if video is None else video]


def read_label_set(
    path: str | os.PathLike[str], first_frame: int | None = None
) -> dict[str, Labels]:
    """Returns the labels of every video, by name. `fit_labels` lines them up with its frames.

    Args:
        path: A file or folder in one of `FORMATS`, or a folder with such a file for each video.
        first_frame: The labelled frame with which each video begins, counted from 0 in text
            formats and otherwise as written. It settles any doubt about the numbering.
    """
    videos = _read(Source(Path(path)))
    if not any(len(labels.frames) for labels in videos.values()):
        raise InputError(f"{path} labels no frames.")
    if first_frame is not None:
        return {name: labels.starting_at(first_frame) for name, labels in videos.items()}
    if all(labels.frames[:2].tolist() in ([1], [1, 2]) for labels in videos.values()):
        return videos
    return {
        name: dataclasses.replace(labels, numbering=Numbering.FROM_0)
        if labels.numbering is Numbering.FROM_0_OR_1
        else labels
        for name, labels in videos.items()
    }


def own_name(path: Path) -> str:
    """Returns the video that a file is about: its stem, or its folder if the stem says nothing."""
    if path.stem in ("gt", "det", "labels") or path.name in _TOOLS_OWN_NAMES:
        return mot.sequence_folder(path).name
    return path.absolute().name if path.is_dir() else path.stem


def _read(source: Source) -> dict[str, Labels]:
    for title, reader in FORMATS.items():
        with text.expecting(title, source.path):
            if reader.recognises(source):
                return {
                    name or own_name(source.path): roboflow.as_resized(labels, source.path)
                    for name, labels in reader.read(source).items()
                }
    layouts = ([file for each in layout for file in source.files(each)] for layout in _LAYOUTS)
    if files := next(filter(None, layouts), None):
        return _read_each(files)
    raise InputError(f"{source.path} labels no frames in any known format: {', '.join(FORMATS)}.")


def _read_each(files: list[Path]) -> dict[str, Labels]:
    """Files that call their one video by the same name are told apart by their own names."""
    contents = {file: _read(Source(file)) for file in files}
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
