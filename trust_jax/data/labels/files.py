"""Reads a label file, recognising its format from what it holds."""

import os
from pathlib import Path
from typing import Any

from trust_jax.data import text
from trust_jax.data.labels import coco, kitti, mot, scalabel
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name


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
    """Returns the labels of every video, by name.

    Args:
        path: A COCO, Scalabel (SHIFT, BDD100K), MOTChallenge or KITTI tracking file. Or a folder
            with a file for each video: NAME.json, NAME.txt, NAME/labels.json or NAME/gt/gt.txt.
        first_frame: The labelled frame with which each video begins, counted from 0 in text
            formats and as written in JSON. By default it is 0, unless that is in doubt.
    """
    path = Path(path)
    if not path.is_dir():
        videos = _read_file(path)
    else:
        patterns = ("gt/gt.txt", "*/gt/gt.txt", "*/labels.json", "*.json", "*.txt")
        files = next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), [])
        videos = {name: labels for file in files for name, labels in _read_file(file).items()}
    if not any(len(labels.frames) for labels in videos.values()):
        raise InputError(f"{path} labels no frames.")
    if first_frame is None and all(map(_counts_from_one, videos.values())):
        raise InputError(
            f"{path} numbers its frames from 1. Pass --first_frame=1 if that is the video's first "
            "frame, or --first_frame=0 if the first is unlabelled."
        )
    return {name: labels.starting_at(first_frame or 0) for name, labels in videos.items()}


def _counts_from_one(labels: Labels) -> bool:
    return labels.frames[:2].tolist() in ([1], [1, 2])


def own_name(path: Path) -> str:
    """Returns the video that a file is about: its stem, or its folder if the stem says nothing."""
    return mot.sequence_folder(path).name if path.stem in ("gt", "det", "labels") else path.stem


def _read_file(path: Path) -> dict[str, Labels]:
    content = text.read_text(path)
    if text.is_json(content, path):
        videos = _read_json(text.parse_json(content, path), path)
    else:
        rows = text.parse_frame_table(content, path, mot.MIN_COLUMNS)
        is_kitti = rows and len(rows[0].fields) in kitti.COLUMNS
        videos = {"": kitti.read_kitti(rows) if is_kitti else mot.read_mot(rows, path)}
    return {name or own_name(path): labels for name, labels in videos.items()}


def _read_json(document: Any, path: Path) -> dict[str, Labels]:
    if isinstance(document, dict) and "frames" not in document:
        with text.expecting("COCO JSON", path):
            return coco.read_coco(document, path)
    with text.expecting("Scalabel JSON", path):
        return scalabel.read_scalabel(document, path)
