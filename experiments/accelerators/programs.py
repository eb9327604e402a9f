"""Each network and method as a function and its arguments, to be lowered but not run."""

import contextlib
import unittest.mock
from typing import Any, NamedTuple

import jax
import numpy as np

from trust_jax import make_adapter, make_segmentation_adapter
from trust_jax.detection.replay import skipped_frame
from trust_jax.models.detector import Detector
from trust_jax.models.segmenter import Segmenter
from trust_jax.segmentation.steps import detailed_step
from trust_jax.types import DetectorSpec


class Program(NamedTuple):
    """A jitted function, so that its compiler options count, and its arguments."""

    function: Any
    arguments: tuple[Any, ...]

    def shapes(self, sharding: jax.sharding.Sharding | None = None) -> tuple[Any, ...]:
        def described(value: Any) -> jax.ShapeDtypeStruct:
            kind = jax.typeof(value)
            return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)

        return jax.tree.map(described, self.arguments)


def as_on_an_accelerator() -> contextlib.AbstractContextManager:
    """Makes the code that has a form of its own for CPUs take the other. Load and trace within."""
    return unittest.mock.patch.object(jax, "default_backend", lambda: "gpu")


def detector_pass(detector: Detector, size: tuple[int, int], batched: bool = False) -> Program:
    frame = detector.prepare(np.zeros((*size[::-1], 3), np.uint8), 0)
    parameters = jax.tree.leaves(detector.network)
    if batched:
        return Program(detector._detect_batch, (parameters, [frame] * detector.batch_size))
    return Program(detector._detect, (parameters, frame))


def detection_step(method: str, spec: DetectorSpec) -> Program:
    adapter = make_adapter(method)
    return Program(adapter.step, (jax.eval_shape(lambda: adapter.init(spec)), skipped_frame(spec)))


def segmentation_step(method: str, segmenter: Segmenter, **settings: Any) -> Program:
    """From an image of the network's size to its mask."""
    init = make_segmentation_adapter(method, **settings).init
    image = np.zeros((*segmenter.spec.shape, 3), np.uint8)

    def step(state: Any, image: jax.Array) -> Any:
        state, prediction = detailed_step(state, image)
        return state.learned, prediction  # The rest is unchanged, and is not copied.

    return Program(jax.jit(step), (init(segmenter), image))
