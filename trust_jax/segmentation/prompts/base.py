"""What every prompt offers to the step, and the parts that several of them use."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import Linear
from trust_jax.models.segformer.encoder import Hook, PatchEmbedding
from trust_jax.models.segformer.model import Features, Head
from trust_jax.models.segmenter import SegmenterSpec


class Prompt(Hook):
    """The empty prompt. A subclass overrides the network's `Hook`, and what it needs of these."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        """Draws the first values from `weights`."""

    def cue(self, unprompted: Callable[[], Features], head: Head, key: PRNGKeyArray) -> Any:
        """Returns the hook's first context for each image, given the teacher's activations."""
        return None

    def teacher_decay(self, decay: Array, cue: Any) -> Array:
        """Returns the decay of the teacher's copy of this prompt."""
        return decay

    @staticmethod
    def regulariser() -> optax.GradientTransformation:
        """Returns what is done to the prompt's gradients before the optimiser sees them."""
        return optax.identity()


def zero_linear(weights: Weights, inputs: int, outputs: int) -> Linear:
    """A last layer that leaves a fresh prompt without effect."""
    layer = Linear(weights, inputs, outputs)
    layer.kernel = nnx.Param(np.zeros((inputs, outputs), np.float32))
    return layer


def stem(weights: Weights, spec: SegmenterSpec, widths: list[int]) -> nnx.List:
    """Chained embeddings that take an image to the resolution of each stage in turn."""
    config = spec.config
    shapes = zip([3, *widths[:-1]], widths, config.patch_sizes, config.strides, strict=True)
    return nnx.List(PatchEmbedding(weights, *shape) for shape in shapes)
