"""The `export` job: runs' boxes in another tool's format, or with images as a training set."""

import dataclasses
import itertools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trust_jax.data.dataset import check_not_input
from trust_jax.data.exported_folder import Files, write_folder
from trust_jax.data.formats.detections import ExportFrame
from trust_jax.data.formats.registry import WRITERS, SetWriter, Writer, own_name
from trust_jax.data.growing_array import read_blocks
from trust_jax.data.images import IMAGE_SUFFIXES
from trust_jax.data.storage import atomic_write, check_out_file, path_inside
from trust_jax.errors import InputError, UsageError, unknown_name
from trust_jax.evaluation import pairing
from trust_jax.evaluation.pairing import LabelledRun, Run
from trust_jax.options import ExportOptions as Options
from trust_jax.options import OutOptions
from trust_jax.runs import results
from trust_jax.runs.folder import check_not_part_of_run

logger = logging.getLogger(__name__)


def export(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str,
    options: Options | None = None,
    **flags: Any,
) -> dict[Path, int]:
    """Does what `trust-jax export` does, with one frame in memory.

    Args:
        folder: A run of `detect`, or a folder with several inside.
        out: The file, or the training set's folder.
        format: Such as "yolo" or "coco".
        options: The command's other flags.
        **flags: The same as keywords, as in `every=10`.

    Returns:
        The number of boxes at each path written: `out`, or for several MOT runs `out/NAME.txt`.
    """
    if format not in WRITERS:
        raise unknown_name("format", format, WRITERS)
    folder, out, writer = Path(folder).expanduser(), OutOptions(out=Path(out)).out, WRITERS[format]
    options = dataclasses.replace(options or Options(), **flags)
    options.boxes = options.boxes or writer.boxes
    if isinstance(writer, SetWriter):
        counts = _export_set(folder, out, writer, options)
    else:
        counts = _export_results(folder, out, writer, options)
    if options.boxes == "tracked" and not any(counts.values()):
        logger.warning("%s has no tracked box. --boxes=shown exports untracked ones.", folder)
    return dict(counts)


def _export_results(folder: Path, out: Path, writer: Writer, options: Options) -> Counter[Path]:
    if options.class_map or options.first_frame is not None:
        options.require_labels()
    runs = pairing.find_runs(folder)
    videos = _videos(folder, runs, options, unique_ids=writer.needs_image_ids)
    if writer.line and len(videos) > 1:
        files = {path_inside(out, f"{name}.txt"): frames for name, frames in videos.items()}
    else:
        files = {out: itertools.chain(*videos.values())}
    for path in files:
        _check_destination(path, runs, options, None if path == out else writer.line)
    counts = Counter(dict.fromkeys(files, 0))
    for path, frames in files.items():
        _write_file(path, writer.write(_counted(frames, counts, path)))
    return counts


def _export_set(folder: Path, out: Path, writer: SetWriter, options: Options) -> Counter[Path]:
    from trust_jax.evaluation import training_set  # Late: results need no video decoder.

    if options.labels or options.class_map or options.first_frame is not None:
        raise UsageError(
            "A training set has the run's own frames and classes. "
            "Leave out --labels, --class_map and --first_frame."
        )
    runs = _by_name(folder, pairing.find_runs(folder))
    for run in runs.values():
        if not run.manifest.frames:
            raise InputError(f"{run.folder} has no frames yet. Finish it with detect --resume.")
    is_alone, labels_only = len(runs) == 1, out.suffix.lower() == writer.suffix
    if labels_only and writer.is_per_video and not is_alone:
        raise InputError(f"{out} can hold one video, not {len(runs)}. Give --out a folder.")
    sizes = (size for run in runs.values() for size, _ in run.sources())
    needs_images = options.video or not (labels_only and all(sizes))
    inputs, footage = training_set.find_footage(runs, options.video) if needs_images else ([], None)

    classes = list(dict.fromkeys(name for run in runs.values() for name in run.manifest.classes))
    counts = Counter({out: 0})

    def prepared(run: Run, video: str, stem: str) -> Iterator[ExportFrame]:
        frames = _frames(run, video, classes, options)
        if footage:
            frames = training_set.with_images(frames, run, next(footage), options.every)
        frames = training_set.named(frames, stem, is_alone=is_alone, are_copied=not labels_only)
        yield from _counted(map(training_set.clipped, frames), counts, out)

    stems = zip(map(training_set.FileNames().take, runs), runs.items(), strict=True)
    videos = {stem: prepared(run, name, stem) for stem, (name, run) in stems}
    if writer.is_per_video and not is_alone:
        files: Files = (
            (f"{stem}/{name}", content)
            for stem, frames in videos.items()
            for name, content in writer.write(frames)
        )
    else:
        files = writer.write(itertools.chain(*videos.values()))
    if labels_only:
        _check_destination(out, runs.values(), options)
        chosen = (content for name, content in files if name.endswith(str(writer.suffix)))
        _write_file(out, itertools.chain.from_iterable(chosen))
    else:
        write_folder(out, files, inputs, options.overwrite)
    return counts


def _by_name(folder: Path, runs: list[Run], name: str | None = None) -> dict[str, Run]:
    if len(runs) > 1:
        return {run.folder.relative_to(folder).as_posix(): run for run in runs}
    return {name or own_name(runs[0].input): runs[0]}


def _videos(
    folder: Path, runs: list[Run], options: Options, *, unique_ids: bool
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
    return {
        name: _frames(run, name, run.manifest.classes, options)
        for name, run in _by_name(folder, runs, options.video).items()
    }


def _have_own_image_ids(runs: list[LabelledRun]) -> bool:
    tags = [run.alignment.labels.tags for run in runs]
    if not (runs and all("image_id" in columns for columns in tags)):
        return False
    ids = np.hstack([columns["image_id"] for columns in tags])
    return len(np.unique(ids)) == len(ids)


def _frames(run: Run, video: str, names: Sequence[str], options: Options) -> Iterator[ExportFrame]:
    """Numbers images and the classes in `names` from 1, as `load_recording` reads them back."""
    classes, thresholds = list(enumerate(names, start=1)), run.manifest.thresholds
    places = {name: place for place, name in enumerate(names)}
    label_of = np.array([places[name] for name in run.manifest.classes])
    columns = enumerate(zip(results.frame_boxes(*run), run.sources(), _times(run), strict=False))
    for n, (boxes, (size, file), time) in itertools.islice(columns, 0, None, options.every):
        boxes = boxes.copy() if options.boxes == "all" else results.shown(boxes, thresholds)
        if options.boxes == "tracked":
            boxes = boxes[boxes["track_id"] >= 0]
        boxes["label"] = label_of[boxes["label"]]
        yield ExportFrame(video, n, n + 1, file, n + 1, classes, boxes, time, size or (0, 0))


def _times(run: Run) -> Iterator[float | None]:
    if (path := run.folder / results.TIMELINE).exists():  # The earliest runs have none.
        for block in read_blocks(path, results.MOMENT, run.manifest.frames):
            yield from block["time"].tolist()
    yield from itertools.repeat(None)


def _labelled(paired: LabelledRun, video: str, options: Options) -> Iterator[ExportFrame]:
    """Yields the frames and classes that the labels have, under their names and ids."""
    labels, label_of = paired.alignment.labels, paired.alignment.label_of
    ids = labels.class_ids or range(1, len(labels.class_names) + 1)
    classes = list(zip(ids, labels.class_names, strict=True))
    places = {frame: place for place, frame in enumerate(labels.frames.tolist())}
    for own in _frames(paired.run, video, paired.run.manifest.classes, options):
        if (place := places.get(own.number)) is not None:
            tags = {key: column[place].tolist() for key, column in labels.tags.items()}
            number, file = tags["number"], tags.get("name") or tags.get("file")
            # A text format's own number is kept. Others may count from 1, so theirs is not.
            mot_number = 1 + (own.number if "image_id" in tags or "file" in tags else number)
            image_id = json.loads(tags["image_id"]) if "image_id" in tags else mot_number
            mapped = label_of[own.boxes["label"]]
            boxes = own.boxes[mapped >= 0]
            boxes["label"] = mapped[mapped >= 0]
            boxes["box"] = paired.alignment.in_label_pixels(boxes["box"], boxes["frame"])
            yield ExportFrame(video, number, mot_number, file, image_id, classes, boxes, own.time)


def _counted(
    frames: Iterable[ExportFrame], counts: Counter[Path], path: Path
) -> Iterator[ExportFrame]:
    for frame in frames:
        counts[path] += len(frame.boxes)
        yield frame


def _write_file(path: Path, content: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.writelines(content)


def _check_destination(
    path: Path, runs: Iterable[Run], options: Options, line: re.Pattern | None = None
) -> None:
    """Refuses to replace an input or, given the `line` of an export, any file of other lines."""
    check_not_part_of_run(path)
    is_image = path.suffix.lower() in IMAGE_SUFFIXES
    sources = [run.input for run in runs if is_image or not run.input.is_dir()]
    check_not_input(path, [*sources, *filter(None, [options.labels])])
    if line and path.is_file():
        with path.open("rb") as lines:
            if not all(map(line.fullmatch, lines)):
                raise InputError(
                    f"{path} is not an earlier export. Move it, or choose another --out."
                )
    check_out_file(path, options.overwrite)
