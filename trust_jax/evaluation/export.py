"""The `export` job: a run's boxes in another tool's format, under the ids of a label file."""

import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trust_jax.data.dataset import check_not_input
from trust_jax.data.formats.detections import ExportFrame
from trust_jax.data.formats.registry import WRITERS, own_name
from trust_jax.data.images import IMAGE_SUFFIXES
from trust_jax.data.storage import atomic_write, check_out_file, path_inside
from trust_jax.errors import InputError, unknown_name
from trust_jax.evaluation import pairing
from trust_jax.evaluation.pairing import LabelledRun, input_of
from trust_jax.options import ExportOptions as Options
from trust_jax.runs import results
from trust_jax.runs.folder import is_part_of_run
from trust_jax.runs.manifest import DetectManifest

logger = logging.getLogger(__name__)


def export(folder: Path, out: Path, format_name: str, options: Options) -> dict[Path, int]:
    """Exports the run in `folder`, or those in its subfolders, with one frame in memory.

    Returns:
        The number of boxes in each file written: `out`, or for several MOT runs `out/NAME.txt`.
    """
    if format_name not in WRITERS:
        raise unknown_name("format", format_name, WRITERS)
    if options.class_map or options.first_frame is not None:
        options.require_labels()
    writer = WRITERS[format_name]
    options = dataclasses.replace(options, boxes=options.boxes or writer.boxes)
    runs = pairing.find_runs(folder)
    videos = _videos(folder, runs, options, unique_ids=writer.needs_image_ids)
    if writer.line and len(videos) > 1:
        files = {path_inside(out, f"{name}.txt"): frames for name, frames in videos.items()}
    else:
        files = {out: itertools.chain(*videos.values())}
    for path in files:
        _check_destination(path, runs, options, None if path == out else writer.line)

    counts = dict.fromkeys(files, 0)

    def counted(path: Path) -> Iterator[ExportFrame]:
        for frame in files[path]:
            counts[path] += len(frame.boxes)
            yield frame

    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.writelines(writer.write(counted(path)))
    if options.boxes == "tracked" and not any(counts.values()):
        logger.warning("%s has no tracked box. --boxes=shown exports untracked ones.", folder)
    return counts


def _videos(
    folder: Path, runs: list[Path], options: Options, *, unique_ids: bool
) -> dict[str, Iterator[ExportFrame]]:
    """Returns each run's frames, by the name of its video."""
    label_set = pairing.chosen_labels(options) if options.labels else None
    paired = pairing.pair_runs(runs, label_set, options.class_map) if label_set else []
    if unique_ids and len(runs) > 1 and not _have_own_image_ids(paired):
        raise InputError(
            f"The {len(runs)} runs in {folder} would share image ids. Export each by itself, or "
            "give --labels one COCO file that covers them all."
        )
    if paired:  # The labels' own names, unless drifted copies of a clip would share one.
        are_distinct = len({run.clip for run in paired}) == len(paired)
        named = {run.clip if are_distinct else run.name: run for run in paired}
        return {name: _labelled(run, name, options) for name, run in named.items()}
    if len(runs) > 1:
        names = [run.relative_to(folder).as_posix() for run in runs]
    else:
        names = [options.video or own_name(input_of(runs[0]))]
    return {name: _unlabelled(run, name, options) for name, run in zip(names, runs, strict=True)}


def _have_own_image_ids(runs: list[LabelledRun]) -> bool:
    tags = [run.alignment.labels.tags for run in runs]
    if not (runs and all("image_id" in columns for columns in tags)):
        return False
    ids = np.hstack([columns["image_id"] for columns in tags])
    return len(np.unique(ids)) == len(ids)


def _unlabelled(folder: Path, video: str, options: Options) -> Iterator[ExportFrame]:
    """Numbers images and classes from 1, as `load_recording` reads them back."""
    classes = list(enumerate(DetectManifest.read(folder).classes, start=1))
    files = pairing.video_info_of_run(folder).names or ()
    for number, boxes in enumerate(_chosen_boxes(folder, options)):
        file = (number < len(files) and files[number]) or _image_name(video, number)
        yield ExportFrame(video, number, number + 1, file, number + 1, classes, boxes)


def _labelled(run: LabelledRun, video: str, options: Options) -> Iterator[ExportFrame]:
    """Yields the frames and classes that the labels have, under their names and ids."""
    labels, label_of = run.alignment.labels, run.alignment.label_of
    ids = labels.class_ids or range(1, len(labels.class_names) + 1)
    classes = list(zip(ids, labels.class_names, strict=True))
    places = {frame: place for place, frame in enumerate(labels.frames.tolist())}
    for frame, found in enumerate(_chosen_boxes(run.folder, options)):
        if frame in places:
            tags = {key: column[places[frame]].tolist() for key, column in labels.tags.items()}
            number = tags["number"]
            file = tags.get("name") or tags.get("file") or _image_name(run.clip, number)
            # A text format's own number is kept. Others may count from 1, so theirs is not.
            mot_number = 1 + (frame if "image_id" in tags or "file" in tags else number)
            image_id = json.loads(tags["image_id"]) if "image_id" in tags else mot_number
            boxes = found[label_of[found["label"]] >= 0]
            boxes["label"] = label_of[boxes["label"]]
            boxes["box"] = run.alignment.in_label_pixels(boxes["box"], boxes["frame"])
            yield ExportFrame(video, number, mot_number, file, image_id, classes, boxes)


def _chosen_boxes(folder: Path, options: Options) -> Iterator[np.ndarray]:
    run = DetectManifest.read(folder)
    thresholds = run.thresholds
    for boxes in results.frame_boxes(folder, run):
        if options.boxes != "all":
            boxes = results.shown(boxes, thresholds)
        yield boxes[boxes["track_id"] >= 0] if options.boxes == "tracked" else boxes


def _image_name(video: str, number: int) -> str:
    return f"{video}-{number + 1:07d}.jpg"  # As BDD100K names its frames.


def _check_destination(
    path: Path, runs: list[Path], options: Options, line: re.Pattern | None
) -> None:
    """Refuses to replace an input or, given the `line` of an export, any file of other lines."""
    own = [path] if is_part_of_run(path) else []
    is_image = path.suffix.lower() in IMAGE_SUFFIXES
    sources = [source for source in map(input_of, runs) if is_image or not source.is_dir()]
    check_not_input(path, [*own, *sources, *filter(None, [options.labels])])
    if line and path.is_file():
        with path.open("rb") as lines:
            if not all(map(line.fullmatch, lines)):
                raise InputError(
                    f"{path} is not an earlier export. Move it, or choose another --out."
                )
    check_out_file(path, options.overwrite)
