"""Box geometry. Boxes are x0, y0, x1, y1.

Functions of `Any` take JAX or NumPy arrays, and leave the latter on the host.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from trust_jax.filters.arrays import TINY

Boxes = Float[Array, "*boxes 4"]


def sizes(boxes: Boxes) -> Float[Array, "*boxes 2"]:
    """Width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Boxes) -> Float[Array, "*boxes 2"]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def from_centres(centre: Float[Array, "*boxes 2"], size: Float[Array, "*boxes 2"]) -> Boxes:
    return jnp.concatenate([centre - size / 2, centre + size / 2], axis=-1)


def area(boxes: Boxes) -> Float[Array, " *boxes"]:
    """Width times height."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def iou(a: Any, b: Any) -> Any:
    """Intersection over union of broadcast pairs of boxes; 0 when both are empty."""
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared + TINY)


def intersection(a: Any, b: Any) -> Any:
    """The area that broadcast pairs of boxes share."""
    where = a.__array_namespace__().where  # On a CPU it beats minimum, which must look for NaN.

    def overlap(axis: int) -> Any:
        low_a, high_a, low_b, high_b = (x[..., i] for x in (a, b) for i in (axis, axis + 2))
        length = where(high_a < high_b, high_a, high_b) - where(low_a > low_b, low_a, low_b)
        return where(length > 0, length, 0)

    return overlap(0) * overlap(1)


def hull(boxes: Any) -> Any:
    """The least box that holds all of [n, 4] `boxes`."""
    return boxes.__array_namespace__().concat([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def clip_to(boxes: Any, bounds: Any) -> Any:
    """Keeps `boxes` within other boxes."""
    tile = boxes.__array_namespace__().tile
    return boxes.clip(tile(bounds[..., :2], 2), tile(bounds[..., 2:], 2))


def clip(boxes: Boxes, image_size: Float[Array, "*#boxes 2"]) -> Boxes:
    return jnp.clip(boxes, 0, jnp.concatenate([image_size, image_size], axis=-1))


def to_coordinates(boxes: Float[Array, "*frames n 4"]) -> Float[Array, "*frames 4 n"]:
    """The centre and the logarithm of the size, as `MultipleModel` filters them."""
    log_sizes = jnp.log(jnp.maximum(sizes(boxes), 1e-3))
    return jnp.concatenate([centres(boxes), log_sizes], axis=-1).mT


def from_coordinates(coordinates: Any) -> Any:
    """Undoes `to_coordinates`."""
    xp, centre = coordinates.__array_namespace__(), coordinates.mT[..., :2]
    half = xp.exp(coordinates.mT[..., 2:].clip(-7, 14)) / 2  # A long prediction may run anywhere.
    return xp.concat([centre - half, centre + half], axis=-1)


def share_inside(boxes: Boxes, image_size: Float[Array, "*#boxes 2"]) -> Float[Array, " *boxes"]:
    return area(clip(boxes, image_size)) / (area(boxes) + TINY)
