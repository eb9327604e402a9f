"""A track's box, score and class in each frame of a window, given its past and its future.

The equations are those of `plus.rescoring`, with means that run both ways in time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.detection import boxes
from trust_jax.detection.plus import rescoring as causal
from trust_jax.filters.arrays import TINY, to_simplex
from trust_jax.filters.multiple_model import PerTrack, measurement_noise, smooth_motion
from trust_jax.filters.running import two_sided_mean, two_sided_sum
from trust_jax.types import Trace

_LOGIT_SECONDS, _AGREEMENT_SECONDS, _CLASS_SECONDS = 0.5, 0.35, 2.0
_RISE_WEIGHT = 0.15
_REACH_SECONDS = 0.6  # How far a track extends beyond its first and last boxes,
_MAX_REACH_SECONDS = 1.2  # and how far when frames that the detector skipped count too.
_DISAGREEMENT_PENALTY = 3.0
_SPARSITY_PENALTY = 0.2  # Times the share of nearby frames in which the track was missed.
_GAP_PENALTY = 2.0  # Per second from the nearest box.
_EXTENSION_PENALTY = 0.7  # Before the first box and after the last.
_OUTSIDE_PENALTY = 2.5  # Times the share of a filled-in box that is outside the image.


class Paths(NamedTuple):
    """Tracks as columns over a window. The score is 0 where a track has no box."""

    boxes: Float[Array, "frames tracks 4"]
    scores: PerTrack
    class_probs: Float[Array, "frames tracks classes"]


@jax.jit
def rescore(tracks: Paths, frames: Trace) -> Paths:
    """Smooths the detector's boxes for some of a window's tracks, and fills their gaps."""
    seen, times = tracks.scores > 0, jnp.cumsum(frames.interval)
    placed, left_out = _smooth_boxes(tracks, frames, times)
    inside = boxes.share_inside(placed, frames.image_size[:, None])
    visible = boxes.clip(placed, frames.image_size[:, None])
    placed = jnp.where((inside > 0)[..., None], visible, tracks.boxes)

    # The mean is weighted by score, because a low score mostly says that the object was hidden.
    logits = causal.to_logit(tracks.scores)
    weights = tracks.scores / (tracks.scores.max(axis=0) + TINY)
    logit = two_sided_mean(logits, weights, times, _LOGIT_SECONDS).mean
    logit += _RISE_WEIGHT * seen * jnp.maximum(logits - logit, 0)

    support = two_sided_mean(seen, frames.observed[:, None], times, _AGREEMENT_SECONDS).mean
    overlap, has_others = boxes.iou(left_out, tracks.boxes), seen & (seen.sum(axis=0) > 1)
    agreement = two_sided_mean(overlap, has_others, times, _AGREEMENT_SECONDS)
    penalty = _DISAGREEMENT_PENALTY * causal.disagreement(agreement, prior=support)
    penalty += _SPARSITY_PENALTY * (1 - support)
    before, after = _missed_for(seen, frames.observed, times)
    gap, one_sided = jnp.minimum(before, after), jnp.isinf(before + after)
    unseen = _GAP_PENALTY * gap + _EXTENSION_PENALTY * (one_sided & (gap > 0))
    penalty += jnp.where(seen, 0, unseen + _OUTSIDE_PENALTY * (1 - inside))
    scores = causal.track_score(logit, penalty, causal.logit_moments(frames.scores.ravel()))
    scores *= jnp.where(one_sided, causal.fading(gap, _REACH_SECONDS), 1)

    shot = jnp.cumsum(frames.cut)[:, None]
    first, last = jnp.where(seen, shot, jnp.inf).min(axis=0), (seen * shot).max(axis=0)
    elapsed = jnp.minimum(*_missed_for(seen, jnp.ones_like(frames.observed), times))
    in_reach = ~one_sided | (elapsed <= _MAX_REACH_SECONDS)
    filled = (first <= shot) & (shot <= last) & (inside > 0) & in_reach
    votes = causal.class_votes(tracks.scores, tracks.class_probs)
    probs = to_simplex(two_sided_sum(votes, times, _CLASS_SECONDS))
    return Paths(placed, jnp.where(seen | filled, scores, 0), probs)


def _smooth_boxes(
    tracks: Paths, frames: Trace, times: Float[Array, " frames"]
) -> tuple[boxes.Boxes, boxes.Boxes]:
    """Returns the smoothed and the leave-one-out boxes, compensating for camera motion."""
    camera = jnp.tile(jnp.cumsum(frames.camera_shift, axis=0), 2)[:, None]
    usual = two_sided_mean(tracks.scores, tracks.scores > 0, times, 0.5).mean
    noise = measurement_noise(tracks.scores, usual)
    measured = boxes.to_coordinates(tracks.boxes - camera)
    path, left_out = smooth_motion(measured, noise, tracks.scores, frames.interval)
    return boxes.from_coordinates(path) + camera, boxes.from_coordinates(left_out) + camera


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

        last_box = latest(seen)
        return jnp.where(jnp.isinf(last_box), jnp.inf, latest(observed[:, None]) - last_box)

    return looking(1), looking(-1)
