"""Runs a detector over a stream of pictures, preparing the next while it works on one."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from trust_jax.data.recording import Origin
from trust_jax.filters import exposure
from trust_jax.pipeline.prefetch import prefetch
from trust_jax.pipeline.replay import skipped_frame
from trust_jax.types import FrameOutputs, Image

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector


@dataclasses.dataclass(frozen=True)
class DetectorChoice:
    """The arguments of `load_detector`, held until there are pixels to run it on."""

    model: str | None = None
    classes: tuple[str, ...] | None = None
    size: int | None = None
    dtype: str = "float32"

    def origin(self) -> Origin:
        """Returns what a recording or a run notes of this detector."""
        if (name := self.model) is None:
            from trust_jax.models.detector import DEFAULT_MODEL  # Late: a replay needs no flax.

            name = DEFAULT_MODEL
        if name and Path(name).exists():
            name = str(Path(name).resolve())
        return Origin(name, self.size or 0, self.dtype)

    def load(self) -> "Detector":
        from trust_jax.models.detector import load_detector

        return load_detector(self.origin().detector, self.classes, size=self.size, dtype=self.dtype)


def run_detector(
    detector: "Detector",
    frames: Iterable[tuple[float, Image]],
    *,
    every: int = 1,
    start: int = 0,
    correct_exposure: bool = False,
    device: jax.Device | None = None,
) -> Iterator[tuple[float, Image, FrameOutputs]]:
    """Yields each frame from index `start` on, with the detector's outputs.

    Args:
        detector: The network.
        frames: Times and pictures, from frame 0.
        every: The detector sees frames 0, `every`, ...; the others come out as not observed.
        start: The frames before this one are passed over.
        correct_exposure: The detector sees corrected pictures; those yielded are the originals.
        device: Where the network runs; by default, on JAX's default device.
    """

    def prepared() -> Iterator[tuple[float, Image, Any]]:
        light = exposure.init(**exposure.FOR_DETECTORS) if correct_exposure else None
        for index, (time, image) in enumerate(frames):
            seen = image
            if light is not None:  # From frame 0, so that a resumed run has the same estimate.
                light, corrected = exposure.step(light, image, time)
                seen = np.asarray(corrected)
            if index >= start:
                yield time, image, None if index % every else detector.prepare(seen, time)

    for time, image, inputs in prefetch(prepared()):
        if inputs is None:
            yield time, image, skipped_frame(detector.spec, (image.shape[1], image.shape[0]), time)
        else:
            yield time, image, detector.infer(jax.device_put(inputs, device))
