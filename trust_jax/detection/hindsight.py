"""A track's box, confidence and class in each frame of a window, given its past and its future."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.detection import boxes
from trust_jax.detection.evidence import (
    FULL_AGREEMENT,
    fading,
    logit_moments,
    logit_spread,
    to_logit,
)
from trust_jax.filters.arrays import TINY, to_simplex
from trust_jax.filters.motion_bank import measurement_noise
from trust_jax.filters.motion_smoother import smooth_motion
from trust_jax.filters.running import two_sided_mean, two_sided_sum
from trust_jax.types import Trace

PerTrack = Float[Array, "frames tracks"]

_LOGIT_SECONDS, _AGREEMENT_SECONDS, _CLASS_SECONDS = 0.5, 0.35, 2.0
_RISE_WEIGHT = 0.15
_REACH_SECONDS = 0.6  # How far a track extends beyond its first and last boxes.
_MAX_REACH_SECONDS = 1.2

# Doubts, in units of the spread of the logits.
_DISAGREEMENT_DOUBT = 3.0
_SPARSITY_DOUBT = 0.2
_GAP_DOUBT = 2.0  # Per second from the nearest box.
_EXTENSION_DOUBT = 0.7
_OUTSIDE_DOUBT = 2.5


class Sightings(NamedTuple):
    """What the detector gave each track; the score is 0 where it gave nothing."""

    boxes: Float[Array, "frames tracks 4"]
    scores: PerTrack
    class_probs: Float[Array, "frames tracks classes"]


@jax.jit
def reconsider(tracks: Sightings, frames: Trace, spread: Float[Array, ""]) -> Sightings:
    """Returns the smoothed tracks, with a score also where a gap is worth filling."""
    seen, times = tracks.scores > 0, jnp.cumsum(frames.interval)
    placed, left_out = _smooth_boxes(tracks, frames, times)
    visible = boxes.clip(placed, frames.image_size[:, None])
    inside = boxes.share_inside(placed, frames.image_size[:, None])

    # Sure sightings say more about the object than dim ones, which mostly say that it was hidden.
    logits = to_logit(tracks.scores)
    sureness = tracks.scores / (tracks.scores.max(axis=0) + TINY)
    logit = two_sided_mean(logits, sureness, times, _LOGIT_SECONDS).mean
    logit += _RISE_WEIGHT * seen * jnp.maximum(logits - logit, 0)

    support = two_sided_mean(seen, frames.observed[:, None], times, _AGREEMENT_SECONDS).mean
    has_others = seen & (seen.sum(axis=0) > 1)
    overlap = two_sided_mean(
        boxes.iou(left_out, tracks.boxes), has_others, times, _AGREEMENT_SECONDS
    )
    agreement = overlap.add(support, 0.5, 1).mean
    before, after = _missed_for(seen, frames.observed, times)
    gap, one_sided = jnp.minimum(before, after), jnp.isinf(before + after)
    unseen = (
        _GAP_DOUBT * gap
        + _EXTENSION_DOUBT * (one_sided & (gap > 0))
        + _OUTSIDE_DOUBT * (1 - inside)
    )
    doubt = _DISAGREEMENT_DOUBT * jnp.maximum(FULL_AGREEMENT - agreement, 0) + _SPARSITY_DOUBT * (
        1 - support
    )
    doubt += jnp.where(seen, 0, unseen)

    shot = jnp.cumsum(frames.cut)[:, None]
    in_its_shot = (shot <= jnp.max(seen * shot, axis=0)) & (
        shot >= jnp.min(jnp.where(seen, shot, jnp.inf), axis=0)
    )
    # `gap` leaves out skipped frames, but nothing is extrapolated far into those either.
    elapsed = jnp.minimum(*_missed_for(seen, jnp.ones_like(frames.observed), times))
    filled = in_its_shot & (inside > 0) & (~one_sided | (elapsed <= _MAX_REACH_SECONDS))
    scores = jnp.where(seen | filled, jax.nn.sigmoid(logit - spread * doubt), 0)
    scores *= jnp.where(one_sided, fading(gap, _REACH_SECONDS), 1)
    votes = two_sided_sum(tracks.scores[..., None] ** 2 * tracks.class_probs, times, _CLASS_SECONDS)
    shown = jnp.where((inside > 0)[..., None], visible, tracks.boxes)
    return Sightings(shown, scores, to_simplex(votes))


@jax.jit
def spread_of(scores: PerTrack) -> Float[Array, ""]:
    """The unit of doubt for a whole window."""
    return logit_spread(logit_moments(scores.ravel()))


def _smooth_boxes(
    tracks: Sightings, frames: Trace, times: Float[Array, " frames"]
) -> tuple[boxes.Boxes, boxes.Boxes]:
    """Smooths with the camera's shake taken out, and puts it back."""
    shake = jnp.tile(jnp.cumsum(frames.camera_shift, axis=0), 2)[:, None]
    usual = two_sided_mean(tracks.scores, tracks.scores > 0, times, 0.5).mean
    noise = measurement_noise(tracks.scores, usual)
    measured = boxes.to_coordinates(tracks.boxes - shake)
    path, left_out = smooth_motion(measured, noise, tracks.scores, frames.interval)
    return boxes.from_coordinates(path) + shake, boxes.from_coordinates(left_out) + shake


def _missed_for(
    seen: Bool[Array, "frames tracks"], observed: Bool[Array, " frames"], times: Array
) -> tuple[PerTrack, PerTrack]:
    """Seconds of misses back to each track's last box, and on to its next; infinite without one.

    Frames that the detector skipped are no misses.
    """

    def looking(sign: int) -> PerTrack:
        def latest(mask: Array) -> Array:
            stamps = jnp.where(mask, sign * times[:, None], -jnp.inf)
            return jax.lax.cummax(stamps, reverse=sign < 0)

        sighting = latest(seen)
        return jnp.where(jnp.isinf(sighting), jnp.inf, latest(observed[:, None]) - sighting)

    return looking(1), looking(-1)
