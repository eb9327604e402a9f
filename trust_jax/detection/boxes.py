"""Box geometry. Boxes are x0, y0, x1, y1."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from trust_jax.filters.arrays import TINY

Boxes = Float[Array, "*boxes 4"]


def sizes(boxes: Boxes) -> Float[Array, "*boxes 2"]:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Boxes) -> Float[Array, "*boxes 2"]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def from_centres(centre: Float[Array, "*boxes 2"], size: Float[Array, "*boxes 2"]) -> Boxes:
    return jnp.concatenate([centre - size / 2, centre + size / 2], axis=-1)


def area(boxes: Boxes) -> Float[Array, " *boxes"]:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Boxes, b: Boxes) -> Float[Array, " *boxes"]:
    """The area shared by broadcast pairs of boxes."""
    width = jnp.minimum(a[..., 2], b[..., 2]) - jnp.maximum(a[..., 0], b[..., 0])
    height = jnp.minimum(a[..., 3], b[..., 3]) - jnp.maximum(a[..., 1], b[..., 1])
    return jnp.maximum(width, 0) * jnp.maximum(height, 0)


def iou(a: Boxes, b: Boxes) -> Float[Array, " *boxes"]:
    """Intersection over union of broadcast pairs of boxes; 0 when both are empty."""
    shared = intersection(a, b)
    return shared / jnp.maximum(area(a) + area(b) - shared, TINY)


def clip(boxes: Boxes, image_size: Float[Array, " 2"]) -> Boxes:
    return jnp.clip(boxes, 0, jnp.tile(image_size, 2))
