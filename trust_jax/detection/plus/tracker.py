"""The default tracker. It follows weak boxes too, so that each has a history when its score rises.

A box's strength is its score divided by `score_ceiling`, so it runs from 0 to 1 for any detector.
A track's strength is the running mean of its boxes'.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.info import Candidates, Tracks
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.plus import camera_motion
from trust_jax.detection.slots import Slots, SlotSettings
from trust_jax.filters.assignment import UNMATCHED, assign, invert, take
from trust_jax.filters.multiple_model import MultipleModel, measurement_noise
from trust_jax.filters.running import RunningMean
from trust_jax.settings import number
from trust_jax.types import Detections, DetectorSpec

_MIN_BIRTH_STRENGTH = 0.05
_RESERVED_SLOTS = 0.2  # The share of the slots that only confident boxes may take.
_NEW_TRACK_PULL = 0.375  # How much of the way to a box a new track is assumed to have moved.
_ESTABLISHED_HITS = 10  # A track's priority in matching grows until it has this many boxes,
_PRIORITY_SECONDS = 2 / 3  # and decays with this time constant while it is missed.
_FAINT = 0.02  # Strengths under this count as alike.
_LEAVING_SPEED = 0.2  # Box sizes a second.
_LEAVING_SECONDS = 0.15  # How long a missed track may take to move out through the edge.
_STRENGTH_SECONDS = 0.5
_MIN_STRENGTH_WEIGHT = 1e-4  # Keeps a long-missed track's mean strength from underflowing.


class PlusTrackerSettings(SlotSettings):
    score_ceiling: float = number("ceiling", within=(1e-3, 1))
    min_affinity: float = number(0.26, search=(0.1, 0.4))
    strength_sharpness: float = number(0.759, within=(0, 100), search=(0, 1.5))
    camera_weight: float = number(1.0)


class PlusTrackerState(NamedTuple):
    slots: Slots
    motion: MultipleModel
    strength: RunningMean


class MotionFit(NamedTuple):
    """How well the motion filter explains each track in this frame."""

    overlap: Float[Array, " tracks"]  # The IoU of its prediction with its box.
    gone: Bool[Array, " tracks"]  # Whether a miss means that the object has left the view.


class _Boxes(NamedTuple):
    boxes: Float[Array, "n 4"]
    strength: Float[Array, " n"]
    confident: Bool[Array, " n"]


def _init(spec: DetectorSpec, settings: PlusTrackerSettings) -> PlusTrackerState:
    zeros = jnp.zeros(settings.max_tracks)
    motion = MultipleModel.start(settings.max_tracks)
    return PlusTrackerState(Slots.start(settings), motion, RunningMean(zeros, zeros))


def _step(
    state: PlusTrackerState, found: Detections, context: Context[PlusTrackerSettings]
) -> tuple[PlusTrackerState, Detections, Tracks, MotionFit]:
    settings, clock, candidates = context.settings, context.clock, context[Candidates]
    scores, strength = candidates.take(found.scores), state.strength.mean
    offered = _Boxes(
        candidates.take(found.boxes),
        jnp.minimum(scores / settings.score_ceiling, 1),
        (scores > 0) & (scores >= settings.confident_score),
    )

    # Predict. Once missed, a weak track expires sooner than a strong one.
    patience = jnp.where(state.slots.idle > 0, 0.3 + 0.7 * strength, 1)
    slots = state.slots.without_expired(patience * settings.track_seconds, context)
    motion = state.motion.predict(slots.live * clock.interval)
    predicted = boxes.from_coordinates(motion.position)

    # Compensate for a large camera shift, which the strongest tracks and boxes vote on, and match.
    sure = strength * settings.score_ceiling >= settings.confident_score
    expected = clock.observed & slots.live & sure & (slots.idle == 0)
    votes, voters = jax.lax.top_k(expected * strength, min(camera_motion.VOTERS, len(strength)))
    best = slice(camera_motion.VOTERS)
    coarse = settings.camera_weight * camera_motion.coarse_shift(
        predicted[voters], votes > 0, offered.boxes[best], offered.confident[best]
    )
    predicted += jnp.tile(coarse, 2)
    matched = _associate(settings, slots, strength, predicted, offered)

    # End tracks at a cut. Some clutter always matches, so only a partner of like strength counts.
    continued = take(offered.strength, matched) > strength / 3
    known = take(strength, invert(matched, len(scores))) > offered.strength / 3
    maybe_cut, cut = camera_motion.detect_cut(expected, continued, offered.confident, known)
    ended = cut | (maybe_cut & expected & ~continued & (matched != UNMATCHED))
    new_shot = maybe_cut | (clock.interval > settings.track_seconds) | (slots.next_key == 0)
    slots, matched = slots.without(ended), jnp.where(ended, UNMATCHED, matched)
    slots, found, tracks = slots.update(
        found, context, matched, _may_start(slots, offered, matched)
    )

    # Compensate for the small shift that the matched tracks share, and update the filters.
    own = _Boxes._make(take(field, tracks.candidates) for field in offered)
    settled = (slots.hits > 3) * strength * own.strength
    fine = settings.camera_weight * camera_motion.fine_shift(predicted, own.boxes, settled)
    noise, seconds = measurement_noise(own.strength, strength), clock.observed_interval
    motion = motion.shift(coarse + fine).update(
        boxes.to_coordinates(own.boxes), noise, own.strength, tracks.born, seconds
    )
    least = _MIN_STRENGTH_WEIGHT / (state.strength.weight + _MIN_STRENGTH_WEIGHT)
    kept = ~tracks.born * jnp.maximum(jnp.exp(-seconds / _STRENGTH_SECONDS), least)
    state = PlusTrackerState(
        slots, motion, state.strength.add(own.strength, own.strength > 0, kept)
    )

    filtered = boxes.from_coordinates(motion.position)
    overlap = boxes.iou(predicted + jnp.tile(fine, 2), own.boxes)
    has_left = clock.observed & _has_left(state, filtered, context.frame.image_size)
    # A new track had no prediction. That counts against it, except in the first frame of a shot.
    fit = MotionFit(jnp.where(tracks.born, new_shot, overlap), gone=has_left | maybe_cut)
    trace = tracks.trace._replace(camera_shift=coarse + fine, cut=maybe_cut)
    return state, found, tracks._replace(trace=trace, boxes=filtered), fit


def _associate(
    settings: PlusTrackerSettings,
    slots: Slots,
    strength: Float[Array, " tracks"],
    predicted: boxes.Boxes,
    offered: _Boxes,
) -> Int[Array, " tracks"]:
    """Maximises the sum of (affinity - min_affinity) x priority over the matches.

    affinity = IoU x (weaker strength / stronger strength) ^ strength_sharpness.
    """
    # A new track has no velocity yet, so it is assumed to have moved towards each box.
    pull = jnp.where(slots.hits < 2, _NEW_TRACK_PULL, 0)[:, None, None]
    start, end = (jnp.tile(boxes.centres(each), 2) for each in (predicted, offered.boxes))
    overlap = boxes.iou(predicted[:, None] + pull * (end - start[:, None]), offered.boxes)
    contrast = jnp.log(strength[:, None] + _FAINT) - jnp.log(offered.strength + _FAINT)
    affinity = overlap * jnp.exp(-settings.strength_sharpness * jnp.abs(contrast))
    # Without priority, a track that began on a duplicate could take its object's box and id.
    recent = jnp.maximum(jnp.exp(-slots.idle / _PRIORITY_SECONDS), 0.01)
    proven = slots.live * jnp.minimum(slots.hits / _ESTABLISHED_HITS, 1) * recent
    priority = (proven * jnp.sqrt(strength))[:, None] * jnp.sqrt(offered.strength)
    return assign((affinity - settings.min_affinity) * priority)


def _may_start(
    slots: Slots, offered: _Boxes, matched: Int[Array, " tracks"]
) -> Bool[Array, " candidates"]:
    unclaimed = invert(matched, len(offered.strength)) == UNMATCHED
    weak = unclaimed & (offered.strength >= _MIN_BIRTH_STRENGTH)
    spare = jnp.sum(~slots.live) - int(_RESERVED_SLOTS * len(slots.live))
    return offered.confident | (weak & (jnp.cumsum(weak) <= spare))


def _has_left(state: PlusTrackerState, box: boxes.Boxes, size: Array) -> Bool[Array, " tracks"]:
    """Whether a track at the image's edge, moving outwards, has had time to get out."""
    speed = state.motion.velocity[:2].T / boxes.sizes(box)
    low, high = box[:, :2] < 0.01 * size, box[:, 2:] > 0.99 * size
    leaving = jnp.any((low & (speed < -_LEAVING_SPEED)) | (high & (speed > _LEAVING_SPEED)), -1)
    return leaving & ((boxes.share_inside(box, size) < 0.5) | (state.slots.idle > _LEAVING_SECONDS))


PLUS_TRACKER = Layer(
    "plus_tracker", _step, _init, PlusTrackerSettings, (Candidates,), provides=(Tracks, MotionFit)
)
"""Tracks the candidates with a multiple-model Kalman filter and camera motion compensation."""
