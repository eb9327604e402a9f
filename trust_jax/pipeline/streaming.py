"""Runs a detector over a stream of pictures, preparing the next while it works on one."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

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
    tile_size: int | None = None
    revision: str | None = None

    def origin(self) -> Origin:
        """Returns what a recording or a run notes of this detector."""
        if (name := self.model) is None:
            from trust_jax.models.detector import DEFAULT_MODEL  # Late: a replay needs no flax.

            name = DEFAULT_MODEL
        if name and (folder := Path(name).expanduser()).exists():
            name = str(folder.resolve())
        return Origin(name, self.size or 0, self.dtype, tile_size=self.tile_size or 0)

    def load(self) -> "Detector":
        from trust_jax.models.detector import load_detector

        model = self.origin().detector
        return load_detector(
            model,
            self.classes,
            size=self.size,
            dtype=self.dtype,
            tile_size=self.tile_size,
            revision=self.revision,
        )


def run_detector(
    detector: "Detector",
    frames: Iterable[tuple[float, Image]],
    *,
    every: int = 1,
    start: int = 0,
    correct_exposure: bool = False,
    ahead: int = 2,
    device: jax.Device | None = None,
) -> Iterator[tuple[float, Image, FrameOutputs]]:
    """Yields each frame from index `start` on, with the detector's outputs.

    Args:
        detector: The network.
        frames: Times and pictures, from frame 0.
        every: The detector sees frames 0, `every`, ...; the others come out as not observed.
        start: The frames before this one are passed over.
        correct_exposure: The detector sees corrected pictures; those yielded are the originals.
        ahead: How many frames a thread decodes and resizes in advance.
        device: Where the network runs; by default, on JAX's default device.
    """

    def prepared() -> Iterator[tuple[float, Image, Any]]:
        for index, (time, image, seen) in enumerate(_with_seen(frames, correct_exposure)):
            if index >= start:
                yield time, image, None if index % every else detector.prepare(seen, time)

    for time, image, inputs in prefetch(prepared(), ahead):
        if inputs is None:
            yield time, image, skipped_frame(detector.spec, (image.shape[1], image.shape[0]), time)
        else:
            yield time, image, detector.infer(jax.device_put(inputs, device))


def _with_seen(
    frames: Iterable[tuple[float, Image]], correct_exposure: bool
) -> Iterator[tuple[float, Image, Image]]:
    """Adds what the detector sees. It runs from frame 0, so a resumed run has the same estimate."""
    originals: deque[Image] = deque()  # itertools.tee would hold dozens of pictures.

    def noted() -> Iterator[tuple[float, Image]]:
        for time, image in frames:
            originals.append(image)
            yield time, image

    seen = exposure.corrected(noted(), **exposure.FOR_DETECTORS) if correct_exposure else noted()
    return ((time, originals.popleft(), image) for time, image in seen)
