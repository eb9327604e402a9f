"""A re-implementation of SVDP (Yang et al., 2024): colour offsets at the least certain pixels."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import FeatureMap
from trust_jax.models.segformer.model import Features, Head
from trust_jax.models.segformer.operations import resize
from trust_jax.models.segformer.probabilities import class_sum, softmax
from trust_jax.models.segmenter import SegmenterSpec
from trust_jax.segmentation.prompts.base import Prompt

_PASSES = 10
_DROPOUT = 0.5
_PIXEL_SHARE = 0.001
_DECAY_PER_UNCERTAINTY = 0.1


class Placement(NamedTuple):
    """1 at the pixels that take an offset and 0 elsewhere; and each pixel's uncertainty."""

    chosen: Float[Array, "*batch height width"]
    uncertainty: Float[Array, "*batch height width"]


class SparsePrompt(Prompt):
    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        self.offsets = nnx.Param(np.zeros((3, *spec.shape), np.float32))

    def cue(self, unprompted: Callable[[], Features], head: Head, key: PRNGKeyArray) -> Placement:
        activations = unprompted()

        def dropped_out(key: PRNGKeyArray) -> Array:
            # The head's dropout drops whole channels.
            shape = len(activations), 1, 1, activations.shape[-1]
            kept = jax.random.bernoulli(key, 1 - _DROPOUT, shape) / (1 - _DROPOUT)
            return softmax(head.classify(activations * kept))

        variance = class_sum(jax.lax.map(dropped_out, jax.random.split(key, _PASSES)).var(0))
        uncertainty = resize(variance, self.offsets[...].shape[1:])
        flat = uncertainty.reshape(len(uncertainty), -1)
        _, places = jax.lax.top_k(flat, max(round(_PIXEL_SHARE * flat.shape[1]), 1))
        chosen = jnp.put_along_axis(jnp.zeros_like(flat), places, 1, -1, inplace=False)
        return Placement(chosen.reshape(uncertainty.shape), uncertainty)

    def enter(self, image: FeatureMap, context: Placement | None) -> tuple[FeatureMap, None]:
        if context is None:
            return image, None
        offsets = resize(self.offsets[...] * context.chosen, image.shape[:2])
        return image + jnp.moveaxis(offsets, 0, -1), None

    def teacher_decay(self, decay: Array, cue: Placement) -> Array:
        return jnp.maximum(decay - _DECAY_PER_UNCERTAINTY * cue.uncertainty.mean(), 0)
