"""Resizing at the picture's own size, on the device: pixels on the way in, masks on the way out."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8
from PIL.Image import Resampling

from trust_jax.models.layers import take_rows
from trust_jax.models.segformer.operations import interpolation, unfused
from trust_jax.models.segformer.probabilities import CLASS_AXIS, confidence

_FRACTION_BITS = 22  # Pillow's.
_BAND = 24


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

    It takes a band of rows at a time, and never holds all logits at the picture's size.
    """
    (batch, classes, rows, columns), (height, width) = logits.shape, shape
    down, across = interpolation(rows, height), interpolation(columns, width)
    down = np.pad(down, ((0, -height % _BAND), (0, 0))).reshape(-1, _BAND, rows)
    above = (down > 0).argmax(-1)
    taps = above, np.minimum(above + 1, rows - 1), np.take_along_axis(down, above[..., None], -1)
    lines = jnp.moveaxis(logits, 2, 0).reshape(-1, columns)
    widened = jnp.matmul(lines, across.T, precision="highest").reshape(rows, -1)

    def band(taps: tuple[Array, ...]) -> tuple[Array, Array]:
        blended = unfused(_blend_rows, widened, *taps).reshape(-1, classes, 1, width)
        return blended.argmax(CLASS_AXIS), confidence(blended)

    mask, top = (x.reshape(-1, batch, width)[:height].swapaxes(0, 1) for x in lax.map(band, taps))
    return mask, top


def _blend_rows(table: Array, above: Array, below: Array, share: Array) -> Array:
    return share * take_rows(table, above) + (1 - share) * take_rows(table, below)
