"""Runs a detector over a video: measures each frame's motion, and makes the passes that are due."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from trust_jax.detection.replay import skipped_frame
from trust_jax.filters import exposure
from trust_jax.pixels import views
from trust_jax.pixels.motion import MotionMeter
from trust_jax.pixels.schedule import Schedule
from trust_jax.types import FrameOutputs, Image, Images, PixelMotion, View

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector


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
    def _adapts(self) -> bool:
        return self.has_views or self.every == "auto"

    def is_due(self, shot: Shot, frame: FrameOutputs) -> bool:
        """Moves on to the next frame, of which it reads the size and the motion."""
        if self._adapts and frame.motion:
            self.schedule = self.schedule.advanced(shot.time, frame.image_size, frame.motion)
        return self.schedule.is_due if self.every == "auto" else shot.number % self.every == 0

    def checked(self, outputs: FrameOutputs, view: View) -> FrameOutputs:
        """Takes the answer of the pass. It comes back as not observed if its view has failed."""
        if not self._adapts:  # Reading the answer would wait for the network.
            self.schedule = self.schedule._replace(passes=self.schedule.passes + np.int32(1))
            return outputs
        self.schedule, is_sound = self.schedule.after(outputs, view)
        return outputs if is_sound else outputs._replace(observed=np.False_)  # type: ignore[arg-type]

    def catch_up(self, recorded: Iterable[tuple[float, FrameOutputs]]) -> None:
        """Goes through what an interrupted run recorded, to stand where that run stood."""
        for number, (time, outputs) in enumerate(recorded if self._adapts else ()):
            if self.is_due(Shot(number, time), outputs):
                self.checked(outputs, View(int(outputs.view or 0)))

    def unseen(self, detector: "Detector", shot: Shot) -> FrameOutputs:
        """Returns the outputs of a frame without a pass."""
        frame = skipped_frame(detector.spec, shot.image.shape[1::-1], shot.time)
        return self._noted(frame, shot, View.PLAIN)

    def run(
        self, detector: "Detector", shot: Shot, device: jax.Device | None = None
    ) -> FrameOutputs:
        """Makes a pass over the frame."""
        view = self.schedule.next_view(shot.pixels) if self.has_views else View.PLAIN
        prepared = detector.prepare(views.show(shot.pixels, view), shot.time)
        outputs = detector.infer(jax.device_put(prepared, device))
        outputs = views.restore(outputs, view) if view else outputs
        return self.checked(self._noted(outputs, shot, view), view)

    def _noted(self, outputs: FrameOutputs, shot: Shot, view: View) -> FrameOutputs:
        stored: Any = np.int8(view) if self.has_views else None
        return outputs._replace(motion=shot.motion, view=stored)


def run_detector(
    detector: "Detector", frames: Iterable[Shot], planner: Planner, device: jax.Device | None = None
) -> Iterator[Found]:
    """Yields each frame with the detector's outputs, which are not observed without a pass."""
    for shot in frames:
        skipped = planner.unseen(detector, shot)
        yield (
            shot,
            planner.run(detector, shot, device) if planner.is_due(shot, skipped) else skipped,
        )
