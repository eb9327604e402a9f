"""TTAP's prompts, which are made from each picture's own tokens and high frequencies."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx

from trust_jax.filters.arrays import stack
from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import FeatureMap, Linear, gelu
from trust_jax.models.loops import scan_layers
from trust_jax.models.segformer.encoder import Block
from trust_jax.models.segmenter import SegmenterSpec
from trust_jax.segmentation.prompts.base import Prompt, stem, zero_linear

_REMOVED_SHARE = 0.25
_NARROWING = 4


def high_frequencies(image: FeatureMap) -> FeatureMap:
    """Removes a central square of the spectrum, and keeps the magnitude of the real part."""
    height, width, _ = image.shape
    half_side = int(math.sqrt(_REMOVED_SHARE * height * width) // 2)
    down, across = (np.fft.ifftshift(np.arange(n) - n // 2) for n in (height, width))
    removed = np.outer(*((f >= -half_side) & (f < half_side) for f in (down, across)))
    # Taking the real part averages the mask with its reflection, after which a real FFT will do.
    reflected = np.roll(removed[::-1, ::-1], 1, (0, 1))
    gain = (1 - removed / 2 - reflected / 2)[:, : width // 2 + 1].astype(np.float32)
    spectrum = jnp.fft.rfft2(jnp.moveaxis(image, -1, 0))
    return jnp.abs(jnp.moveaxis(jnp.fft.irfft2(spectrum * gain, (height, width)), 0, -1))


class FrequencyPrompt(Prompt):
    """Before block i, tokens gain up(GELU(per_block_i(frequencies + down(first tokens))))."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        widths = spec.config.hidden_sizes
        narrow = [max(width // _NARROWING, 1) for width in widths]
        self.stem = stem(weights, spec, narrow)
        self.down = nnx.List(Linear(weights, *shape) for shape in zip(widths, narrow, strict=True))
        self.per_block = nnx.List(
            stack(Linear(weights, width, width) for _ in range(depth))
            for width, depth in zip(narrow, spec.config.depths, strict=True)
        )
        self.up = nnx.List(zero_linear(weights, *s) for s in zip(narrow, widths, strict=True))

    def enter(self, image: FeatureMap, context: None) -> tuple[FeatureMap, FeatureMap]:
        return image, high_frequencies(image)

    def run_stage(
        self, stage: int, blocks: Block, tokens: FeatureMap, context: FeatureMap
    ) -> tuple[FeatureMap, FeatureMap]:
        frequencies = self.stem[stage](context)
        prior = frequencies + self.down[stage](tokens)

        def prompted(layers: tuple[Block, Linear], x: FeatureMap) -> FeatureMap:
            block, linear = layers
            return block(x + self.up[stage](gelu(linear(prior))))

        return scan_layers(prompted, (blocks, self.per_block[stage]), tokens), frequencies
