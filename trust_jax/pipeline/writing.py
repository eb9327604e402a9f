"""Runs a method over one source into one folder, so that a crash loses only seconds."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

from trust_jax.detection.health import problems
from trust_jax.pipeline import results
from trust_jax.pipeline.annotated_video import AnnotatedVideo
from trust_jax.pipeline.checkpoint import Checkpoint
from trust_jax.pipeline.destination import Destination
from trust_jax.pipeline.progress import progress
from trust_jax.pipeline.results_writer import ResultsWriter
from trust_jax.pipeline.sources import PictureSource, Source
from trust_jax.pipeline.steps import Backlog, Batch, Step, at_once, with_hindsight
from trust_jax.pipeline.summary import write_summary
from trust_jax.pipeline.thresholds import thresholds_of
from trust_jax.types import Adapter, Image

CHECKPOINT_SECONDS = 5.0
"""How much work a crash can lose."""

logger = logging.getLogger(__name__)


def write_results(
    adapter: Adapter, state: Any, source: Source, destination: Destination, run: dict[str, Any]
) -> int:
    """Carries out the `run` that `run.json` describes, and returns its number of frames."""
    folder = destination.folder
    start = destination.restore(state, run)
    with contextlib.ExitStack() as stack:
        steps = source.steps(adapter, start.state, start.next_frame)
        stack.callback(steps.close)
        counted = progress(steps, source.num_frames, folder.name, start.next_frame)
        stack.callback(counted.close)
        backlog = start.backlog or Backlog()
        batches = with_hindsight(counted, backlog) if run["offline"] else at_once(counted)
        first = list(itertools.islice(batches, 1))  # Nothing is touched until a frame has worked.

        stack.enter_context(destination.lock())
        destination.check(run)  # Again: loading and compiling may have taken minutes.
        destination.clear(results.SUMMARY_FILES if start.next_frame else results.FILES)
        results.write_run(folder, run | {"frames": start.frames, "complete": False})
        with contextlib.closing(_Outputs(folder, source, run, start.frames)) as outputs:
            outputs.redraw()
            _write(itertools.chain(first, batches), outputs, folder, run)
        run = run | {"frames": outputs.writer.num_frames, "complete": True}
        write_summary(folder, run)
        results.write_run(folder, run)
    return run["frames"]


class _Outputs:
    """A run's growing files and, when it has pixels, its annotated video."""

    def __init__(self, folder: Path, source: Source, run: dict[str, Any], start: int) -> None:
        self.writer = ResultsWriter(folder, run["classes"], thresholds_of(run), start)
        self._video = None
        if isinstance(source, PictureSource):
            self._video = AnnotatedVideo(folder / results.VIDEO, run["classes"], source.fps)
            self._pictures = _decoded_again(source)

    def redraw(self) -> None:
        """Draws the frames of an earlier run: a video cannot be cut at just any frame."""
        if self._video and self.writer.num_frames:
            for boxes in progress(self.writer.written(), self.writer.num_frames, "Redrawing"):
                self._video.write(*next(self._pictures), boxes)

    def write(self, step: Step) -> None:
        shown = self.writer.write(step)
        if self._video:
            image = next(self._pictures)[1] if step.image is None else step.image
            self._video.write(step.time, image, shown)

    def close(self) -> None:
        with contextlib.closing(self.writer):
            if self._video:
                self._video.close()


def _decoded_again(source: PictureSource) -> Iterator[tuple[float, Image]]:
    """A generator, so that the input is opened only if a picture is asked for."""
    yield from source.frames()


def _write(batches: Iterable[Batch], outputs: _Outputs, folder: Path, run: dict[str, Any]) -> None:
    """Writes each step as it comes, with a checkpoint now and then and on the way out."""
    reported: set[str] = set()

    def save(checkpoint: Checkpoint) -> None:
        outputs.writer.commit()  # In this order, so that no count is ahead of what it counts.
        checkpoint.save(folder / results.CHECKPOINT)
        results.write_run(folder, run | {"frames": checkpoint.frames, "complete": False})
        for kind, message in problems(checkpoint.state).items():
            if kind not in reported:
                reported.add(kind)
                logger.warning("%s: %s", run["input"], message)

    unsaved, saved_at = None, -math.inf
    try:
        for batch in batches:
            for step in batch.steps:
                outputs.write(step)
            if batch.state is not None:
                unsaved = Checkpoint(outputs.writer.num_frames, batch.state, batch.backlog)
                if monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    save(unsaved)
                    unsaved, saved_at = None, monotonic()
        outputs.writer.commit()
    finally:
        if unsaved:
            save(unsaved)
