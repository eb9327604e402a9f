"""Camera motion compensation and cut detection, from the boxes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.detection import boxes
from trust_jax.filters.arrays import TINY, select
from trust_jax.types import PixelMotion

VOTERS = 12
"""How many of the best boxes and tracks vote on the camera's motion."""

FIRST_CONTINUITY = 0.5
"""Undecided: the second frame starts to tell a video from unrelated photographs."""

_PROPOSERS = 4  # Only the motions that this many boxes suggest are voted on.
_VOTE_RADIUS = 0.3  # Of a box's size.
_MAX_ZOOM = 4 / 3
_OUTLIER = 9.3  # In variances.
_SIGNIFICANCE = 1.7  # The James-Stein shrinkage, in variances of the mean.
_STILLNESS_PRIOR = 0.61  # The prior of no shift counts as this many boxes.
_CONTINUITY_RATE = 0.3


def coarse_motion(
    predicted: Float[Array, "voters 4"],
    predicted_valid: Bool[Array, " voters"],
    found: Float[Array, "voters 4"],
    found_valid: Bool[Array, " voters"],
    image_size: Float[Array, " 2"],
) -> tuple[Float[Array, ""], Float[Array, " 2"]]:
    """Returns a zoom and a shift too large for matching to bridge, if clearly more boxes agree.

    Every pairing of a box with a track proposes a pan, and a zoom about the image's centre.
    """
    start, end = (boxes.centres(each) - image_size / 2 for each in (predicted, found))
    box, track = jnp.indices((len(found), len(predicted))).reshape(2, -1)
    size = boxes.sizes(found)[box] + TINY
    alike = jnp.abs(jnp.log(boxes.sizes(predicted)[track] / size)) < jnp.log(_MAX_ZOOM)
    voting = alike.all(axis=-1) & found_valid[box] & predicted_valid[track]

    def support(zoom: Float[Array, " n"], pan: Float[Array, "n 2"]) -> Float[Array, " n"]:
        distance = sum(
            ((zoom[:, None] * start[track, i] + pan[:, i, None] - end[box, i]) / size[:, i]) ** 2
            for i in range(2)
        )
        return jnp.sum(voting * jnp.maximum(1 - distance / _VOTE_RADIUS**2, 0), axis=-1)

    still = jnp.ones(1, start.dtype), jnp.zeros((1, 2), start.dtype)
    needed = jnp.maximum(1.5 * support(*still) + 1, 2)

    def vote() -> tuple[Float[Array, " 1"], Float[Array, "1 2"]]:
        pans = (end[:_PROPOSERS, None] - start).reshape(-1, 2)
        zooms = jnp.sum(end[:_PROPOSERS, None] * start, -1) / (jnp.sum(start**2, -1) + TINY)
        zooms = jnp.clip(zooms.ravel(), 1 / _MAX_ZOOM, _MAX_ZOOM)
        zoom = jnp.pad(zooms, (len(pans), 0), constant_values=1)
        pan = jnp.pad(pans, ((0, len(zooms)), (0, 0)))
        votes = support(zoom, pan)
        best = jnp.argmax(votes, keepdims=True)
        return select(votes[best] > needed, (zoom[best], pan[best]), still)

    # On most frames so many boxes are where they were expected that no proposal could win.
    is_open = needed[0] < jnp.minimum(predicted_valid.sum(), found_valid.sum())
    [zoom], [pan] = jax.lax.cond(is_open, vote, lambda: still)
    return zoom, pan + (1 - zoom) * image_size / 2


def fine_shift(
    predicted: Float[Array, "voters 4"],
    variance: Float[Array, "voters 2"],
    settled: Bool[Array, " voters"],
    found: Float[Array, "candidates 4"],
    strength: Float[Array, " candidates"],
) -> Float[Array, " 2"]:
    """The error that the tracks share, each to its nearest box: a robust mean, shrunk to zero."""
    fit = boxes.iou(predicted[:, None], found) * strength
    votes = settled * fit.max(axis=1)
    errors = boxes.centres(found[fit.argmax(axis=1)]) - boxes.centres(predicted)
    weights = votes[:, None] / (variance * boxes.sizes(predicted) ** 2 + errors**2 / _OUTLIER)
    weights /= weights.sum(axis=0) + TINY
    shared = jnp.sum(weights * errors, axis=0)
    scatter = jnp.sum((weights * (errors - shared)) ** 2, axis=0)
    shared *= jnp.maximum(1 - _SIGNIFICANCE * scatter / (shared**2 + TINY), 0)
    return shared * jnp.maximum(votes.sum() - 1, 0) / (votes.sum() + _STILLNESS_PRIOR)


class Cut(NamedTuple):
    """Whether a frame starts a new shot.

    Attributes:
        possible: Most objects vanished or are new, as at a cut, a blackout or a fade.
        certain: Both happened, the pixels show it, or the stream is of unrelated photographs.
        continuity: The running share of objects that carry on from one frame to the next.
    """

    possible: Bool[Array, ""]
    certain: Bool[Array, ""]
    continuity: Float[Array, ""]


def detect_cut(
    continuity: Float[Array, ""],
    expected: Bool[Array, " tracks"],
    continued: Bool[Array, " tracks"],
    confident: Bool[Array, " candidates"],
    known: Bool[Array, " candidates"],
    pixels: PixelMotion | None,
) -> Cut:
    """Judges by how many `expected` tracks `continued`, and `confident` boxes were `known`."""
    counts = jnp.stack([expected.sum(), confident.sum()])
    kept = jnp.stack([jnp.sum(expected & continued), jnp.sum(confident & known)])
    replaced, comparable = jnp.where(3 * kept <= counts, counts, 0), counts.all()
    share = kept.sum() / jnp.maximum(counts.sum(), 1)
    continuity += comparable * _CONTINUITY_RATE * (share - continuity)
    certain = (replaced.all() & (replaced.sum() >= 4)) | (comparable & (continuity < 0.5))
    certain |= pixels.cut if pixels else False
    return Cut(certain | replaced.all() | (replaced.sum() >= 3), certain, continuity)
