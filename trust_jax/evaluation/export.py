"""The `export` job: a run's boxes in another tool's format, under the ids of a label file."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson

from trust_jax.data.labels.files import own_name
from trust_jax.data.storage import atomic_write, check_writable, path_inside
from trust_jax.errors import InputError, unknown_name
from trust_jax.evaluation.export_formats import FORMATS, Frame
from trust_jax.evaluation.pairing import LabelledRun, Pairing, find_runs, picture_names
from trust_jax.pipeline import results
from trust_jax.pipeline.thresholds import thresholds_of

BOXES = ("all", "shown", "tracked")

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options(Pairing):
    """The flags of `trust-jax export`, which docs/exports.md describes."""

    labels: Path | None = None
    boxes: str | None = None
    overwrite: bool = False


def export(folder: Path, out: Path, format_name: str, options: Options) -> dict[Path, int]:
    """Exports the run in `folder`, or those in its subfolders, with one frame in memory.

    Returns:
        The number of boxes in each file written: `out`, or for several MOT runs `out/NAME.txt`.
    """
    if format_name not in FORMATS:
        raise unknown_name("format", format_name, FORMATS)
    if options.boxes not in (None, *BOXES):
        raise unknown_name("choice of boxes", str(options.boxes), BOXES)
    videos = _videos(folder, format_name, options)
    if format_name == "mot" and len(videos) > 1:
        files = {path_inside(out, f"{name}.txt"): [frames] for name, frames in videos.items()}
    else:
        files = {out: list(videos.values())}
    for path in files:
        _check_destination(path, options)

    choice = options.boxes or FORMATS[format_name].boxes
    counts = dict.fromkeys(files, 0)

    def chosen(path: Path) -> Iterator[Frame]:
        for frames in files[path]:
            for frame, is_shown in frames:
                is_tracked = is_shown & (frame.boxes["track_id"] >= 0)
                boxes = frame.boxes[{"all": ..., "shown": is_shown, "tracked": is_tracked}[choice]]
                counts[path] += len(boxes)
                yield frame._replace(boxes=boxes)

    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.writelines(FORMATS[format_name].encode(chosen(path)))
        if not counts[path] and choice == "tracked":
            logger.warning("%s has no tracked box. --boxes=shown exports untracked ones.", path)
    return counts


_Frames = Iterator[tuple[Frame, np.ndarray]]
"""Each frame with all its boxes, and which of them reach their threshold."""


def _videos(folder: Path, format_name: str, options: Options) -> dict[str, _Frames]:
    runs = find_runs(folder)
    if options.labels is None:
        names = [run.relative_to(folder).as_posix() if len(runs) > 1 else None for run in runs]
        videos = dict(
            _unlabelled(run, name or options.video) for run, name in zip(runs, names, strict=True)
        )
        image_ids = [np.zeros(1)] * len(runs)
    else:
        paired = options.pair(runs, options.read_labels(options.labels))
        videos = {run.name: _labelled(run) for run in paired}
        image_ids = [run.alignment.labels.tags.get("image_id", np.zeros(1)) for run in paired]
    if format_name == "coco" and len(np.unique(np.hstack(image_ids))) < sum(map(len, image_ids)):
        raise InputError(
            f"The {len(runs)} runs in {folder} would share image ids. Export each by itself, or "
            "give --labels one COCO file that covers them all."
        )
    return videos


def _unlabelled(folder: Path, name: str | None) -> tuple[str, _Frames]:
    run = results.read_run(folder)
    source = Path(run.get("input", folder))
    video, files = name or own_name(source), picture_names(source)
    classes = [(label + 1, name) for label, name in enumerate(run["classes"])]

    def frames() -> _Frames:
        for number, (boxes, is_shown) in enumerate(_boxes(folder)):
            picture = files[number] if number < len(files) else _picture_name(video, number)
            yield Frame(video, number, picture, number + 1, classes, boxes), is_shown

    return video, frames()


def _labelled(run: LabelledRun) -> _Frames:
    """Yields the frames and classes that the labels have, under their names and ids."""
    labels, label_of = run.alignment.labels, run.alignment.label_of
    ids = labels.class_ids or range(1, len(labels.class_names) + 1)
    classes = list(zip(ids, labels.class_names, strict=True))
    places = {frame: place for place, frame in enumerate(labels.frames.tolist())}
    for frame, (boxes, is_shown) in enumerate(_boxes(run.folder)):
        if frame in places:
            tags = {key: column[places[frame]].item() for key, column in labels.tags.items()}
            number = tags["number"]
            picture = tags.get("name") or tags.get("file") or _picture_name(run.clip, number)
            image_id = orjson.loads(tags["image_id"]) if "image_id" in tags else number + 1
            is_labelled = label_of[boxes["label"]] >= 0
            boxes = boxes[is_labelled]
            boxes["label"] = label_of[boxes["label"]]
            yield Frame(run.name, number, picture, image_id, classes, boxes), is_shown[is_labelled]


def _boxes(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    run = results.read_run(folder)
    thresholds = thresholds_of(run)
    for boxes in results.frame_boxes(folder, run["frames"]):
        yield boxes, boxes["score"] >= thresholds[boxes["label"]]


def _picture_name(video: str, number: int) -> str:
    return f"{video}-{number + 1:07d}.jpg"  # As BDD100K names its frames.


def _check_destination(path: Path, options: Options) -> None:
    check_writable(path.parent)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name.")
    is_result = path.name in results.FILES and path.with_name(results.RUN).exists()
    if is_result or (options.labels and path.exists() and path.samefile(options.labels)):
        raise InputError(f"{path} is one of the inputs. Choose another --out.")
    if path.exists() and not options.overwrite:
        raise InputError(f"{path} exists. Use --overwrite to replace it, or another --out.")
