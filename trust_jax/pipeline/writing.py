"""Runs a method over one source into one folder, so that a crash loses only seconds."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from trust_jax.detection.health import problems
from trust_jax.errors import CutShort
from trust_jax.pipeline import results
from trust_jax.pipeline.annotated_video import AnnotatedVideo
from trust_jax.pipeline.checkpoint import Checkpoint, load_checkpoint
from trust_jax.pipeline.progress import progress
from trust_jax.pipeline.results_writer import ResultsWriter
from trust_jax.pipeline.run_folder import RunFolder
from trust_jax.pipeline.sources import PictureSource, RecordingSource, Source
from trust_jax.pipeline.steps import Backlog, Batch, Step, at_once, with_hindsight
from trust_jax.pipeline.summary import write_summary
from trust_jax.pipeline.thresholds import thresholds_of
from trust_jax.types import Adapter, Image

logger = logging.getLogger(__name__)


def write_results(
    adapter: Adapter, state: Any, source: Source, folder: RunFolder, run: dict[str, Any]
) -> int:
    """Carries out the `run` that `run.json` describes, and returns its number of frames."""
    start = _restore(folder, state, run)
    with contextlib.ExitStack() as stack:
        steps = source.steps(adapter, start.state, start.next_frame)
        stack.callback(steps.close)
        counted = progress(steps, source.num_frames, folder.path.name, start.next_frame)
        stack.callback(counted.close)
        backlog = start.backlog or Backlog()
        batches = with_hindsight(counted, backlog) if run["offline"] else at_once(counted)
        first = list(itertools.islice(batches, 1))  # Nothing is touched until a frame has worked.

        stack.enter_context(folder.writing(run, start.frames, keep=start.next_frame > 0))
        cut_short = None
        with contextlib.closing(_Outputs(folder, source, run, start.frames)) as outputs:
            outputs.redraw()
            try:
                _write(itertools.chain(first, batches), outputs, folder, run)
            except CutShort as error:  # The stream cannot be resumed, so it is summarised now.
                cut_short = error
        frames = outputs.writer.num_frames
        write_summary(folder.claim, folder.path, run | {"frames": frames})
        folder.note(frames, frames, complete=not cut_short)
        if cut_short:
            cut_short.add_note(f"Its first {frames} frames are in {folder.path}.")
            raise cut_short
    return frames


def _restore(folder: RunFolder, state: Any, run: dict[str, Any]) -> Checkpoint:
    """Returns where to start from, given the initial `state`."""
    path = folder.path / results.CHECKPOINT
    if not (folder.resumed() and path.exists()):
        return Checkpoint(0, state)
    checkpoint = load_checkpoint(path, like=state)
    folder.check_length(checkpoint.next_frame, run)
    if run["offline"] and checkpoint.backlog is None:  # Version 0.1.0 did not save it.
        return Checkpoint(0, state)
    return checkpoint


class _Outputs:
    """A run's growing files and, when it has pixels, its annotated video."""

    def __init__(self, folder: RunFolder, source: Source, run: dict[str, Any], start: int) -> None:
        for name in results.GROWING_FILES:
            folder.claim(name)
        self.writer = ResultsWriter(folder.path, run["classes"], thresholds_of(run), start)
        self._source, self._video = source, None
        if isinstance(source, PictureSource):
            self._video = AnnotatedVideo(folder.claim(results.VIDEO), run["classes"], source.fps)
            self._pictures = _decoded_again(source)

    def redraw(self) -> None:
        """Draws the frames of an earlier run: a video cannot be cut at just any frame."""
        if self._video and self.writer.num_frames:
            for boxes in progress(self.writer.written(), self.writer.num_frames, "Redrawing"):
                self._video.write(*next(self._pictures), boxes)

    def write(self, step: Step) -> None:
        index, names = self.writer.num_frames, self._source.frame_names
        name = {"file": names[index]} if names else {}
        if isinstance(self._source, RecordingSource):
            self.writer.write(step, **self._source.size_of(index), **name)
        elif self._video:
            image = next(self._pictures)[1] if step.image is None else step.image
            shown = self.writer.write(step, size=image.shape[1::-1], **name)
            self._video.write(step.time, image, shown)

    def close(self) -> None:
        with contextlib.closing(self.writer):
            if self._video:
                self._video.close()


def _decoded_again(source: PictureSource) -> Iterator[tuple[float, Image]]:
    """A generator, so that the input is opened only if a picture is asked for."""
    yield from source.frames()


def _write(
    batches: Iterable[Batch], outputs: _Outputs, folder: RunFolder, run: dict[str, Any]
) -> None:
    """Writes each step as it comes, with a checkpoint now and then and on the way out."""
    reported: set[str] = set()

    def save(checkpoint: Checkpoint) -> None:
        outputs.writer.commit()  # In this order, so that no count is ahead of what it counts.
        with folder.checkpoint(checkpoint.frames, checkpoint.next_frame) as path:
            checkpoint.save(path)
        for kind, message in problems(checkpoint.state).items():
            if kind not in reported:
                reported.add(kind)
                logger.warning("%s: %s", run["input"], message)

    unsaved = None
    try:
        for batch in batches:
            for step in batch.steps:
                outputs.write(step)
            if batch.state is not None:
                unsaved = Checkpoint(outputs.writer.num_frames, batch.state, batch.backlog)
                if folder.is_checkpoint_due:
                    save(unsaved)
                    unsaved = None
        outputs.writer.commit()
    finally:
        if unsaved:
            save(unsaved)
