"""Trajectory tracking: the 8-D Kalman filter and two-stage association (section 4.4)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.info import Candidates, Tracks
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.slots import Slots, SlotSettings
from trust_jax.filters import kalman
from trust_jax.filters.arrays import TINY, einsum, select, to_sphere
from trust_jax.filters.assignment import UNMATCHED, assign, take
from trust_jax.settings import number
from trust_jax.types import Detections, DetectorSpec

# Variances are in units of the measurement's, as only their ratios set the gains. These are the
# authors' values, converted from frames to seconds at 10 frames a second.
_START_POSITION_VARIANCE = (10.0, 10.0, 10.0, 1.0)
_START_VELOCITY_VARIANCE = 1e5
_RELATIVE_POSITION_NOISE = (1.0, 1.0, 1.0, 0.01)


class TrackerSettings(SlotSettings):
    weak_score: float = number("weak", search=(0.05, 0.6))  # tau_lo
    birth_score: float = number("confident", search=(0.2, 0.95))
    min_iou: float = number(0.3, within=(1e-3, 1), search=(0.1, 0.6))
    appearance_weight: float = number(0.5, search=(0, 0.9))  # lambda_feat = 1 - lambda_iou
    appearance_decay: float = number(0.9, search=(0.5, 0.99))
    position_noise: float = number(10.0, within=(0, 1e6), search=(1, 100))
    velocity_noise: float = number(10.0, within=(0, 1e6), search=(1, 1000))


class TrackerState(NamedTuple):
    slots: Slots
    motion: kalman.Motion  # [tracks, 4]: centre x, centre y, area, width / height.
    appearance: Float[Array, "tracks dim"]  # phi


def to_measurement(box: boxes.Boxes) -> Float[Array, "*boxes 4"]:
    width, height = jnp.unstack(boxes.sizes(box), axis=-1)
    shape = jnp.stack([width * height, width / (height + TINY)], axis=-1)
    return jnp.concatenate([boxes.centres(box), shape], axis=-1)


def to_box(measurement: Float[Array, "*boxes 4"]) -> boxes.Boxes:
    area, aspect = measurement[..., 2], measurement[..., 3]
    size = jnp.sqrt(jnp.stack([area * aspect, area / (aspect + TINY)], axis=-1))
    return boxes.from_centres(measurement[..., :2], size)


def predict_motion(
    settings: TrackerSettings, motion: kalman.Motion, seconds: Float[Array, ""]
) -> kalman.Motion:
    # An area or aspect ratio that would pass zero stops changing instead.
    vanishing = (jnp.arange(4) >= 2) & (motion.position + seconds * motion.velocity <= 0)
    return kalman.predict(
        motion._replace(velocity=jnp.where(vanishing, 0, motion.velocity)),
        seconds,
        settings.position_noise * jnp.array(_RELATIVE_POSITION_NOISE),
        settings.velocity_noise,
    )


def _associate(
    state: TrackerState,
    found: Detections,
    features: Float[Array, "candidates dim"],
    context: Context[TrackerSettings],
) -> Int[Array, " tracks"]:
    """Matches confident boxes by overlap and appearance, then weak ones by overlap alone."""
    settings, predicted = context.settings, to_box(state.motion.position)
    scores = context[Candidates].take(found.scores)
    confident = scores >= settings.confident_score
    weak = ~confident & (scores >= settings.weak_score)
    overlap = boxes.iou(predicted[:, None], context[Candidates].take(found.boxes))
    near = state.slots.live[:, None] & (overlap >= settings.min_iou)

    cosine = einsum("td,kd->tk", state.appearance, features)
    gain = overlap + settings.appearance_weight * (cosine - overlap)  # 1 - cost
    first = assign(jnp.where(near & confident, gain, 0))
    second = assign(jnp.where(near & weak & (first == UNMATCHED)[:, None], overlap, 0))
    return jnp.where(first == UNMATCHED, second, first)


def _init(spec: DetectorSpec, settings: TrackerSettings) -> TrackerState:
    motion = kalman.start(jnp.zeros((settings.max_tracks, 4)), 0, 0)
    appearance = jnp.zeros((settings.max_tracks, spec.feature_dim))
    return TrackerState(Slots.start(settings), motion, appearance)


def _step(
    state: TrackerState, found: Detections, context: Context[TrackerSettings]
) -> tuple[TrackerState, Detections, Tracks]:
    settings, candidates = context.settings, context[Candidates]
    slots = state.slots.without_expired(settings.track_seconds, context)
    moved = predict_motion(settings, state.motion, context.clock.interval)
    state = TrackerState(slots, select(slots.live, moved, state.motion), state.appearance)

    scores = candidates.take(found.scores)
    features = to_sphere(candidates.take(context.frame.features))
    matched = _associate(state, found, features, context)
    may_start = (scores > 0) & (scores >= jnp.maximum(settings.birth_score, settings.weak_score))
    slots, found, tracks = slots.update(found, context, matched, may_start)

    measured, look = to_measurement(tracks.trace.boxes), take(features, tracks.candidates)
    updated = (
        kalman.update(state.motion, measured, 1),
        to_sphere(look + settings.appearance_decay * (state.appearance - look)),
    )
    started = kalman.start(measured, jnp.array(_START_POSITION_VARIANCE), _START_VELOCITY_VARIANCE)
    kept = select(matched != UNMATCHED, updated, (state.motion, state.appearance))
    motion, appearance = select(tracks.born, (started, look), kept)
    tracks = tracks._replace(boxes=to_box(motion.position))
    return TrackerState(slots, motion, appearance), found, tracks


TRACKER = Layer("tracker", _step, _init, TrackerSettings, needs=(Candidates,), provides=(Tracks,))
"""Gives the candidates track ids, and leaves their boxes, scores and classes as they are."""
