"""A re-implementation of DePT (Gao et al., 2022): learned tokens beside the picture's own."""

import jax
import jax.numpy as jnp
from flax import nnx

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import FeatureMap
from trust_jax.models.loops import scan_layers
from trust_jax.models.segformer.encoder import Block
from trust_jax.models.segformer.operations import interpolation
from trust_jax.models.segmenter import SegmenterSpec
from trust_jax.segmentation.prompts.base import Prompt

_TOKENS = (128, 64, 32, 16)


class TokenPrompt(Prompt):
    """Each block sees its tokens as an extra top row of the grid, stretched to the grid's width."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        shapes = zip(spec.config.depths, _TOKENS, spec.config.hidden_sizes, strict=False)
        self.tokens = nnx.List(nnx.Param(weights.take("weight", *shape)) for shape in shapes)

    def run_stage(
        self, stage: int, blocks: Block, tokens: FeatureMap, context: None
    ) -> tuple[FeatureMap, None]:
        stretch = interpolation(_TOKENS[stage], tokens.shape[1])

        def prompted(layers: tuple[Block, jax.Array], x: FeatureMap) -> FeatureMap:
            block, row = layers
            return block(jnp.concatenate([row[None], x]))[1:]

        return scan_layers(prompted, (blocks, stretch @ self.tokens[stage][...]), tokens), None
