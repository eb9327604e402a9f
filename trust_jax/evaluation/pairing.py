"""Finds the folders that `detect` wrote, and the labelled video that each one shows."""

import logging
from collections.abc import Iterator, Mapping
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


class Run(NamedTuple):
    """A folder that `detect` wrote, and its run.json."""

    folder: Path
    manifest: DetectManifest

    @property
    def input(self) -> Path:
        """What it read, as its command line named it."""
        return Path(self.manifest.input or self.folder)

    def sources(self) -> Iterator[tuple[tuple[int, int] | None, str | None]]:
        """Yields each frame's width and height and its file's name, where they are known."""
        listed: list[Path] = []
        for number, note in enumerate(results.frame_notes(*self)):
            if number == 0 and not note and self.input.is_dir():  # 0.2.0 stored neither.
                listed = list_files(self.input, IMAGE_SUFFIXES)
            size, file = note.get("size"), note.get("file")
            yield size and tuple(size), listed[number].name if number < len(listed) else file


class LabelledRun(NamedTuple):
    """A results folder and its labels.

    Attributes:
        run: What `detect` wrote.
        name: CLIP, or CLIP.CONDITION for a copy under synthetic drift.
        clip: The labelled video.
        alignment: The frames and classes that both have.
    """

    run: Run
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
    runs: list[Run], label_set: Mapping[str, Labels], class_map: Mapping[str, str]
) -> list[LabelledRun]:
    """Returns each of `runs` with its labels."""
    paired: dict[str, LabelledRun] = {}
    for run in runs:
        name = _video_name(run.folder, run.input, label_set, is_alone=len(runs) == 1)
        if name in paired:
            raise InputError(f"{run.folder} is a second run on {name}. Give one method's folder.")
        clip, labels = labels_for(name, label_set)
        try:
            alignment = Alignment(labels, run.manifest.classes, video_info_of_run(run), class_map)
        except InputError as error:
            raise InputError(f"{run.folder}: {error}") from None
        paired[name] = LabelledRun(run, name, clip, alignment)
    return list(paired.values())


def find_runs(folder: Path) -> list[Run]:
    """Returns the run in `folder` if it holds one, or else those in the folders inside it."""
    inside = [] if (folder / manifest.FILE).exists() else sorted(folder.rglob(manifest.FILE))
    runs = [Run(each, DetectManifest.read(each)) for each in [p.parent for p in inside] or [folder]]
    for run in runs:
        if not run.manifest.complete:
            logger.warning("%s did not finish; taking the frames that ran.", run.folder)
    return runs


def video_info_of_run(run: Run) -> VideoInfo:
    """Describes the frames that a run saw. Sizes and names count only if every frame has one."""
    noted, sources = run.manifest, list(run.sources())
    sizes = [list(size) for size, _ in sources if size]
    names = [name for _, name in sources if name]
    is_cut = not noted.complete or noted.max_frames == noted.frames or "max_frames" in noted.edits
    info = VideoInfo(
        noted.frames,
        sizes if 0 < len(sizes) == noted.frames else None,
        names if 0 < len(names) == noted.frames else None,
        noted.fps,
        is_cut,
        first_image_id=noted.first_image_id,
    )
    return with_input_kind(info, run.input)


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
