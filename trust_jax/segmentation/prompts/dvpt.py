"""A re-implementation of DVPT (Gan et al., 2023): two learned patches added to the picture."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import FeatureMap
from trust_jax.models.segformer.parameters import Parameters
from trust_jax.models.segmenter import SegmenterSpec
from trust_jax.segmentation.prompts.base import Prompt

_PATCHES_PER_SIDE = 5
_HOMEOSTASIS = 1.0
_MEMORY = 0.99


class PatchPrompt(Prompt):
    """A domain-specific patch that is free to move, and a domain-agnostic one that is held back."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        side = min(spec.shape) // _PATCHES_PER_SIDE
        self.specific = nnx.Param(np.zeros((side, side, 3), np.float32))
        self.agnostic = nnx.Param(np.zeros((side, side, 3), np.float32))

    def enter(self, image: FeatureMap, context: None) -> tuple[FeatureMap, None]:
        height, width, _ = image.shape
        for third, patch in ((1, self.specific[...]), (2, self.agnostic[...])):
            side = len(patch)
            top, left = (height - side) // 2, third * width // 3 - side // 2
            image = image.at[top : top + side, left : left + side].add(patch)
        return image, None

    @staticmethod
    def regulariser() -> optax.GradientTransformation:
        """Pulls agnostic values back to their recent mean, as hard as their gradients are large."""
        name = "agnostic"

        def init(values: Parameters) -> tuple[Array, Array]:
            return jnp.zeros_like(values[name]), values[name]

        def update(
            gradients: Parameters, state: tuple[Array, Array], values: Parameters
        ) -> tuple[Parameters, tuple[Array, Array]]:
            sensitivity, anchor = state
            pull = _HOMEOSTASIS * sensitivity * (values[name] - anchor)
            latest = jnp.abs(gradients[name]), values[name]
            state = optax.incremental_update(latest, state, 1 - _MEMORY)
            return gradients | {name: gradients[name] + pull}, state

        return optax.GradientTransformation(init, update)
