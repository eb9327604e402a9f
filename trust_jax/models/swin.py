"""The Swin transformer (Liu et al., 2021) as a backbone."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from trust_jax.chunks import map_chunks
from trust_jax.filters.arrays import stack
from trust_jax.models.checkpoint import Weights
from trust_jax.models.config import Config
from trust_jax.models.layers import (
    BERT_PROJECTIONS,
    Attention,
    Conv,
    FeatureMap,
    LayerNorm,
    Tokens,
    bert_feed_forward,
    project,
    scan_layers,
)

_CHUNK_TOKENS = 2048
_PADDING = -1
_ACROSS_SEAM = -100.0  # The attention bias between tokens that only the cyclic shift has joined.


@dataclasses.dataclass(frozen=True)
class SwinConfig:
    patch_size: int = 4
    embed_dim: int = 96
    depths: tuple[int, ...] = (2, 2, 6, 2)
    num_heads: tuple[int, ...] = (3, 6, 12, 24)
    window_size: int = 7
    mlp_ratio: float = 4.0
    layer_norm_eps: float = 1e-5
    out_indices: tuple[int, ...] = (2, 3, 4)

    def width(self, stage: int) -> int:
        """The channels of a stage, counted from 1."""
        return self.embed_dim * 2 ** (stage - 1)


def read_swin_config(config: Config) -> SwinConfig:
    config.require(
        model_type="swin", hidden_act="gelu", qkv_bias=True, use_absolute_embeddings=False
    )
    swin = config.fill(SwinConfig)
    if len(swin.num_heads) != len(swin.depths) or max(swin.out_indices) > len(swin.depths):
        raise config.error("depths, num_heads and out_indices disagree on the number of stages.")
    return swin


class Windows(NamedTuple):
    """How a feature map, padded to whole windows and cyclically shifted, falls into windows.

    Attributes:
        tokens: The token in each slot of each window, or `_PADDING`.
        regions: Equal for slots that were neighbours before the shift.
        slots: The inverse of `tokens`: where each token went.
    """

    tokens: Int[np.ndarray, "windows area"]
    regions: Int[np.ndarray, "windows area"]
    slots: Int[np.ndarray, " tokens"]


def _partition(rows: int, columns: int, size: int, shift: int) -> Windows:
    def into_windows(grid: np.ndarray) -> np.ndarray:
        grid = np.roll(grid, (-shift, -shift), (0, 1))
        return grid.reshape(len(grid) // size, size, -1, size).swapaxes(1, 2).reshape(-1, size**2)

    y, x = np.indices((rows + -rows % size, columns + -columns % size))
    tokens = into_windows(np.where((y < rows) & (x < columns), y * columns + x, _PADDING))
    regions = into_windows(2 * (y < shift) + (x < shift))
    return Windows(tokens, regions, np.argsort(tokens, axis=None)[-rows * columns :])


def _relative_position_index(size: int) -> Int[np.ndarray, "area area"]:
    cells = np.indices((size, size)).reshape(2, -1)
    dy, dx = cells[:, :, None] - cells[:, None, :] + size - 1
    return dy * (2 * size - 1) + dx


class SwinBlock(nnx.Module):
    def __init__(self, weights: Weights, config: SwinConfig, stage: int) -> None:
        width, heads, size = config.width(stage), config.num_heads[stage - 1], config.window_size
        self.attention_norm = LayerNorm(weights / "layernorm_before", width, config.layer_norm_eps)
        self.attention = Attention(weights / "attention", BERT_PROJECTIONS, width, heads)
        table = weights.take(
            "attention.self.relative_position_bias_table", (2 * size - 1) ** 2, heads
        )
        self.position_bias = nnx.Param(table.T[:, _relative_position_index(size)])
        self.mlp_norm = LayerNorm(weights / "layernorm_after", width, config.layer_norm_eps)
        self.mlp = bert_feed_forward(weights, width, int(config.mlp_ratio * width))

    def __call__(self, x: Tokens, windows: Windows) -> Tokens:
        def attend(tokens: Array, regions: Array) -> Float[Array, "windows area width"]:
            # Padding is zero after the norm and is attended to, as the weights were trained.
            normed = jnp.where(tokens[..., None] == _PADDING, 0, self.attention_norm(x[tokens]))
            seams = jnp.where(regions[:, :, None] == regions[:, None, :], 0, _ACROSS_SEAM)
            return self.attention(normed, normed, normed, self.position_bias[...] + seams[:, None])

        def feed_forward(x: Tokens, slots: Array) -> Tokens:
            x = x + attended.reshape(-1, x.shape[-1])[slots]
            return x + self.mlp(self.mlp_norm(x))

        chunk_windows = max(1, _CHUNK_TOKENS // windows.tokens.shape[1])
        attended = map_chunks(attend, windows.tokens, windows.regions, chunk_size=chunk_windows)
        return map_chunks(feed_forward, x, windows.slots, chunk_size=_CHUNK_TOKENS)


class SwinStage(nnx.Module):
    """Blocks at one resolution. Every second one shifts its windows by half their size."""

    def __init__(self, weights: Weights, config: SwinConfig, stage: int) -> None:
        self.depth = config.depths[stage - 1]
        self.window_size = config.window_size
        self.blocks = stack(SwinBlock(weights / i, config, stage) for i in range(self.depth))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        rows, columns, width = x.shape
        size = self.window_size
        layouts = stack(_partition(rows, columns, size, shift) for shift in (0, size // 2))

        def apply(step: tuple[SwinBlock, Array], tokens: Tokens) -> Tokens:
            block, shifted = step
            return block(tokens, jax.tree.map(lambda both: jnp.asarray(both)[shifted], layouts))

        steps = (self.blocks, jnp.arange(self.depth) % 2)
        return scan_layers(apply, steps, x.reshape(-1, width)).reshape(x.shape)


class PatchMerging(nnx.Module):
    """Halves the resolution and doubles the channels."""

    def __init__(self, weights: Weights, width: int) -> None:
        self.norm = LayerNorm(weights / "norm", 4 * width)
        kernel = weights.take("reduction.weight", 2 * width, 4 * width)
        self.reduction = nnx.Param(kernel.T.astype(weights.dtype))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        x = _pad_to_multiple(x, 2)
        patches = [x[row::2, column::2] for column in range(2) for row in range(2)]
        return project(self.norm(jnp.concatenate(patches, -1)), self.reduction[...])


def _pad_to_multiple(x: FeatureMap, multiple: int) -> FeatureMap:
    rows, columns, _ = x.shape
    return jnp.pad(x, ((0, -rows % multiple), (0, -columns % multiple), (0, 0)))


class Swin(nnx.Module):
    """Maps an image to the features of the stages in `out_indices`."""

    def __init__(self, weights: Weights, config: SwinConfig) -> None:
        weights.skip(r".*\.relative_position_index|layernorm\.(weight|bias)")
        stages, layers = range(1, len(config.depths) + 1), weights / "encoder.layers"
        patches = weights / "embeddings.patch_embeddings.projection"
        self.patches = Conv.load(patches, 3, config.embed_dim, config.patch_size, config.patch_size)
        self.patch_norm = LayerNorm(weights / "embeddings.norm", config.embed_dim)
        self.stages = nnx.List([SwinStage(layers / (s - 1) / "blocks", config, s) for s in stages])
        self.mergings = nnx.List(
            [PatchMerging(layers / (s - 1) / "downsample", config.width(s)) for s in stages[:-1]]
        )
        self.out_indices = config.out_indices
        self.out_norms = nnx.List(
            [
                LayerNorm(weights / f"hidden_states_norms.stage{s}", config.width(s))
                for s in config.out_indices
            ]
        )

    def __call__(self, image: FeatureMap) -> list[FeatureMap]:
        x = self.patch_norm(self.patches(_pad_to_multiple(image, self.patches.stride)))
        maps = [self.stages[0](x)]
        for merging, stage in zip(self.mergings, self.stages[1:], strict=True):
            maps.append(stage(merging(maps[-1])))
        return [norm(maps[s - 1]) for s, norm in zip(self.out_indices, self.out_norms, strict=True)]
