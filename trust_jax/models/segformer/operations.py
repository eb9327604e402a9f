"""Attention, convolution, softmax and resizing, where JAX's own are slow or round otherwise."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float, Int, UInt8
from PIL.Image import Resampling

from trust_jax.chunks import map_chunks
from trust_jax.models.layers import FeatureMap, take_rows

Logits = Float[Array, "*batch classes rows columns"]
"""Classes come first, so that softmaxes and resizes vectorise over pixels."""
PerPixel = Float[Array, "batch rows columns"]
_Kernel = Float[Array, "3 3 channels"]
_Bias = Float[Array, " channels"]
_Heads = Float[Array, "tokens heads depth"]

CLASS_AXIS = 1
_QUERIES_AT_ONCE = 2048
_WEIGHTS_AT_ONCE = 2**20  # In the backward pass, which cannot avoid storing them.
_WEIGHTS_ON_AN_ACCELERATOR = 2**27  # 512 MiB. All those of a 4096x2048 view would take 16 GiB.
_FRACTION_BITS = 22  # Of Pillow's fixed-point weights.
_BAND = 24  # Rows of the mask at a time.


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def unfused(function: Callable[..., Array], *arrays: Array) -> Array:
    """Returns `function(*arrays)`, which a CPU compiles apart from what comes before and after.

    A fused loop that also looks up a layer's weights or an image's rows is not vectorised, and is
    about seven times slower. `lax.optimization_barrier` does not stop a CPU from fusing.
    """
    result = jax.jit(function)(*arrays)
    return set_xla_metadata(result, inlineable="false") if _is_cpu() else result


def stored(x: Array) -> Array:
    """XLA's GPU compiler can fail to tile a product that it has fused with a change of shape."""
    return x if _is_cpu() else lax.optimization_barrier(x)


@jax.custom_vjp
def attend(query: _Heads, key: _Heads, value: _Heads) -> _Heads:
    """Scaled dot-product attention. A CPU takes as many queries at once as fit its cache."""
    if _is_cpu():
        return map_chunks(_mixer(key, value), query, chunk_size=_QUERIES_AT_ONCE)
    return _attend_in_bounded_memory(query, key, value)


def _mixer(key: _Heads, value: _Heads) -> Callable[[_Heads], _Heads]:
    key, value = key.transpose(1, 2, 0) * key.shape[-1] ** -0.5, value.swapaxes(0, 1)
    return lambda query: (jax.nn.softmax(query.swapaxes(0, 1) @ key) @ value).swapaxes(0, 1)


def _attend_in_bounded_memory(query: _Heads, key: _Heads, value: _Heads) -> _Heads:
    """The same without `map_chunks`, whose gradient would copy all queries for each chunk."""
    mix, (count, heads, depth) = _mixer(key, value), query.shape
    at_once = _WEIGHTS_AT_ONCE if _is_cpu() else _WEIGHTS_ON_AN_ACCELERATOR
    if (chunks := math.ceil(count * heads * len(key) / at_once)) == 1:
        return mix(query)
    query = jnp.pad(query, ((0, -count % chunks), (0, 0), (0, 0))).reshape(chunks, -1, heads, depth)
    return lax.map(jax.checkpoint(mix, prevent_cse=False), query).reshape(-1, heads, depth)[:count]


attend.defvjp(
    lambda *inputs: (attend(*inputs), inputs),
    lambda inputs, cotangent: jax.vjp(_attend_in_bounded_memory, *inputs)[1](cotangent),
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
    """A CPU adds row by row, in cache, many times quicker than it does nine reductions."""
    height, width, channels = x.shape
    padded = _pad(x)
    if not _is_cpu():  # There, each row would launch kernels of its own.
        shifted = (padded[i : i + height, j : j + width] for i, j in np.ndindex(3, 3))
        return jnp.stack([(each * cotangent).sum((0, 1)) for each in shifted]).reshape(3, 3, -1)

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
    if not _is_cpu():
        rows = jnp.moveaxis(x, -2, 0)
        mixed = stored(matrix @ stored(rows.reshape(len(rows), -1)))
        return jnp.moveaxis(mixed.reshape(-1, *rows.shape[1:]), 0, -2)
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
    down, across = map(interpolation, maps.shape[-2:], shape, strict=True)
    return mix_rows(down, maps @ across.T)


def class_sum(values: Logits) -> PerPixel:
    """Sums by a matrix product: on a CPU, XLA's reduction over this axis is 50 times slower."""
    batch, classes, *grid = values.shape
    ones, columns = jnp.ones((batch, 1, classes), values.dtype), values.reshape(batch, classes, -1)
    return jnp.matmul(ones, columns, precision="highest").reshape(batch, *grid)


def softmax(logits: Logits) -> Logits:
    """For targets and predictions. Differentiate `log_softmax` instead."""
    shares = jnp.exp(_below_top(logits))
    return shares / class_sum(shares)[:, None]


def confidence(logits: Logits) -> PerPixel:
    """The probability of the likeliest class."""
    return 1 / class_sum(jnp.exp(_below_top(logits)))


@jax.custom_vjp
def log_softmax(logits: Logits) -> Logits:
    return _below_top(logits) + jnp.log(confidence(logits))[:, None]


log_softmax.defvjp(
    lambda logits: (log_softmax(logits),) * 2,
    lambda log_probs, cotangent: (cotangent - jnp.exp(log_probs) * class_sum(cotangent)[:, None],),
)


def _below_top(logits: Logits) -> Logits:
    top = lax.reduce(logits, -jnp.inf, lambda a, b: jnp.where(a > b, a, b), [CLASS_AXIS])
    return logits - top[:, None]


def _cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))


FILTERS = {Resampling.BILINEAR: (1, lambda x: 1 - x), Resampling.BICUBIC: (2, _cubic)}
"""The radius of each supported filter, and its value within that distance."""


def resize_pixels(
    pixels: UInt8[Array, "*batch rows columns 3"], shape: tuple[int, int], resample: Resampling
) -> UInt8[Array, "*batch height width 3"]:
    """Resizes exactly as Pillow does, with its antialiasing and fixed-point rounding."""
    for axis, outputs in ((-2, shape[1]), (-3, shape[0])):
        if pixels.shape[axis] != outputs:
            indices, weights = _taps(pixels.shape[axis], outputs, resample)
            lines = jnp.moveaxis(pixels, axis, 0)
            weights = weights.reshape(*weights.shape, *[1] * (lines.ndim - 1))
            terms = (lines[i].astype(jnp.int32) * w for i, w in zip(indices, weights, strict=True))
            total = sum(terms, jnp.int32(1 << (_FRACTION_BITS - 1))) >> _FRACTION_BITS
            pixels = jnp.moveaxis(total.clip(0, 255).astype(jnp.uint8), 0, axis)
    return pixels


def _taps(
    inputs: int, outputs: int, resample: Resampling
) -> tuple[Int[np.ndarray, "taps outputs"], Int[np.ndarray, "taps outputs"]]:
    radius, value = FILTERS[resample]
    stretch = max(inputs / outputs, 1)
    centres = (np.arange(outputs) + 0.5) * inputs / outputs
    first = np.floor(centres - radius * stretch + 0.5).astype(int)
    indices = first + np.arange(math.ceil(2 * radius * stretch))[:, None]
    distances = np.abs(indices + 0.5 - centres) / stretch
    weights = value(distances) * ((distances < radius) & (indices >= 0) & (indices < inputs))
    fixed = np.rint(weights / weights.sum(0) * 2**_FRACTION_BITS)
    return indices.clip(0, inputs - 1), fixed.astype(np.int32)


def best_classes(
    logits: Float[Array, "batch classes rows columns"], shape: tuple[int, int]
) -> tuple[Int[Array, "batch height width"], Float[Array, "batch height width"]]:
    """Returns the argmax of the resized logits and its probability.

    It takes a band of rows at a time, and never holds all logits at the image's size.
    """
    (batch, classes, rows, columns), (height, width) = logits.shape, shape
    down, across = interpolation(rows, height), interpolation(columns, width)
    down = np.pad(down, ((0, -height % _BAND), (0, 0))).reshape(-1, _BAND, rows)
    above = (down > 0).argmax(-1)
    taps = above, np.minimum(above + 1, rows - 1), np.take_along_axis(down, above[..., None], -1)
    lines = jnp.moveaxis(logits, 2, 0).reshape(-1, columns)
    widened = jnp.matmul(stored(lines), across.T, precision="highest").reshape(rows, -1)

    def band(taps: tuple[Array, ...]) -> tuple[Array, Array]:
        blended = unfused(_blend_rows, widened, *taps).reshape(-1, classes, 1, width)
        return blended.argmax(CLASS_AXIS), confidence(blended)

    mask, top = (x.reshape(-1, batch, width)[:height].swapaxes(0, 1) for x in lax.map(band, taps))
    return mask, top


def _blend_rows(table: Array, above: Array, below: Array, share: Array) -> Array:
    return share * take_rows(table, above) + (1 - share) * take_rows(table, below)
