"""Camera motion compensation and cut detection, from the boxes alone."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.detection import boxes
from trust_jax.filters.arrays import TINY

VOTERS = 12
"""How many of the best boxes and tracks vote on the coarse shift."""

_PROPOSERS = 4  # Only the shifts of this many boxes are voted on.
_VOTE_RADIUS = 0.3  # Of a box's size.
_OUTLIER_DISTANCE = 0.05  # Squared, of a box's size.
_BOX_NOISE = 0.03  # Of its size. Without it, the mean of one box would have no variance.
_SIGNIFICANCE = 3  # The James-Stein shrinkage, in variances of the mean.
_STILLNESS_PRIOR = 2  # The prior of no shift counts as this many boxes.


def coarse_shift(
    predicted: Float[Array, "voters 4"],
    predicted_valid: Bool[Array, " voters"],
    found: Float[Array, "voters 4"],
    found_valid: Bool[Array, " voters"],
) -> Float[Array, " 2"]:
    """Finds a shift too large for matching to bridge; zero unless clearly more boxes agree on it.

    Every pairing of a box with a track of its size suggests a shift, and votes for those near it.
    """
    size = boxes.sizes(found)[:, None] + TINY
    ratios = boxes.sizes(predicted) / size
    alike = jnp.all((ratios > 0.75) & (ratios < 1 / 0.75), axis=-1)
    voting = alike & found_valid[:, None] & predicted_valid
    shifts = boxes.centres(found)[:, None] - boxes.centres(predicted)

    proposals = jnp.concatenate([jnp.zeros((1, 2)), shifts[:_PROPOSERS].reshape(-1, 2)])
    radius = jnp.broadcast_to(_VOTE_RADIUS * size, shifts.shape)
    distance = sum(
        ((shifts[..., axis].ravel() - proposals[:, axis, None]) / radius[..., axis].ravel()) ** 2
        for axis in range(2)
    )
    support = jnp.sum(voting.ravel() * jnp.maximum(1 - distance, 0), axis=-1)
    best = jnp.argmax(support)
    return jnp.where(support[best] > 2 * support[0] + 1.5, proposals[best], 0)


def fine_shift(
    predicted: Float[Array, "tracks 4"],
    measured: Float[Array, "tracks 4"],
    weights: Float[Array, " tracks"],
) -> Float[Array, " 2"]:
    """The part of the matched tracks' errors that they share: a robust mean, shrunk to zero.

    It is exactly zero unless it stands out from their scatter, so a steady camera adds no noise.
    """
    size = boxes.sizes(predicted)
    errors = boxes.centres(measured) - boxes.centres(predicted)
    weights /= 1 + jnp.sum((errors / size) ** 2, axis=-1) / _OUTLIER_DISTANCE
    precise = weights[:, None] / size  # Small boxes are placed to fewer pixels.
    total = precise.sum(axis=0) + TINY
    shared = jnp.sum(precise * errors, axis=0) / total
    scatter = (precise * (errors - shared)) ** 2 + (weights[:, None] * _BOX_NOISE) ** 2
    variance = jnp.sum(scatter / total**2)
    shared *= jnp.maximum(1 - _SIGNIFICANCE * variance / (jnp.sum(shared**2) + TINY), 0)
    return shared * weights.sum() / (weights.sum() + _STILLNESS_PRIOR)


def detect_cut(
    expected: Bool[Array, " tracks"],
    continued: Bool[Array, " tracks"],
    confident: Bool[Array, " candidates"],
    known: Bool[Array, " candidates"],
) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Returns whether the frame may start a new shot, and whether it certainly does.

    At a cut, under a quarter of the `expected` tracks are `continued`, and under a quarter of the
    `confident` boxes are `known`. A blackout or a fade shows only one of the two signs.
    """

    def replaced(objects: Array, matched: Array) -> Array:
        return jnp.where(4 * jnp.sum(objects & matched) < objects.sum(), objects.sum(), 0)

    lost, new = replaced(expected, continued), replaced(confident, known)
    both = (lost > 0) & (new > 0)
    return both | (lost + new >= 3), both & (lost + new >= 4)
