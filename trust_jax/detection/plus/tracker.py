"""The default tracker. It follows weak boxes too, so that each has a history when its score rises.

A box's strength is its score divided by `score_ceiling`, so it runs from 0 to 1 for any detector.
A track's strength is the running mean of its boxes'. docs/methods.md has the equations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.frames import UNKNOWN_SIDE
from trust_jax.detection.info import Candidates, Tracks
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.plus import appearance, camera_motion, flow
from trust_jax.detection.plus.matching import MatchModel, PredictionNoise, logit_change
from trust_jax.detection.plus.scores import CeilingSettings, class_votes, to_logit
from trust_jax.detection.slots import Slots, SlotSettings
from trust_jax.filters.arrays import einsum, to_simplex
from trust_jax.filters.assignment import UNMATCHED, assign, invert, take
from trust_jax.filters.multiple_model import MultipleModel, measurement_noise, units
from trust_jax.filters.running import RunningMean
from trust_jax.settings import number
from trust_jax.types import Detections, DetectorSpec


class Constants(NamedTuple):
    """What `experiments.plus.fit` searches. The step takes them as an argument, for its `vmap`."""

    noise: PredictionNoise = PredictionNoise(
        error_growth=1.2,
        jitter=0.01,
        speed_error=0.63,
        drift=(0.022, 0.022),
        first_drift=(0.47, 0.18),
    )
    match: MatchModel = MatchModel(
        freedom=15.0,
        bias=8.0,
        each_error=(0.38, 1.5, 0.0, 1.2),
        joint_error=1.5,
        vagueness=0.0,
        overlap=4.5,
        distance=1.7,
        logit_change=1.4,
        other_class=1.9,
    )
    damping: tuple[float, float, float] = (0.58, 2.0, 2.5)  # Of x, y and size, per missed second.
    strength_weight: float = 1.3
    strength_seconds: float = 0.49
    logit_seconds: float = 0.64
    logit_fading: float = 0.9  # Per second: a missed track's last score says less and less.
    priority_hits: float = 18.0
    priority_fading: float = 0.2
    patience_hits: float = 7.2
    patience_power: float = 0.61
    min_birth_strength: float = 0.14


FITTED = Constants()

_FAINT = 0.02  # Strengths under this count as alike.
_RESERVED_SLOTS = 0.2  # The share of the slots that only confident boxes may take.
_FIRST_LEAP, _LEAP_STRIDES = 5, 2.5  # A fast object's reach: in its sizes, then in its strides.
_LEAP_IOU = 0.2  # Under this overlap with its prediction, a box restarts its track's motion.
_LEAVING_SPEED = 0.2  # Box sizes a second.
_LEAVING_SECONDS = 0.15  # How long a missed track may take to move out through the edge.
_MAX_BLIND_SECONDS = 1.2  # Without a pass, a track is output this long unless the pixels hold it.


class PlusTrackerSettings(SlotSettings, CeilingSettings):
    track_seconds: float = number(5.0, within=(0, 1e3), search=(1, 8))
    match_bias: float = number(0.0, within=(-100, 100), search=(-3, 3))
    camera_weight: float = number(1.0)
    class_seconds: float = number(2.0, within=(1e-3, 1e3), search=(0.5, 5))


class PlusTrackerState(NamedTuple):
    slots: Slots
    motion: MultipleModel
    strength: RunningMean
    logit: Float[Array, " tracks"]  # Of the last few scores.
    votes: Float[Array, "tracks classes"]
    stride: Float[Array, " tracks"]  # The longest of its last few steps, in box sizes.
    colour: RunningMean
    continuity: Float[Array, ""]
    image_size: Float[Array, " 2"]  # The last observed frame's; 0 before any.


class TrackFit(NamedTuple):
    """What the tracker makes of each track in this frame."""

    overlap: Float[Array, " tracks"]  # The IoU of its prediction with its box.
    uncertainty: Float[Array, " tracks"]  # Of its predicted centre, in box sizes.
    lost: Float[Array, " #tracks"]  # From 0 to 1, how badly the optical flow explains its pixels.
    gone: Bool[Array, " tracks"]  # Whether it must not coast: it has left the view, or is adrift.
    class_probs: Float[Array, "tracks classes"]


class _Boxes(NamedTuple):
    boxes: Float[Array, "n 4"]
    strength: Float[Array, " n"]
    logit: Float[Array, " n"]
    class_probs: Float[Array, "n classes"]
    confident: Bool[Array, " n"]


def _init(spec: DetectorSpec, settings: PlusTrackerSettings) -> PlusTrackerState:
    zeros = jnp.zeros(settings.max_tracks)
    return PlusTrackerState(
        slots=Slots.start(settings),
        motion=MultipleModel.start(settings.max_tracks),
        strength=RunningMean(zeros, zeros),
        logit=zeros,
        votes=jnp.zeros((settings.max_tracks, spec.num_classes)),
        stride=zeros,
        colour=RunningMean(jnp.zeros((6, settings.max_tracks)), zeros),
        continuity=jnp.array(camera_motion.FIRST_CONTINUITY),
        image_size=jnp.zeros(2),
    )


def _step(
    state: PlusTrackerState,
    found: Detections,
    context: Context[PlusTrackerSettings],
    constants: Constants = FITTED,
) -> tuple[PlusTrackerState, Detections, Tracks, TrackFit]:
    settings, clock, candidates = context.settings, context.clock, context[Candidates]
    scores, strength = candidates.take(found.scores), state.strength.mean
    offered = _Boxes(
        candidates.take(found.boxes),
        jnp.minimum(scores / settings.score_ceiling, 1),
        to_logit(scores),
        candidates.take(found.class_probs),
        (scores > 0) & (scores >= settings.confident_score),
    )

    # Predict, in this frame's pixels.
    size = jnp.where(clock.observed, context.frame.image_size, state.image_size)
    was_known = (state.image_size > 0) & (state.image_size < UNKNOWN_SIDE)
    resized = jnp.where(was_known, size / state.image_size, 1)
    slots = state.slots.without_expired(
        _lifetimes(state, constants) * settings.track_seconds, context
    )
    damping = jnp.array([*constants.damping, constants.damping[-1]])[:, None] * (slots.idle > 0)
    motion = state.motion.warp(resized, jnp.zeros((2, 1)))
    motion, camera, lost = _predict(
        motion.slowed(jnp.exp(-damping * clock.interval)), slots, context
    )
    position, elapsed = motion.position, slots.idle + clock.observed_interval
    speed, hits = motion.velocity / units(position), jnp.maximum(slots.hits, 1)
    variance = constants.noise.variance(motion.error, speed, 1 / hits**2, slots.idle, elapsed)
    believed = slots.live & (strength * settings.score_ceiling >= settings.confident_score)
    known = _Boxes(
        boxes.from_coordinates(position), strength, state.logit, to_simplex(state.votes), believed
    )

    # Follow the camera, and match.
    expected = clock.observed & believed & (slots.idle == 0)
    zoom, shift = _camera_motion(known, expected, slots.hits, variance, offered, context)
    known = known._replace(boxes=zoom * known.boxes + jnp.tile(shift, 2))
    stride = jnp.maximum(jnp.hypot(*speed[:2]) * clock.observed_interval, 0.7 * state.stride)
    leap = expected * jnp.where(slots.hits < 2, _FIRST_LEAP, 1 + _LEAP_STRIDES * stride)
    pixels, bias = context.frame.motion, jnp.asarray(settings.match_bias)
    if pixels:
        colours = appearance.colours(pixels, size, offered.boxes)
        bias += appearance.gain(state.colour, colours)
    matched = assign(_gains(known, slots, variance, leap, offered, bias, constants))

    # End tracks at a cut. Some clutter always matches, so only a partner of like strength counts.
    continued = take(offered.strength, matched) > strength / 3
    familiar = take(strength, invert(matched, len(scores))) > offered.strength / 3
    cut = camera_motion.detect_cut(
        state.continuity, expected, continued, offered.confident, familiar, context.frame.motion
    )
    ended = cut.certain | (cut.possible & expected & ~continued & (matched != UNMATCHED))
    new_shot = cut.possible | (clock.interval > settings.track_seconds) | (slots.next_key == 0)
    was_empty = ~slots.live.any()
    slots, matched = slots.without(ended), jnp.where(ended, UNMATCHED, matched)
    may_start = _may_start(slots, offered, matched, constants.min_birth_strength)
    slots, found, tracks = slots.update(found, context, matched, may_start)

    own = _Boxes._make(take(field, tracks.candidates) for field in offered)
    overlap = boxes.iou(known.boxes, own.boxes)
    leapt = expected & own.confident & (overlap < _LEAP_IOU)
    motion = motion.warp(jnp.full(2, zoom), shift[:, None])
    motion = motion.redirected(boxes.to_coordinates(own.boxes), leapt, clock.observed_interval)
    state = _update(state._replace(slots=slots, motion=motion), own, tracks, context, constants)
    state = state._replace(
        stride=jnp.where(tracks.born, 0, stride), continuity=cut.continuity, image_size=size
    )
    if pixels:
        fading = tracks.seen * clock.observed_interval / appearance.MEMORY_SECONDS
        seen = take(colours.T, tracks.candidates).T
        kept = ~tracks.born * jnp.exp(-jnp.minimum(fading, 0.25))  # One sparse pass is not all.
        state = state._replace(colour=state.colour.add(seen, own.strength * seen.any(0), kept))
    filtered = boxes.from_coordinates(state.motion.position)
    is_adrift = clock.is_stale(_MAX_BLIND_SECONDS) & (lost > flow.ADRIFT)
    fit = TrackFit(
        # A new track had no prediction. That counts against it, except at the start of a shot.
        overlap=jnp.where(tracks.born, new_shot, overlap),
        uncertainty=jnp.sqrt(variance[0] + variance[1]),
        lost=lost,
        gone=cut.possible | jnp.where(clock.observed, _has_left(state, filtered), is_adrift),
        class_probs=to_simplex(state.votes),
    )
    # After a cut between two passes, the next finds only new objects. That is no second cut.
    is_same_shot = context.frame.motion is not None and was_empty & (clock.skipped > 0)
    trace = tracks.trace._replace(
        camera_zoom=jnp.log(zoom * resized * (1 + camera.growth)),
        # The trace has no roll, so it takes the shift that the roll gives the image's centre.
        camera_shift=shift + zoom * camera.without_growth().at(size / 2),
        cut=jnp.where(is_same_shot, cut.certain, cut.possible),
        # Half precision halves what the offline pass holds, and is all that was measured.
        motion=jax.tree.map(_halved, context.frame.motion),
        mirrored=context.frame.mirrored,
    )
    return state, found, tracks._replace(trace=trace, boxes=filtered), fit


def _predict(
    motion: MultipleModel, slots: Slots, context: Context[PlusTrackerSettings]
) -> tuple[MultipleModel, flow.Similarity, Float[Array, " #tracks"]]:
    """Moves the tracks on by a frame. Also returns the camera's motion, and `TrackFit.lost`."""
    seconds, size, pixels = context.clock.interval, context.frame.image_size, context.frame.motion
    if pixels is None:
        still = flow.Similarity(jnp.zeros(2), jnp.zeros(()), jnp.zeros(()))
        return motion.predict(slots.live * seconds), still, jnp.ones(1)

    weight = context.settings.camera_weight
    camera = flow.Similarity._make(weight * each for each in flow.of_camera(pixels, size))
    before = motion.position
    own = flow.of_boxes(pixels, size, boxes.from_coordinates(before))
    shared = jnp.pad(camera.at(before[:2]), ((0, 2), (0, 0)), constant_values=camera.growth)
    steering = flow.steering(own.change - shared, own.noise, seconds, slots.idle)
    motion = motion.predict(slots.live * seconds, steering)
    shift = camera.without_growth().at(motion.position[:2])
    return motion.warp(jnp.full(2, 1 + camera.growth), shift), camera, 1 - own.quality


def _halved(values: Array) -> Array:
    return values.astype(jnp.float16) if values.dtype == jnp.float32 else values


def _lifetimes(state: PlusTrackerState, constants: Constants) -> Float[Array, " tracks"]:
    """As shares of `track_seconds`. Weak and short tracks go first, and all if slots run out."""
    slots = state.slots
    patience = state.strength.mean**constants.patience_power
    patience *= jnp.minimum(slots.hits / constants.patience_hits, 1)
    room = jnp.clip(jnp.mean(~slots.live) / (_RESERVED_SLOTS / 2), 0.1, 1)
    return jnp.where(slots.idle > 0, patience * room, 1)


def _camera_motion(
    known: _Boxes,
    expected: Bool[Array, " tracks"],
    hits: Int[Array, " tracks"],
    variance: Float[Array, "4 tracks"],
    offered: _Boxes,
    context: Context[PlusTrackerSettings],
) -> tuple[Float[Array, ""], Float[Array, " 2"]]:
    """Returns the zoom and the shift that the strongest tracks and boxes agree on."""
    votes, voters = jax.lax.top_k(expected * known.strength, min(camera_motion.VOTERS, len(hits)))
    predicted, best, size = known.boxes[voters], slice(len(voters)), context.frame.image_size
    zoom, shift = camera_motion.coarse_motion(
        predicted, votes > 0, offered.boxes[best], offered.confident[best], size
    )
    pixels = context.frame.motion
    shift += (1 - flow.camera_trust(pixels) if pixels else 1) * camera_motion.fine_shift(
        zoom * predicted + jnp.tile(shift, 2),
        variance[:2, voters].T,
        (votes > 0) & (hits[voters] > 3),
        offered.boxes,
        offered.strength,
    )
    weight = context.settings.camera_weight
    return 1 + weight * (zoom - 1), weight * shift


def _gains(
    known: _Boxes,
    slots: Slots,
    variance: Float[Array, "4 tracks"],
    leap: Float[Array, " tracks"],
    offered: _Boxes,
    bias: Float[Array, "*#matches"],
    constants: Constants,
) -> Float[Array, "tracks candidates"]:
    """What each match is worth. `leap` is how far each track may have jumped, in box sizes."""
    track, idle = jax.tree.map(lambda field: field[:, None], (known, slots.idle))
    start, end = boxes.to_coordinates(known.boxes), boxes.to_coordinates(offered.boxes)
    squares = [((end[i] - start[i, :, None]) * (1 / units(end)[i])) ** 2 for i in range(4)]
    overlap = boxes.iou(track.boxes, offered.boxes)
    same_class = einsum("tk,ck->tc", known.class_probs, offered.class_probs)
    change = logit_change(track.logit, offered.logit) / (1 + constants.logit_fading * idle)
    gain = constants.match.gain(squares, variance[..., None], overlap, change, same_class)
    gain += bias + constants.strength_weight * jnp.log(offered.strength + _FAINT)

    # A label may flicker in place. Elsewhere, or after a gap, another class is another object.
    gain = jnp.where((same_class < 0.1) & (overlap < 0.6 + 0.4 * idle), 0, gain)
    # Failing a better match, a track takes its like: where it stood, or of its size within a leap.
    moved, reshaped = squares[0] + squares[1], squares[2] + squares[3]
    near = (overlap > 0.7) | ((moved < leap[:, None] ** 2) & (reshaped < 0.05))
    alike = near & track.confident & offered.confident & (same_class > 0.5)
    gain = jnp.maximum(gain, alike * 0.1 / (1 + moved + 20 * reshaped))

    # Without priority, a track that began on a duplicate could take its object's box and id.
    maturity = jnp.minimum(slots.hits / constants.priority_hits, 1)
    proven = slots.live * jnp.sqrt(known.strength * maturity)
    recent = jnp.maximum(jnp.exp(-constants.priority_fading * slots.idle), 0.01)
    return gain * (proven * recent)[:, None] * jnp.sqrt(offered.strength)


def _may_start(
    slots: Slots, offered: _Boxes, matched: Int[Array, " tracks"], min_strength: float
) -> Bool[Array, " candidates"]:
    unclaimed = invert(matched, len(offered.strength)) == UNMATCHED
    weak = unclaimed & (offered.strength >= min_strength)
    spare = jnp.sum(~slots.live) - int(_RESERVED_SLOTS * len(slots.live))
    return offered.confident | (weak & (jnp.cumsum(weak) <= spare))


def _update(
    state: PlusTrackerState,
    own: _Boxes,
    tracks: Tracks,
    context: Context[PlusTrackerSettings],
    constants: Constants,
) -> PlusTrackerState:
    """Takes in each track's box. Its running means fade only then, so a miss erases nothing."""
    seconds = context.clock.observed_interval

    def kept(memory: float) -> Float[Array, " tracks"]:
        return ~tracks.born * jnp.exp(-seconds * tracks.seen / memory)

    noise = measurement_noise(own.strength, state.strength.mean)
    measured = boxes.to_coordinates(own.boxes)
    votes = class_votes(own.strength, own.class_probs, context.frame.mirrored)
    return state._replace(
        motion=state.motion.update(measured, noise, own.strength, tracks.born, seconds),
        strength=state.strength.add(own.strength, tracks.seen, kept(constants.strength_seconds)),
        logit=own.logit + kept(constants.logit_seconds) * (state.logit - own.logit),
        votes=kept(context.settings.class_seconds)[:, None] * state.votes + votes,
    )


def _has_left(state: PlusTrackerState, box: boxes.Boxes) -> Bool[Array, " tracks"]:
    """Whether a track at the image's edge, moving outwards, has had time to get out."""
    speed, size = state.motion.velocity[:2].T / boxes.sizes(box), state.image_size
    margin = jnp.where(size < UNKNOWN_SIDE, 0.01 * size, 0.1 * boxes.sizes(box))
    low, high = box[:, :2] < margin, box[:, 2:] > 0.99 * size
    leaving = jnp.any((low & (speed < -_LEAVING_SPEED)) | (high & (speed > _LEAVING_SPEED)), -1)
    return leaving & ((boxes.share_inside(box, size) < 0.5) | (state.slots.idle > _LEAVING_SECONDS))


PLUS_TRACKER = Layer(
    "plus_tracker", _step, _init, PlusTrackerSettings, (Candidates,), provides=(Tracks, TrackFit)
)
"""Tracks the candidates with a multiple-model Kalman filter and camera motion compensation."""
