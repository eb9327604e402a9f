"""Test-time augmentation: the versions of a picture that a network is shown."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from trust_jax.models.segformer.operations import depthwise
from trust_jax.models.segformer.resampling import resize_pixels
from trust_jax.models.segmenter import SegmenterSpec

Pixels = UInt8[Array, "batch height width 3"]
Images = Float[Array, "batch height width 3"]
"""Normalised, as the network takes them."""

_MAX_ROTATION = jnp.pi / 12


class Views(NamedTuple):
    """Multiples of the network's size, starting with 1, and whether each is also mirrored."""

    scales: tuple[float, ...]
    mirrored: bool

    @property
    def total(self) -> int:
        return len(self.scales) * (1 + self.mirrored)


VIEWS = {
    "one": Views((1,), mirrored=False),
    "two": Views((1,), mirrored=True),
    "four": Views((1, 1.5), mirrored=True),
    "six": Views((1, 0.5, 2), mirrored=True),
    "fourteen": Views((1, 0.5, 0.75, 1.25, 1.5, 1.75, 2), mirrored=True),
}


def scaled(pixels: Pixels, spec: SegmenterSpec, views: Views) -> tuple[Pixels, ...]:
    """Resizes pictures to each scale, always from the original."""

    def shape(scale: float) -> tuple[int, int]:
        height, width = (max(round(side * scale), spec.config.min_side) for side in spec.shape)
        return height, width

    return tuple(resize_pixels(pixels, shape(s), spec.preprocessor.resample) for s in views.scales)


def distorted(images: Images, key: PRNGKeyArray) -> Images:
    """Returns a blurred copy of each image, turned by a random angle, for AugBN."""
    _, height, width, _ = images.shape
    binomial = jnp.array([0.25, 0.5, 0.25])
    blur = jnp.outer(binomial, binomial)[..., None]
    centre = jnp.array([height - 1, width - 1])[:, None, None] / 2
    y, x = jnp.indices((height, width)) - centre

    def distort(image: Array, angle: Array) -> Array:
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        where = list(jnp.stack([cos * y - sin * x, sin * y + cos * x]) + centre)
        turn = jax.vmap(lambda plane: map_coordinates(plane, where, 1, "nearest"), 2, 2)
        return turn(depthwise(image, blur, jnp.zeros(3)))

    angles = jax.random.uniform(key, (len(images),), minval=-_MAX_ROTATION, maxval=_MAX_ROTATION)
    return jax.vmap(distort)(images, angles)
