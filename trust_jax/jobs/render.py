"""`render`: a run of `detect` and its footage in, and a video out. It needs no network, nor JAX."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trust_jax.data import drawing, storage
from trust_jax.data.class_names import spelled_as
from trust_jax.data.video.write import VideoWriter, comment_of
from trust_jax.errors import InputError
from trust_jax.iterators import prefetch, progress
from trust_jax.jobs.signals import interruptible
from trust_jax.options import RenderOptions
from trust_jax.runs import results
from trust_jax.runs.footage import open_footage
from trust_jax.runs.manifest import DetectManifest

if TYPE_CHECKING:
    from trust_jax.types import Images, Location

_COMMENT = "Drawn by trust-jax render"  # It marks the files that may be replaced.

logger = logging.getLogger(__name__)


@interruptible()
def render(run: "Location", out: "Location", **flags: Any) -> int:
    """Does what `trust-jax render` does: it draws a run's boxes on its footage again.

    Args:
        run: A folder that `detect` wrote.
        out: The MP4 file to write.
        **flags: The command's flags, as in `compare=True` or `threshold=0.5`.

    Returns:
        The number of frames.

    Raises:
        InputError: For a bad flag, or footage that is missing or does not match the run. Nothing
            is then written.
    """
    options, folder, path = RenderOptions(**flags), Path(run).expanduser(), Path(out).expanduser()
    shown = _with_thresholds(DetectManifest.read(folder), options)
    if not shown.frames:
        raise InputError(f"{folder} has no frames yet. Finish it with `detect --resume`.")
    if options.compare:
        _check_comparable(folder, shown)
    footage, video = open_footage(folder, shown, options.video)
    _check_out(path, footage, options.overwrite)
    if not shown.complete:
        logger.warning("%s did not finish. Its first %d frames are drawn.", folder, shown.frames)

    # Decoding, drawing and encoding overlap.
    draw = _compared if options.compare else _annotated
    frames = prefetch(draw(folder, shown, prefetch(video.frames), options.trails))
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        storage.resumable(path, None),
        storage.atomic_write(path) as file,
        contextlib.closing(VideoWriter(Path(file.name), video.fps, comment=_COMMENT)) as writer,
        contextlib.closing(progress(frames, shown.frames, path.name)) as bar,
    ):
        for time, image in bar:
            writer.write(time, image)
    return shown.frames


def _with_thresholds(run: DetectManifest, options: RenderOptions) -> DetectManifest:
    """A new threshold is for every class, but for those that are given their own with it."""
    if options.threshold is not None:
        run = dataclasses.replace(run, threshold=options.threshold, class_thresholds={})
    given = spelled_as(run.classes, options.class_thresholds)
    return dataclasses.replace(run, class_thresholds=run.class_thresholds | given)


def _check_comparable(folder: Path, run: DetectManifest) -> None:
    if any(note.get("observed") is None for note in results.frame_notes(folder, run)):
        raise InputError(
            f"{folder} was begun by a release that did not store the detector's own boxes. "
            "Run detect again with --overwrite, or leave out --compare."
        )


def _check_out(path: Path, footage: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".mp4":
        raise InputError(f"render writes MP4, so --out must end in .mp4, unlike {path}.")
    if path.exists() and path.samefile(footage):
        raise InputError(f"{path} is the footage that would be drawn on. Change --out.")
    is_own = path.is_file() and not path.is_symlink() and comment_of(path) == _COMMENT
    if os.path.lexists(path) and not is_own:
        raise InputError(
            f"{path} was not written by render, so it is never replaced. Change --out."
        )
    storage.check_out_file(path, overwrite)


def _annotated(folder: Path, run: DetectManifest, images: Images, trails: bool) -> Images:
    painter, thresholds, size = drawing.BoxPainter(run.classes, trails=trails), run.thresholds, None
    for (time, image), boxes in zip(images, results.frame_boxes(folder, run), strict=True):
        canvas, scale = drawing.fitted(image, size := size or (image.shape[1], image.shape[0]))
        painter.draw(canvas, time, results.shown(boxes, thresholds), scale)
        yield time, canvas


def _compared(folder: Path, run: DetectManifest, images: Images, trails: bool) -> Images:
    """Both sides are drawn alike, in class colours, so that only the boxes differ."""
    from trust_jax.runs.changes import Changes, both_sides, unshared  # Late: SciPy is slow.

    is_held = not all(note["observed"] for note in results.frame_notes(folder, run))
    titles = [
        "Detector alone" + ", on varied views" * run.views + ", held" * is_held,
        f"With {run.method}" + ", offline" * run.offline,
    ]
    painters = [drawing.BoxPainter(run.classes, trails=trails, by_class=True) for _ in titles]
    changes, held, size = Changes(), np.empty(0, results.BOX), None
    for (time, image), frame in zip(images, both_sides(folder, run), strict=True):
        before, after, is_measured = frame
        alone: Any = None, None
        if before is not None:  # Between passes its last boxes stay, or they would seem to flicker.
            held, alone = before, unshared(before, after)
        if is_measured:
            changes.add(time, held, after)
        left, scale = drawing.fitted(image, size := size or drawing.panel_size(image))
        panels = left, left.copy()
        for index, (boxes, side) in enumerate([(held, changes.before), (after, changes.after)]):
            counts = f"Flicker: {side.flicker}, label flips: {side.label_flips}"
            caption = titles[index], counts, "Shaded: only on this side"
            painters[index].draw(panels[index], time, boxes, scale, alone[index], caption)
        yield time, drawing.side_by_side(*panels)
