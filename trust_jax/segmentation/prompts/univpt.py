"""A re-implementation of Uni-UVPT (Ma et al., 2023): tokens sample a convolutional prompt map."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import FeatureMap, gelu
from trust_jax.models.segformer.encoder import Block
from trust_jax.models.segmenter import SegmenterSpec
from trust_jax.segmentation.prompts.base import Prompt, stem, zero_linear

_POINTS = np.array([[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]], np.float32)
"""Where a token first looks, in cells from its own."""


class _DeformableAttention(nnx.Module):
    def __init__(self, weights: Weights, width: int, heads: int) -> None:
        self.aim = zero_linear(weights, width, heads * len(_POINTS) * 3)
        self.output = zero_linear(weights, width, width)
        self.heads = heads

    def __call__(self, tokens: FeatureMap, prompts: FeatureMap) -> FeatureMap:
        grid = tokens.shape[:2]
        aim = self.aim(tokens).reshape(*grid, self.heads, len(_POINTS), 3)
        cells = np.moveaxis(np.indices(grid, np.float32), 0, -1)[:, :, None, None]

        def attend(values: FeatureMap, points: Array, logits: Array) -> FeatureMap:
            where = [points[..., 0], points[..., 1]]
            samples = jax.vmap(lambda plane: map_coordinates(plane, where, 1), -1, -1)(values)
            return (jax.nn.softmax(logits)[..., None] * samples).sum(-2)

        values = prompts.reshape(*grid, self.heads, -1)
        mixed = jax.vmap(attend, 2, 2)(values, cells + _POINTS + aim[..., :2], aim[..., 2])
        return self.output(jnp.reshape(mixed, tokens.shape))


class DeformablePrompt(Prompt):
    """Before each stage's first block, tokens attend to four points a head of the stem's map."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        widths, heads = spec.config.hidden_sizes, spec.config.num_attention_heads
        self.stem = stem(weights, spec, list(widths))
        self.attention = nnx.List(
            _DeformableAttention(weights, *shape) for shape in zip(widths, heads, strict=True)
        )

    def enter(self, image: FeatureMap, context: None) -> tuple[FeatureMap, FeatureMap]:
        return image, image

    def run_stage(
        self, stage: int, blocks: Block, tokens: FeatureMap, context: FeatureMap
    ) -> tuple[FeatureMap, FeatureMap]:
        prompts = gelu(self.stem[stage](context))
        tokens += self.attention[stage](tokens, prompts)
        return super().run_stage(stage, blocks, tokens, prompts)
