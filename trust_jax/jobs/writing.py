"""From a method's steps to a run's files: the offline pass, warnings, outputs and checkpoints."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from trust_jax.detection import boxes
from trust_jax.detection.health import problems
from trust_jax.detection.score_scale import ScaledState
from trust_jax.errors import InputError
from trust_jax.jobs.sources import Source, Step
from trust_jax.runs.checkpoint import Checkpoint
from trust_jax.runs.folder import RunFolder
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.outputs import Frame, Output, Unadapted
from trust_jax.types import Detections, Images

_MIN_FORESEEN, _FORESEEN_IOU = 0.6, 0.3

logger = logging.getLogger(__name__)

Batch = tuple[Iterable[Step], Checkpoint | None]
"""Steps that are ready to be written and, where it is known, how to go on after them."""


def as_they_come(steps: Iterable[Step], start: Checkpoint) -> Iterator[Batch]:
    for frames, step in enumerate(steps, start.frames + 1):
        yield [step], step.schedule and Checkpoint(frames, step.state, step.schedule)


def smoothed(steps: Iterable[Step], start: Checkpoint) -> Iterator[Batch]:
    """The offline pass. It drops the images: decoding them again costs less than holding them."""
    frames, _, _, window, times, unadapted = start
    for step in steps:
        if step.detections.trace is None:
            raise InputError("--offline smooths tracks, and this method gives no trace of any.")
        found, own = step.detections, step.unadapted
        if unadapted and len(own.scores) != len(unadapted[0].scores):  # A function met a crowd.
            count = max(len(own.scores), len(unadapted[0].scores))
            found, own, window, unadapted = _with_queries((found, own, window, unadapted), count)
        window, finished = window.push(found)
        times, unadapted = (*times, step.time), (*unadapted, own)
        ready = list(map(Step, times, unadapted, finished, strict=False))
        frames, times, unadapted = frames + len(ready), times[len(ready) :], unadapted[len(ready) :]
        reached = Checkpoint(frames, step.state, step.schedule, window, times, unadapted)
        yield ready, step.schedule and reached
    # With no checkpoint, so that a longer run goes on from before the video seemed to end.
    yield map(Step, times, unadapted, window.flush(), strict=False), None


def _with_queries(frames: Any, count: int) -> Any:
    """Pads each `Detections` and `Unadapted` in a pytree to `count` queries, so that they stack."""

    def padded(rows: Any, queries: int) -> Any:
        places = np.full(count - queries, queries)
        return jax.tree.map(lambda x: np.insert(x, places, 0, axis=0) if np.ndim(x) else x, rows)

    def widened(node: Any) -> Any:
        if isinstance(node, Detections) and node.trace:
            queries = len(node.scores) - len(node.trace.keys)
            return padded(node._replace(trace=None), queries)._replace(trace=node.trace)
        return padded(node, len(node.scores)) if isinstance(node, Unadapted) else node

    return jax.tree.map(widened, frames, is_leaf=lambda x: isinstance(x, Detections | Unadapted))


class Writer:
    """Gives each frame to every output, with a checkpoint now and then and on the way out."""

    def __init__(
        self,
        outputs: list[Output],
        source: Source,
        images: Images,
        folder: RunFolder,
        run: DetectManifest,
        manifest_of: Callable[[Any], DetectManifest],
    ) -> None:
        self._outputs, self._source, self._images, self._folder = outputs, source, images, folder
        self.run, self._thresholds, self.frames = run, run.thresholds, run.frames
        self._manifest_of = manifest_of
        self._reported: set[str] = set()

    def write(self, batches: Iterable[Batch]) -> None:
        unsaved = None
        try:
            for steps, checkpoint in batches:
                if checkpoint and isinstance(checkpoint.state, ScaledState):
                    self._follow_scale(checkpoint.state)
                for step in steps:
                    self._write_frame(step)
                unsaved = checkpoint or unsaved
                if checkpoint and self._folder.is_checkpoint_due:
                    self._save(checkpoint)
                    unsaved = None
            self._commit()
        finally:
            if unsaved:
                self._save(unsaved)

    def _follow_scale(self, state: ScaledState) -> None:
        if list(dataclasses.astuple(state.score_scale)) != self.run.score_scale:
            self.run = self._manifest_of(state)
            self._thresholds = self.run.thresholds

    def _write_frame(self, step: Step) -> None:
        frame = Frame.of(self.frames, step.time, step.detections, step.unadapted, self._thresholds)
        image = next(self._images, (0, None))[1] if step.image is None else step.image
        size, file = self._source.describe(self.frames, image)
        frame = frame._replace(image=image, size=size, file=file)
        for output in self._outputs:
            output.write(frame)
        self.frames += 1

    def _commit(self) -> None:
        for output in self._outputs:
            output.commit()

    def _save(self, checkpoint: Checkpoint) -> None:
        self._commit()  # First, so that no count is ahead of what it counts.
        if checkpoint.schedule:
            self.run = dataclasses.replace(self.run, detector_calls=int(checkpoint.schedule.passes))
        self._folder.amend(self.run)
        with self._folder.checkpoint(checkpoint.frames, checkpoint.seen) as path:
            checkpoint.save(path)
        for kind, message in problems(checkpoint.state).items():
            if kind not in self._reported:
                self._reported.add(kind)
                logger.warning("%s: %s", self.run.input, message)


def noting_sparse_passes(steps: Iterable[Step], run: DetectManifest) -> Iterator[Step]:
    """Warns once if, after skipped frames, passes find few objects where their tracks had gone."""
    before: Any = None
    shown, foreseen, has_warned, is_new_shot = 0, 0, False, False

    def warn(least: int) -> bool:
        if is_sparse := shown >= least and foreseen < _MIN_FORESEEN * shown:
            advice = "Use a lower --detect_every" + ", or give --video" * (not run.motion)
            logger.warning(
                "%s: The passes are too sparse for this motion: only %d%% of their boxes were "
                "where a track expected them. %s, and a lower --size if that is too slow.",
                *(run.input, 100 * foreseen // shown, advice),
            )
        return is_sparse

    for step in steps:
        now: Any = step.detections
        is_new_shot |= bool(now.trace and now.trace.motion and now.trace.motion.cut)
        if before and step.unadapted.observed and now.trace and not (has_warned or is_new_shot):
            ours, theirs = now.valid & (now.scores >= run.threshold), before.valid
            overlap = boxes.iou(now.boxes[ours, None], before.boxes[theirs])
            is_same = now.track_ids[ours, None] == before.track_ids[theirs]
            shown += ours.sum()
            foreseen += (is_same & (overlap > _FORESEEN_IOU)).any(axis=1).sum()
            has_warned = warn(least=200)
        before, is_new_shot = (None, False) if step.unadapted.observed else (now, is_new_shot)
        yield step
    if not has_warned:
        warn(least=5)
