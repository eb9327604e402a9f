"""The operations whose stock forms are slow, above all backwards."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from trust_jax.models.layers import FeatureMap

_Kernel = Float[Array, "3 3 channels"]


def _shifted_products(x: FeatureMap, kernel: _Kernel) -> FeatureMap:
    height, width, _ = x.shape
    padded = _pad(x)
    products = (padded[i : i + height, j : j + width] * kernel[i, j] for i, j in np.ndindex(3, 3))
    return functools.reduce(jnp.add, products)


def _pad(x: FeatureMap) -> FeatureMap:
    return jnp.pad(x, ((1, 1), (1, 1), (0, 0)))


def _kernel_gradient(x: FeatureMap, cotangent: FeatureMap) -> _Kernel:
    """Accumulates row by row, in cache, which is many times quicker than nine reductions."""
    height, width, channels = x.shape
    padded = _pad(x)

    def add_row(row: Array, totals: list[Array]) -> list[Array]:
        rows = lax.dynamic_slice_in_dim(padded, row, 3)
        return [total + rows[:, j : j + width] * cotangent[row] for j, total in enumerate(totals)]

    totals = lax.fori_loop(0, height, add_row, [jnp.zeros((3, width, channels))] * 3)
    return jnp.stack([total.sum(1) for total in totals], 1)


@jax.custom_vjp
def depthwise(x: FeatureMap, kernel: _Kernel) -> FeatureMap:
    """A 3x3 convolution of each channel alone, zero-padded to keep the size."""
    return _shifted_products(x, kernel)


def _depthwise_backward(
    inputs: tuple[FeatureMap, _Kernel], cotangent: FeatureMap
) -> tuple[FeatureMap, _Kernel]:
    # Left to autodiff, whatever produced the cotangent would be fused into all nine shifts.
    x, kernel = inputs
    cotangent = lax.optimization_barrier(cotangent)
    return _shifted_products(cotangent, kernel[::-1, ::-1]), _kernel_gradient(x, cotangent)


depthwise.defvjp(lambda *inputs: (_shifted_products(*inputs), inputs), _depthwise_backward)


def interpolation(inputs: int, outputs: int) -> Float[np.ndarray, "outputs inputs"]:
    """The matrix of torch's linear interpolation: `align_corners=False`, no antialiasing."""
    centres = np.clip((np.arange(outputs) + 0.5) * inputs / outputs - 0.5, 0, inputs - 1)
    return np.maximum(1 - np.abs(centres[:, None] - np.arange(inputs)), 0).astype(np.float32)


@jax.custom_vjp
def mix_rows(
    matrix: Float[np.ndarray, "outputs inputs"], x: Float[Array, "*batch inputs columns"]
) -> Float[Array, "*batch outputs columns"]:
    """`matrix @ x` for a constant matrix. Autodiff's gradient would transpose the large array."""
    return jnp.broadcast_to(matrix, (*x.shape[:-2], *matrix.shape)) @ x


mix_rows.defvjp(
    lambda matrix, x: (mix_rows(matrix, x), matrix),
    lambda matrix, cotangent: (None, mix_rows(matrix.T, cotangent)),
)


def resize(
    maps: Float[Array, "*batch rows columns"], shape: tuple[int, ...]
) -> Float[Array, "*batch height width"]:
    """Bilinear resizing as two matrix products, so that its gradient needs no scatter."""
    if maps.shape[-2:] == shape:
        return maps
    down, across = map(interpolation, maps.shape[-2:], shape)
    return mix_rows(down, maps @ across.T)
