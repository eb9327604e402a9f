"""Visual prompts: small trained modules that change the image or the encoder's tokens.

TTAP is the paper's own. The others are its baselines, re-implemented from their descriptions.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, PRNGKeyArray

from trust_jax.filters.arrays import stack
from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import FeatureMap, Linear, gelu, scan_layers
from trust_jax.models.segformer import operations as ops
from trust_jax.models.segformer.network import Block, Features, Head, Hook, PatchEmbedding
from trust_jax.models.segmenter import Parameters, SegmenterSpec

_TTAP_REMOVED_SHARE = 0.25  # Of the spectrum.
_TTAP_NARROWING = 4
_DEPT_TOKENS = (128, 64, 32, 16)  # By stage.
_DVPT_PATCHES_PER_SIDE = 5
_DVPT_DECAY = 0.99
_UNIVPT_POINTS = np.array([[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]], np.float32)
_SVDP_PASSES = 10
_SVDP_DROPOUT = 0.5
_SVDP_PIXEL_SHARE = 0.001
_SVDP_DECAY_PER_UNCERTAINTY = 0.1


class VisualPrompt(Hook):
    """No prompt. A subclass overrides the methods of `Hook`, and any of these that it needs."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        """Draws the first values from `weights`."""

    def context(self, unprompted: Callable[[], Features], head: Head, key: PRNGKeyArray) -> Any:
        """Returns each image's context for `enter`. `unprompted` computes the head's features."""
        return None

    def teacher_decay(self, decay: Array, context: Any) -> Array:
        """Returns the decay of the teacher's copy of this prompt."""
        return decay

    @staticmethod
    def regulariser() -> optax.GradientTransformation:
        """Returns what is done to the prompt's gradients before the optimiser sees them."""
        return optax.identity()


def _zero_linear(weights: Weights, inputs: int, outputs: int) -> Linear:
    """A last layer that leaves a fresh prompt without effect."""
    layer = Linear(weights, inputs, outputs)
    layer.kernel = nnx.Param(np.zeros((inputs, outputs), np.float32))
    return layer


def _stem(weights: Weights, spec: SegmenterSpec, widths: list[int]) -> nnx.List:
    """Chained embeddings that take an image to the resolution of each stage in turn."""
    config = spec.config
    shapes = zip([3, *widths[:-1]], widths, config.patch_sizes, config.strides, strict=True)
    return nnx.List(PatchEmbedding(weights, *shape) for shape in shapes)


def high_frequencies(image: FeatureMap) -> FeatureMap:
    """Removes a central square of the spectrum, and keeps the magnitude of the real part."""
    height, width, _ = image.shape
    half_side = int(math.sqrt(_TTAP_REMOVED_SHARE * height * width) // 2)
    down, across = (np.fft.ifftshift(np.arange(n) - n // 2) for n in (height, width))
    removed = np.outer(*((f >= -half_side) & (f < half_side) for f in (down, across)))
    # Taking the real part averages the mask with its reflection, after which a real FFT will do.
    reflected = np.roll(removed[::-1, ::-1], 1, (0, 1))
    gain = (1 - removed / 2 - reflected / 2)[:, : width // 2 + 1].astype(np.float32)
    spectrum = jnp.fft.rfft2(jnp.moveaxis(image, -1, 0))
    return jnp.abs(jnp.moveaxis(jnp.fft.irfft2(spectrum * gain, (height, width)), 0, -1))


class FrequencyPrompt(VisualPrompt):
    """TTAP: before block i, tokens += up(GELU(per_block_i(frequencies + down(first tokens))))."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        widths = spec.config.hidden_sizes
        narrow = [max(width // _TTAP_NARROWING, 1) for width in widths]
        self.stem = _stem(weights, spec, narrow)
        self.down = nnx.List(Linear(weights, *shape) for shape in zip(widths, narrow, strict=True))
        self.per_block = nnx.List(
            stack(Linear(weights, width, width) for _ in range(depth))
            for width, depth in zip(narrow, spec.config.depths, strict=True)
        )
        self.up = nnx.List(_zero_linear(weights, *s) for s in zip(narrow, widths, strict=True))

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


class TokenPrompt(VisualPrompt):
    """DePT (Gao et al., 2022): each block sees learned tokens as an extra row of the grid."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        shapes = zip(spec.config.depths, _DEPT_TOKENS, spec.config.hidden_sizes, strict=False)
        self.tokens = nnx.List(nnx.Param(weights.take("weight", *shape)) for shape in shapes)

    def run_stage(
        self, stage: int, blocks: Block, tokens: FeatureMap, context: None
    ) -> tuple[FeatureMap, None]:
        stretch = ops.interpolation(_DEPT_TOKENS[stage], tokens.shape[1])

        def prompted(layers: tuple[Block, jax.Array], x: FeatureMap) -> FeatureMap:
            block, row = layers
            return block(jnp.concatenate([row[None], x]))[1:]

        return scan_layers(prompted, (blocks, stretch @ self.tokens[stage][...]), tokens), None


class PatchPrompt(VisualPrompt):
    """DVPT (Gan et al., 2023): adds a domain-specific and a domain-agnostic patch to the image."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        side = min(spec.shape) // _DVPT_PATCHES_PER_SIDE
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
        """Adds mean(|gradient|) * (value - mean(value)) to the agnostic patch's gradient."""
        name = "agnostic"

        def init(values: Parameters) -> tuple[Array, Array]:
            return jnp.zeros_like(values[name]), values[name]

        def update(
            gradients: Parameters, state: tuple[Array, Array], values: Parameters
        ) -> tuple[Parameters, tuple[Array, Array]]:
            sensitivity, anchor = state
            pull = sensitivity * (values[name] - anchor)
            latest = jnp.abs(gradients[name]), values[name]
            state = optax.incremental_update(latest, state, 1 - _DVPT_DECAY)
            return gradients | {name: gradients[name] + pull}, state

        return optax.GradientTransformation(init, update)


class _DeformableAttention(nnx.Module):
    """Each head of each token samples four points, at learned offsets from `_UNIVPT_POINTS`."""

    def __init__(self, weights: Weights, width: int, heads: int) -> None:
        self.aim = _zero_linear(weights, width, heads * len(_UNIVPT_POINTS) * 3)
        self.output = _zero_linear(weights, width, width)
        self.heads = heads

    def __call__(self, tokens: FeatureMap, prompts: FeatureMap) -> FeatureMap:
        grid = tokens.shape[:2]
        aim = self.aim(tokens).reshape(*grid, self.heads, len(_UNIVPT_POINTS), 3)
        cells = np.moveaxis(np.indices(grid, np.float32), 0, -1)[:, :, None, None]

        def attend(values: FeatureMap, points: Array, logits: Array) -> FeatureMap:
            where = [points[..., 0], points[..., 1]]
            samples = jax.vmap(lambda plane: map_coordinates(plane, where, 1), -1, -1)(values)
            return (jax.nn.softmax(logits)[..., None] * samples).sum(-2)

        values = prompts.reshape(*grid, self.heads, -1)
        mixed = jax.vmap(attend, 2, 2)(values, aim[..., :2] + (cells + _UNIVPT_POINTS), aim[..., 2])
        return self.output(ops.stored(jnp.reshape(mixed, tokens.shape)))


class DeformablePrompt(VisualPrompt):
    """Uni-UVPT (Ma et al., 2023): before each stage, tokens attend to a convolutional map."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        widths, heads = spec.config.hidden_sizes, spec.config.num_attention_heads
        self.stem = _stem(weights, spec, list(widths))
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


class _Uncertainty(NamedTuple):
    """Each pixel's variance under dropout. `chosen` is 1 where it is highest, and 0 elsewhere."""

    chosen: ops.PerPixel
    variance: ops.PerPixel


class SparsePrompt(VisualPrompt):
    """SVDP (Yang et al., 2024): colour offsets at the pixels that vary most under dropout."""

    def __init__(self, weights: Weights, spec: SegmenterSpec) -> None:
        self.offsets = nnx.Param(np.zeros((3, *spec.shape), np.float32))

    def context(
        self, unprompted: Callable[[], Features], head: Head, key: PRNGKeyArray
    ) -> _Uncertainty:
        activations = unprompted()

        def dropped_out(key: PRNGKeyArray) -> Array:
            # The head's dropout drops whole channels.
            shape = len(activations), 1, 1, activations.shape[-1]
            kept = jax.random.bernoulli(key, 1 - _SVDP_DROPOUT, shape) / (1 - _SVDP_DROPOUT)
            return ops.softmax(head.classify(activations * kept))

        samples = jax.lax.map(dropped_out, jax.random.split(key, _SVDP_PASSES))
        uncertainty = ops.resize(ops.class_sum(samples.var(0)), self.offsets[...].shape[1:])
        flat = uncertainty.reshape(len(uncertainty), -1)
        _, places = jax.lax.top_k(flat, max(round(_SVDP_PIXEL_SHARE * flat.shape[1]), 1))
        chosen = jnp.put_along_axis(jnp.zeros_like(flat), places, 1, -1, inplace=False)
        return _Uncertainty(chosen.reshape(uncertainty.shape), uncertainty)

    def enter(self, image: FeatureMap, context: _Uncertainty | None) -> tuple[FeatureMap, None]:
        if context is None:
            return image, None
        offsets = ops.resize(self.offsets[...] * context.chosen, image.shape[:2])
        return image + jnp.moveaxis(offsets, 0, -1), None

    def teacher_decay(self, decay: Array, context: _Uncertainty) -> Array:
        return jnp.maximum(decay - _SVDP_DECAY_PER_UNCERTAINTY * context.variance.mean(), 0)


PROMPTS: dict[str, type[VisualPrompt]] = {
    "none": VisualPrompt,
    "ttap": FrequencyPrompt,
    "dept": TokenPrompt,
    "dvpt": PatchPrompt,
    "univpt": DeformablePrompt,
    "svdp": SparsePrompt,
}
