"""Finds the folders that `detect` wrote, and the labelled video that each one shows."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trust_jax.data.dataset import labels_for
from trust_jax.data.images import IMAGE_SUFFIXES, list_files
from trust_jax.data.labels.files import own_name, read_label_set
from trust_jax.data.labels.fitting import Footage
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name
from trust_jax.evaluation.predictions import Alignment
from trust_jax.pipeline import results

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Pairing:
    """The flags that line runs up with labels, which docs/evaluation.md describes."""

    class_map: Mapping[str, str] = dataclasses.field(default_factory=dict)
    video: str | None = None
    first_frame: int | None = None

    def read_labels(self, path: Path) -> dict[str, Labels]:
        """Returns the labels of the chosen video, or else of all."""
        label_set = read_label_set(path, self.first_frame)
        if self.video is None:
            return label_set
        if self.video not in label_set:
            raise unknown_name("labelled video", self.video, label_set)
        return {self.video: label_set[self.video]}

    def pair(self, folders: list[Path], label_set: Mapping[str, Labels]) -> list["LabelledRun"]:
        """Returns each of the results `folders` with its labels."""
        paired: dict[str, LabelledRun] = {}
        for folder in folders:
            run, source = results.read_run(folder), input_of(folder)
            name = _video_name(folder, source, label_set, is_alone=len(folders) == 1)
            if name in paired:
                raise InputError(f"{folder} is a second run on {name}. Give one method's folder.")
            clip, labels = labels_for(name, label_set)
            try:
                alignment = Alignment(
                    labels, run["classes"], footage_of_run(folder), self.class_map
                )
            except InputError as error:
                raise InputError(f"{folder}: {error}") from None
            paired[name] = LabelledRun(folder, name, clip, alignment)
        return list(paired.values())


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


def find_runs(folder: Path) -> list[Path]:
    """Returns `folder` if it holds a run, or else the folders inside it that do."""
    inside = [] if (folder / results.RUN).exists() else sorted(folder.rglob(results.RUN))
    runs = [path.parent for path in inside] or [folder]
    for run in runs:
        if not results.read_run(run).get("complete", True):
            logger.warning("%s did not finish; taking the frames that ran.", run)
    return runs


def input_of(folder: Path) -> Path:
    """Returns what a run read, as its command line named it."""
    return Path(results.read_run(folder)["input"] or folder)


def footage_of_run(folder: Path) -> Footage:
    """Describes the frames that a run saw."""
    run, source = results.read_run(folder), input_of(folder)
    sizes, names = results.frame_sizes(folder), results.frame_names(folder)
    if names is None and sizes is None and source.is_dir():  # 0.2.0 stored neither.
        names = [file.name for file in list_files(source, IMAGE_SUFFIXES)]
    is_cut = (
        not run.get("complete", True)
        or run.get("max_frames") == run["frames"]
        or "max_frames" in run.get("edits", "")
    )
    fps, first_id = run.get("fps") or 0, run.get("first_image_id")
    footage = Footage(run["frames"], sizes, names, fps, is_cut, first_image_id=first_id)
    return footage.read_from(source)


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
