"""Resizing at the picture's own size, on the device: pixels on the way in, masks on the way out."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8
from PIL.Image import Resampling

from trust_jax.models.segformer.operations import interpolation

_FRACTION_BITS = 22  # Pillow's.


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
    logits: Float[Array, "*batch classes rows columns"], shape: tuple[int, int]
) -> tuple[Int[Array, "*batch height width"], Float[Array, "*batch height width"]]:
    """Returns the argmax of the resized logits and its probability.

    It takes a class at a time, so that memory does not grow with their number.
    """
    rows, columns = logits.shape[-2:]
    down = interpolation(rows, shape[0])
    above = (down > 0).argmax(1)
    below, share = np.minimum(above + 1, rows - 1), down[np.arange(shape[0]), above, None]
    with jax.default_matmul_precision("highest"):
        widened = jnp.moveaxis(logits, -3, 0) @ interpolation(columns, shape[1]).T

    def resized(label: Array | int) -> Array:
        return share * widened[label][..., above, :] + (1 - share) * widened[label][..., below, :]

    def compare(label: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        top, mask = best
        return jnp.maximum(top, resized(label)), jnp.where(resized(label) > top, label, mask)

    first = resized(0)
    top, mask = lax.fori_loop(1, len(widened), compare, (first, jnp.zeros(first.shape, jnp.int32)))
    total = lax.fori_loop(
        0, len(widened), lambda label, total: total + jnp.exp(resized(label) - top), 0 * top
    )
    return mask, 1 / total
