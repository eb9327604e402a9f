"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016): a quarter of the multiplications.

Each 6x6 input tile d gives the 4x4 output tile A' [(G g G') * (B' d B)] A, for a kernel g.
Kronecker products make each two-sided transform one matrix product over flattened tiles.
"""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from trust_jax.chunks import map_chunks
from trust_jax.models.layers import FeatureMap, take_rows

_TILE, _PATCH = 4, 6
_CHUNK_ELEMENTS = 50_000  # Tiles times channels.


def _two_sided(matrix: list[list[float]]) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


_INPUT_TRANSFORM = _two_sided(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = _two_sided(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_OUTPUT_TRANSFORM = _two_sided(
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ]
)


class WinogradConv(nnx.Module):
    """A float32 3x3 convolution at stride 1, with one cell of zero padding."""

    def __init__(
        self, kernel: Float[np.ndarray, "outputs inputs 3 3"], bias: Float[np.ndarray, " outputs"]
    ) -> None:
        taps = kernel.reshape(*kernel.shape[:2], 9).T
        self.transformed_kernel = nnx.Param(np.tensordot(_KERNEL_TRANSFORM, taps, 1))
        self.bias = nnx.Param(bias)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return _convolve(x, self.transformed_kernel[...]) + self.bias[...]


def _convolve(x: FeatureMap, kernel: Float[Array, "36 inputs outputs"]) -> FeatureMap:
    rows, columns, channels = x.shape
    down, across = math.ceil(rows / _TILE), math.ceil(columns / _TILE)
    x = jnp.pad(x, ((1, down * _TILE - rows + 1), (1, across * _TILE - columns + 1), (0, 0)))
    dy, dx = np.indices((_PATCH, _PATCH)).reshape(2, -1, 1, 1)

    def convolve_tiles(tops: Array) -> Float[Array, "tile_rows 4 columns outputs"]:
        cells = (tops[:, None] + dy) * x.shape[1] + np.arange(across) * _TILE + dx
        patches = take_rows(x.reshape(-1, channels), cells.reshape(_PATCH**2, -1))
        products = jnp.tensordot(_INPUT_TRANSFORM, patches, 1) @ kernel
        tiles = jnp.tensordot(_OUTPUT_TRANSFORM, products, 1)
        tiles = tiles.reshape(_TILE, _TILE, len(tops), across, -1).transpose(2, 0, 3, 1, 4)
        return tiles.reshape(len(tops), _TILE, across * _TILE, -1)

    chunk_size = max(1, _CHUNK_ELEMENTS // (across * channels))
    y = map_chunks(convolve_tiles, jnp.arange(down) * _TILE, chunk_size=chunk_size)
    return y.reshape(down * _TILE, across * _TILE, -1)[:rows, :columns]
