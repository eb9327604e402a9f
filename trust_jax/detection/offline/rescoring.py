"""A track's box, score and class in each frame of a window, given its past and its future.

The equations are those of `plus.rescoring`, with means that run both ways in time.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.detection import boxes
from trust_jax.detection.plus import flow
from trust_jax.detection.plus import scores as scale
from trust_jax.detection.plus.scores import Values
from trust_jax.filters.arrays import TINY, to_simplex
from trust_jax.filters.multiple_model import PerTrack, Steering, measurement_noise, smooth_motion
from trust_jax.filters.running import two_sided_mean, two_sided_sum
from trust_jax.types import Trace

MAX_REACH_SECONDS = 1.2
"""How far a track extends beyond its first and last boxes, into frames that were skipped."""

_REACH_SECONDS = 0.6  # How far it extends into frames in which it was missed.
_AGREEMENT_SECONDS, _LONG_SECONDS = 0.66, 3.8
_HISTORY_FACTOR = 0.65  # Of `history_seconds`, as the mean runs both ways.
_ALIKE_RATE = 10.0  # Passes a second. With fewer, neighbouring errors are less alike.
_FLOW_ROUNDS = 2  # The first path may miss its object at a turn, and so measure the wrong flow.
_SHOT_SECONDS = 50.0  # A cut counts as this long a wait, so that no mean reaches across it.


class Constants(NamedTuple):
    """What `experiments.plus.fit` searches."""

    long_weight: float = 0.27
    lift: float = 0.19
    full_agreement: float = 0.88
    sparsity_penalty: float = 0.71  # Times the share of nearby frames without a box.
    caution: float = 1.4  # Against agile motion models.


FITTED = Constants()


class Evidence(NamedTuple):
    """All that a track's score follows from, in each frame."""

    is_present: Bool[Array, " *n"]
    short_logit: Values
    long_logit: Values
    peak_logit: Values
    agreement: Values
    support: Values  # The share of nearby frames in which it has a box.
    spread: Values
    gap: Values  # Seconds of misses to its nearest box.
    is_extension: Bool[Array, " *n"]
    is_observed: Bool[Array, " *n"]  # Whether the detector saw the frame.


class Paths(NamedTuple):
    """Tracks as columns over a window. The score is 0 where a track has no box."""

    boxes: Float[Array, "frames tracks 4"]
    scores: PerTrack
    class_probs: Float[Array, "frames tracks classes"]


def camera(frames: Trace) -> tuple[Float[Array, "frames 4"], Float[Array, "frames 4"]]:
    """Returns the factor and the offset that take a box from the first frame's view to each's."""
    xp = frames.camera_zoom.__array_namespace__()
    zoom = xp.exp(xp.cumsum(frames.camera_zoom, axis=0).clip(-10, 10))
    return xp.tile(zoom, 2), xp.tile(zoom * xp.cumsum(frames.camera_shift / zoom, axis=0), 2)


@jax.jit
def rescore(
    tracks: Paths, frames: Trace, settings: dict[str, Array], moments: Array, constants: Constants
) -> tuple[Paths, Evidence]:
    """Smooths the detector's boxes for some of a window's tracks, and fills their gaps."""
    seen, shot = tracks.scores > 0, jnp.cumsum(frames.cut)
    times = jnp.cumsum(frames.interval) + _SHOT_SECONDS * shot
    before, after = _missed_for(seen, frames.observed, times)
    gap, one_sided = jnp.minimum(before, after), jnp.isinf(before + after)
    placed, left_out, is_held = _smooth_boxes(tracks, frames, times, gap, constants.caution)
    inside = boxes.share_inside(placed, frames.image_size[:, None])

    mirrored = None if frames.mirrored is None else frames.mirrored[:, None]
    votes = scale.class_votes(tracks.scores, tracks.class_probs, mirrored)
    probs = to_simplex(two_sided_sum(votes, times, settings["class_seconds"]))

    # The means are weighted by score, because a low score mostly says that the object was hidden.
    logits = scale.to_logit(tracks.scores)
    seconds = _HISTORY_FACTOR * settings["history_seconds"]
    short = two_sided_mean(logits, jnp.sqrt(tracks.scores), times, seconds).mean
    long = two_sided_mean(logits, tracks.scores**2, times, _LONG_SECONDS).mean
    faded = scale.PEAK_FADING * times[:, None]
    peak = jnp.maximum(
        jax.lax.cummax(logits + faded) - faded, jax.lax.cummax(logits - faded, reverse=True) + faded
    )

    support = two_sided_mean(seen, frames.observed[:, None], times, _AGREEMENT_SECONDS).mean
    overlap, has_others = boxes.iou(left_out, tracks.boxes), seen & (seen.sum(axis=0) > 1)
    agreement = two_sided_mean(overlap, has_others, times, _AGREEMENT_SECONDS).add(support, 0.5, 1)

    since, until = _missed_for(seen, jnp.ones_like(frames.observed), times)
    is_near = jnp.minimum(since, until) <= jnp.where(one_sided, MAX_REACH_SECONDS, _LONG_SECONDS)
    # As in the causal pass, the pixels may carry a box until the next pass or cut.
    is_carried = is_held & (before == 0) & (since < _SHOT_SECONDS)
    evidence = Evidence(
        is_present=seen | ((inside > 0) & (is_near | is_carried)),
        short_logit=short,
        long_logit=long,
        peak_logit=peak,
        agreement=agreement.mean,
        support=support,
        spread=scale.spread(moments)[probs.argmax(axis=-1)],
        gap=gap,
        is_extension=one_sided & (gap > 0),
        is_observed=jnp.broadcast_to(frames.observed[:, None], seen.shape),
    )
    named = (seen[..., None] & scale.top_class(tracks.class_probs)).any(axis=0)
    probs = scale.with_class_prior(probs, named, seen.sum(axis=0), moments)
    return Paths(placed, score(evidence, settings, constants), probs), evidence


def score(track: Evidence, settings: dict[str, Array], constants: Constants) -> Values:
    """Steps 4 and 5 of offline smoothing in docs/methods.md."""
    logit = track.short_logit + constants.long_weight * (track.long_logit - track.short_logit)
    logit = scale.lifted(logit, track.peak_logit, track.spread, constants.lift)
    disagreement = jnp.maximum(constants.full_agreement - track.agreement, 0)
    doubt = track.spread * settings["disagreement_penalty"] * disagreement

    penalty = constants.sparsity_penalty * (1 - track.support)
    penalty += settings["idle_penalty"] * track.gap
    scores = jax.nn.sigmoid(logit - doubt - track.spread * penalty)
    # Between passes, an erratic track's box is likely to be misplaced, so the doubt stays.
    scores = scale.ranked(scores, track.is_observed * doubt, settings["confident_score"])
    # Past a track's ends the detector saw nothing, so those boxes stay under the threshold.
    reach = settings["confident_score"] * scale.fading(track.gap, _REACH_SECONDS)
    return jnp.where(track.is_present, scores * jnp.where(track.is_extension, reach, 1), 0)


def _smooth_boxes(
    tracks: Paths, frames: Trace, times: Float[Array, " frames"], gap: PerTrack, caution: float
) -> tuple[boxes.Boxes, boxes.Boxes, Bool[Array, "frames tracks"]]:
    """Returns the smoothed and the leave-one-out boxes, and where the pixels hold on to them."""
    zoom, offset = (x[:, None] for x in camera(frames))
    usual = two_sided_mean(tracks.scores, tracks.scores > 0, times, 0.5).mean
    noise = measurement_noise(tracks.scores, usual)
    measured = boxes.to_coordinates((tracks.boxes - offset) / zoom)
    rate = frames.observed.sum() / (frames.interval.sum() + TINY)
    handicap = caution ** jnp.minimum(rate / _ALIKE_RATE, 1)

    def smoothed(steering: Steering | None) -> tuple[boxes.Boxes, boxes.Boxes]:
        paths = smooth_motion(measured, noise, tracks.scores, frames.interval, steering, handicap)
        path, left_out = (boxes.from_coordinates(each) * zoom + offset for each in paths)
        return path, left_out

    unsteered = *smoothed(None), jnp.zeros(gap.shape, bool)
    if frames.motion is None:
        return unsteered

    ahead = functools.partial(jnp.roll, shift=-1, axis=0)  # Frame t + 1 has the flow out of t.
    motion = jax.vmap(flow.sound)(jax.tree.map(ahead, frames.motion))
    sizes, seconds = jnp.maximum(frames.image_size, 1), ahead(frames.interval.at[0].set(0))

    def steered(_: Array, paths: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        """Smooths again, with the flow along the paths so far."""
        own = jax.vmap(flow.of_boxes)(motion, sizes, before := paths[0])
        after = boxes.from_coordinates(boxes.to_coordinates(before) + own.change)
        after *= jnp.tile(ahead(sizes) / sizes, 2)[:, None]
        change = boxes.to_coordinates((after - ahead(offset)) / ahead(zoom))
        change -= boxes.to_coordinates((before - offset) / zoom)
        is_held = jnp.roll(1 - own.quality <= flow.ADRIFT, 1, axis=0)
        return *smoothed(flow.steering(change, own.noise, seconds[:, None], gap)), is_held

    return jax.lax.fori_loop(0, _FLOW_ROUNDS, steered, unsteered)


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
