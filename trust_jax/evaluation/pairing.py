"""Finds the folders that `detect` wrote, and the labelled video that each one shows."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trust_jax.data.dataset import labels_for, with_input_kind
from trust_jax.data.formats.registry import own_name, read_label_set
from trust_jax.data.images import IMAGE_SUFFIXES, list_files
from trust_jax.data.labels.fitting import VideoInfo
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name
from trust_jax.evaluation.alignment import Alignment
from trust_jax.options import PairingOptions
from trust_jax.runs import manifest, results
from trust_jax.runs.manifest import DetectManifest

logger = logging.getLogger(__name__)


class LabelledRun(NamedTuple):
    """A results folder and its labels.

    Attributes:
        folder: What `detect` wrote.
        name: CLIP, or CLIP.CONDITION for a copy under synthetic drift.
        clip: The labelled video.
        alignment: The frames and classes that both have.
    """

    folder: Path
    name: str
    clip: str
    alignment: Alignment


def chosen_labels(options: PairingOptions) -> dict[str, Labels]:
    """Reads --labels, and keeps only the video that --video names, if any."""
    label_set, video = read_label_set(options.labels, options.first_frame), options.video
    if video is not None and video not in label_set:
        raise unknown_name("labelled video", video, label_set)
    return label_set if video is None else {video: label_set[video]}


def pair_runs(
    folders: list[Path], label_set: Mapping[str, Labels], class_map: Mapping[str, str]
) -> list[LabelledRun]:
    """Returns each of the results `folders` with its labels."""
    paired: dict[str, LabelledRun] = {}
    for folder in folders:
        name = _video_name(folder, input_of(folder), label_set, is_alone=len(folders) == 1)
        if name in paired:
            raise InputError(f"{folder} is a second run on {name}. Give one method's folder.")
        clip, labels = labels_for(name, label_set)
        try:
            classes = DetectManifest.read(folder).classes
            alignment = Alignment(labels, classes, video_info_of_run(folder), class_map)
        except InputError as error:
            raise InputError(f"{folder}: {error}") from None
        paired[name] = LabelledRun(folder, name, clip, alignment)
    return list(paired.values())


def find_runs(folder: Path) -> list[Path]:
    """Returns `folder` if it holds a run, or else the folders inside it that do."""
    inside = [] if (folder / manifest.FILE).exists() else sorted(folder.rglob(manifest.FILE))
    runs = [path.parent for path in inside] or [folder]
    for run in runs:
        if not DetectManifest.read(run).complete:
            logger.warning("%s did not finish; taking the frames that ran.", run)
    return runs


def input_of(folder: Path) -> Path:
    """Returns what a run read, as its command line named it."""
    return Path(DetectManifest.read(folder).input or folder)


def video_info_of_run(folder: Path) -> VideoInfo:
    """Describes the frames that a run saw."""
    run, source = DetectManifest.read(folder), input_of(folder)
    sizes, names = results.frame_values(folder, "size"), results.frame_values(folder, "file")
    if names is None and sizes is None and source.is_dir():  # 0.2.0 stored neither.
        names = [file.name for file in list_files(source, IMAGE_SUFFIXES)]
    is_cut = not run.complete or run.max_frames == run.frames or "max_frames" in run.edits
    info = VideoInfo(run.frames, sizes, names, run.fps, is_cut, first_image_id=run.first_image_id)
    return with_input_kind(info, source)


def _video_name(run: Path, source: Path, label_set: Mapping[str, Labels], is_alone: bool) -> str:
    """Looks for a labelled name on the input, on its folder (NAME/img1), then on the results."""
    if is_alone and len(label_set) == 1:
        return next(iter(label_set))
    for name in (own_name(source), source.name, source.parent.name, run.name):
        if name in label_set or name.rpartition(".")[0] in label_set:
            return name
    raise InputError(
        f"Cannot tell which labelled video {run} shows. Name it with --video, or name the folder "
        f"after it, as in {min(label_set)!r}."
    )
