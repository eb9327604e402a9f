"""The operations whose stock forms are slow, above all backwards."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float

from trust_jax.filters.chunks import map_chunks
from trust_jax.models.layers import FeatureMap

_Kernel = Float[Array, "3 3 channels"]
_Bias = Float[Array, " channels"]
_Heads = Float[Array, "tokens heads depth"]

_QUERIES_AT_ONCE = 2048
_WEIGHTS_AT_ONCE = 2**20  # In the backward pass, which cannot avoid storing them.


def unfused(function: Callable[..., Array], *arrays: Array) -> Array:
    """Returns `function(*arrays)`, which a CPU compiles apart from what comes before and after.

    A fused loop that also looks up a layer's weights or a picture's rows is not vectorised, and is
    about seven times slower. `lax.optimization_barrier` does not stop a CPU from fusing.
    """
    result = jax.jit(function)(*arrays)
    is_cpu = jax.default_backend() == "cpu"
    return set_xla_metadata(result, inlineable="false") if is_cpu else result


@jax.custom_vjp
def attend(query: _Heads, key: _Heads, value: _Heads) -> _Heads:
    """Scaled dot-product attention. A CPU takes as many queries at once as fit its cache."""
    return map_chunks(_mixer(key, value), query, chunk_size=_QUERIES_AT_ONCE)


def _mixer(key: _Heads, value: _Heads) -> Callable[[_Heads], _Heads]:
    key, value = key.transpose(1, 2, 0) * key.shape[-1] ** -0.5, value.swapaxes(0, 1)
    return lambda query: (jax.nn.softmax(query.swapaxes(0, 1) @ key) @ value).swapaxes(0, 1)


def _attend_for_gradients(query: _Heads, key: _Heads, value: _Heads) -> _Heads:
    """The same without `map_chunks`, whose gradient would copy all queries for each chunk."""
    mix, (count, heads, depth) = _mixer(key, value), query.shape
    chunks = math.ceil(count * heads * len(key) / _WEIGHTS_AT_ONCE)
    if jax.default_backend() != "cpu" or chunks == 1:
        return mix(query)
    query = jnp.pad(query, ((0, -count % chunks), (0, 0), (0, 0))).reshape(chunks, -1, heads, depth)
    return lax.map(jax.checkpoint(mix, prevent_cse=False), query).reshape(-1, heads, depth)[:count]


attend.defvjp(
    lambda *inputs: (attend(*inputs), inputs),
    lambda inputs, cotangent: jax.vjp(_attend_for_gradients, *inputs)[1](cotangent),
)


@jax.custom_vjp
def depthwise(x: FeatureMap, kernel: _Kernel, bias: _Bias) -> FeatureMap:
    """A 3x3 convolution of each channel alone, zero-padded to keep the size."""
    return unfused(_shifted_products, _pad(x), kernel, bias)


def _depthwise_backward(
    inputs: tuple[FeatureMap, _Kernel], cotangent: FeatureMap
) -> tuple[FeatureMap, _Kernel, _Bias]:
    x, kernel = inputs
    backwards = depthwise(cotangent, kernel[::-1, ::-1], jnp.zeros_like(kernel[0, 0]))
    return backwards, _kernel_gradient(x, cotangent), cotangent.reshape(-1, x.shape[-1]).sum(0)


depthwise.defvjp(
    lambda x, kernel, bias: (depthwise(x, kernel, bias), (x, kernel)), _depthwise_backward
)


def _pad(x: FeatureMap) -> FeatureMap:
    return jnp.pad(x, ((1, 1), (1, 1), (0, 0)))


def _shifted_products(padded: FeatureMap, kernel: _Kernel, bias: _Bias) -> FeatureMap:
    height, width = padded.shape[0] - 2, padded.shape[1] - 2
    products = (padded[i : i + height, j : j + width] * kernel[i, j] for i, j in np.ndindex(3, 3))
    return functools.reduce(jnp.add, products) + bias


def _kernel_gradient(x: FeatureMap, cotangent: FeatureMap) -> _Kernel:
    """Accumulates row by row, in cache, which is many times quicker than nine reductions."""
    height, width, channels = x.shape
    padded = _pad(x)

    def add_row(row: Array, totals: list[Array]) -> list[Array]:
        rows = lax.dynamic_slice_in_dim(padded, row, 3)
        return [total + rows[:, j : j + width] * cotangent[row] for j, total in enumerate(totals)]

    totals = lax.fori_loop(0, height, add_row, [jnp.zeros((3, width, channels), x.dtype)] * 3)
    return jnp.stack([total.sum(1) for total in totals], 1)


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
