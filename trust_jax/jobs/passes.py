"""Runs a detector over a video: measures each frame's motion, and makes the passes that are due."""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from trust_jax.detection.replay import skipped_frame
from trust_jax.devices import fetched, on_host
from trust_jax.filters import exposure
from trust_jax.iterators import grouped, prefetch
from trust_jax.jobs.batching import Batcher
from trust_jax.pixels import views
from trust_jax.pixels.motion import MotionMeter
from trust_jax.pixels.schedule import Schedule
from trust_jax.types import FrameOutputs, Image, Images, PixelMotion, View

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector

_MAX_BATCH_SPAN = 16  # Frames. Their images are held until the batch is answered.


class Shot(NamedTuple):
    """One frame, before any pass.

    Attributes:
        number: From 0.
        time: Seconds.
        image: As it was decoded; None in a replay without footage.
        pixels: The same, after any exposure correction.
        motion: Since the frame before, if it was measured.
    """

    number: int
    time: float
    image: Any = None
    pixels: Any = None
    motion: PixelMotion | None = None


Found = tuple[Shot, FrameOutputs]


def shots(
    frames: Iterable[tuple[float, Image]],
    *,
    start: int = 0,
    motion: bool = False,
    correct_exposure: bool = False,
) -> Iterator[Shot]:
    """Yields the frames from `start` on. They are given from 0, as each depends on earlier ones."""
    originals: deque[Image] = deque()  # itertools.tee would hold dozens of images.

    def noted() -> Images:
        for time, image in frames:
            originals.append(image)
            yield time, image

    meter = MotionMeter()
    seen = exposure.corrected(noted(), **exposure.FOR_DETECTORS) if correct_exposure else noted()
    for number, (time, pixels) in enumerate(seen):
        image = originals.popleft()
        measured = meter(image) if motion and number >= start - 2 else None
        if number >= start:
            yield Shot(number, time, image, pixels, measured)


@dataclasses.dataclass
class Planner:
    """Makes a video's passes, on the frames and in the views that are due. It sees every frame.

    Attributes:
        every: A pass for so many frames, or "auto".
        has_views: If not, every pass is plain.
        schedule: What a checkpoint holds of it.
    """

    every: Any = 1
    has_views: bool = False
    schedule: Schedule = dataclasses.field(default_factory=Schedule)

    @property
    def adapts(self) -> bool:
        """Whether each pass depends on the answer of the one before."""
        return self.has_views or self.every == "auto"

    def batched(self, detector: Detector, videos: int = 1) -> Detector | Batcher:
        """Returns the detector for so many files on one device, in batches if they can fill any."""
        # While one batch runs, the videos that are not in it make up the next.
        room = math.ceil(videos / 2) if self.adapts else _MAX_BATCH_SPAN // self.every
        size = min(getattr(detector, "batch_size", 1), room)
        return Batcher(detector, size) if size > 1 else detector

    @on_host()
    def is_due(self, shot: Shot, frame: FrameOutputs) -> bool:
        """Moves on to the next frame, of which it reads the size and the motion."""
        if self.adapts and frame.motion:
            self.schedule = self.schedule.advanced(shot.time, frame.image_size, frame.motion)
        return self.schedule.is_due if self.every == "auto" else shot.number % self.every == 0

    def checked(self, outputs: FrameOutputs, view: View) -> FrameOutputs:
        """Takes the answer of the pass. It comes back as not observed if its view has failed."""
        if not self.adapts:  # Reading the answer would wait for the network.
            self.schedule = self.schedule._replace(passes=self.schedule.passes + np.int32(1))
            return outputs
        self.schedule, is_sound = self.schedule.after(outputs, view)
        return outputs if is_sound else outputs._replace(observed=np.False_)  # type: ignore[arg-type]

    def catch_up(self, recorded: Iterable[tuple[float, FrameOutputs]]) -> None:
        """Goes through what an interrupted run recorded, to stand where that run stood."""
        for number, (time, outputs) in enumerate(recorded if self.adapts else ()):
            if self.is_due(Shot(number, time), outputs):
                self.checked(outputs, View(int(outputs.view or 0)))

    def unseen(self, detector: Detector | Batcher, shot: Shot) -> FrameOutputs:
        """Returns the outputs of a frame without a pass."""
        frame = skipped_frame(detector.spec, shot.image.shape[1::-1], shot.time)
        return self._noted(frame, shot, View.PLAIN)

    def run(
        self, detector: Detector | Batcher, shot: Shot, device: jax.Device | None = None
    ) -> FrameOutputs:
        """Makes a pass over the frame."""
        view = self.schedule.next_view(shot.pixels) if self.has_views else View.PLAIN
        focus = self.schedule.focus
        prepared = detector.prepare(views.show(shot.pixels, view, focus), shot.time)
        outputs = fetched(detector.infer(jax.device_put(prepared, device)))
        outputs = views.restore(outputs, view, focus) if view else outputs
        return self.checked(self._noted(outputs, shot, view), view)

    def run_ahead(
        self, batcher: Batcher, frames: Iterable[Shot], device: jax.Device | None
    ) -> Iterator[Found]:
        """Makes passes that do not adapt, a batch at a time, while the caller takes the last."""

        def prepared(shot: Shot) -> tuple[Shot, Any]:
            if shot.number % self.every:
                return shot, None
            return shot, jax.device_put(batcher.prepare(shot.pixels, shot.time), device)

        def started(group: list[tuple[Shot, Any]]) -> list[tuple[Shot, Any]]:
            answers = iter(batcher.submit([frame for _, frame in group if frame]))
            return [(shot, frame and next(answers)) for shot, frame in group]

        groups = grouped(map(prepared, frames), batcher.size * self.every)
        for shot, answer in itertools.chain.from_iterable(prefetch(map(started, groups), 1)):
            if answer:  # A pass is counted only now, as a checkpoint may follow any frame.
                yield shot, self.checked(self._noted(answer.result(), shot, View.PLAIN), View.PLAIN)
            else:
                yield shot, self.unseen(batcher, shot)

    def _noted(self, outputs: FrameOutputs, shot: Shot, view: View) -> FrameOutputs:
        stored: Any = np.int8(view) if self.has_views else None
        return outputs._replace(motion=shot.motion, view=stored)


def run_detector(
    detector: Detector | Batcher,
    frames: Iterable[Shot],
    planner: Planner,
    device: jax.Device | None = None,
) -> Iterator[Found]:
    """Yields each frame with the detector's outputs, which are not observed without a pass."""
    if isinstance(detector, Batcher) and not planner.adapts:
        yield from planner.run_ahead(detector, frames, device)
        return
    for shot in frames:
        skipped = planner.unseen(detector, shot)
        yield (
            shot,
            planner.run(detector, shot, device) if planner.is_due(shot, skipped) else skipped,
        )
