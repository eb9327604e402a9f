"""Trajectory tracking: the 8-D Kalman filter and two-stage association (section 4.4)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.compose import Layer
from trust_jax.detection.scene import Placement, Scene
from trust_jax.detection.slots import Slots, SlotSettings
from trust_jax.filters import kalman
from trust_jax.filters.arrays import TINY, einsum, select, to_sphere
from trust_jax.filters.assignment import UNMATCHED, assign, take
from trust_jax.settings import Settings, number
from trust_jax.types import DetectorSpec

# Variances are in units of the measurement's, as only their ratios set the gains. These are the
# authors' values, converted from frames to seconds at 10 frames a second.
_START_POSITION_VARIANCE = (10.0, 10.0, 10.0, 1.0)
_START_VELOCITY_VARIANCE = 1e5
_RELATIVE_POSITION_NOISE = (1.0, 1.0, 1.0, 0.01)


class TrackSettings(Settings):
    weak_score: float = number(search=(0.05, 0.6))  # tau_lo
    birth_score: float = number(search=(0.2, 0.95))
    min_iou: float = number(0.3, within=(1e-3, 1), search=(0.1, 0.6))
    appearance_weight: float = number(0.5, search=(0, 0.9))  # lambda_feat = 1 - lambda_iou
    appearance_decay: float = number(0.9, search=(0.5, 0.99))
    position_noise: float = number(10.0, within=(0, 1e6), search=(1, 100))
    velocity_noise: float = number(10.0, within=(0, 1e6), search=(1, 1000))


class Tracks(NamedTuple):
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
    settings: TrackSettings, motion: kalman.Motion, seconds: Float[Array, ""]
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
    settings: TrackSettings, tracks: Tracks, scene: Scene, features: Float[Array, "candidates dim"]
) -> Int[Array, " tracks"]:
    """Matches confident boxes by overlap and appearance, then weak ones by overlap alone."""
    scores = scene.of_candidates(scene.detections.scores)
    confident = scores >= scene.settings.confident_score
    weak = ~confident & (scores >= settings.weak_score)
    predicted = to_box(tracks.motion.position)
    overlap = boxes.iou(predicted[:, None], scene.of_candidates(scene.frame.boxes))
    near = tracks.slots.live[:, None] & (overlap >= settings.min_iou)

    cosine = einsum("td,kd->tk", tracks.appearance, features)
    gain = overlap + settings.appearance_weight * (cosine - overlap)  # 1 - cost
    first = assign(jnp.where(near & confident, gain, 0))
    second = assign(jnp.where(near & weak & (first == UNMATCHED)[:, None], overlap, 0))
    return jnp.where(first == UNMATCHED, second, first)


def _init(spec: DetectorSpec, settings: TrackSettings, slot_settings: SlotSettings) -> Tracks:
    capacity = slot_settings.max_tracks
    motion = kalman.start(jnp.zeros((capacity, 4)), 0, 0)
    return Tracks(Slots.start(slot_settings), motion, jnp.zeros((capacity, spec.feature_dim)))


def _step(
    tracks: Tracks, scene: Scene, settings: TrackSettings, slot_settings: SlotSettings
) -> tuple[Tracks, Scene]:
    slots = tracks.slots.without_expired(slot_settings.track_seconds, scene)
    moved = predict_motion(settings, tracks.motion, scene.clock.interval)
    tracks = Tracks(slots, select(slots.live, moved, tracks.motion), tracks.appearance)

    features = to_sphere(scene.of_candidates(scene.frame.features))
    matched = _associate(settings, tracks, scene, features)
    scores = scene.of_candidates(scene.detections.scores)
    may_start = (scores > 0) & (scores >= jnp.maximum(settings.birth_score, settings.weak_score))
    slots, scene = slots.admit(scene, matched, may_start)
    assert scene.matches is not None

    measured = to_measurement(scene.matches.trace.boxes)
    look = take(features, scene.matches.candidate)
    updated = (
        kalman.update(tracks.motion, measured, 1),
        to_sphere(look + settings.appearance_decay * (tracks.appearance - look)),
    )
    started = kalman.start(measured, jnp.array(_START_POSITION_VARIANCE), _START_VELOCITY_VARIANCE)
    kept = select(matched != UNMATCHED, updated, (tracks.motion, tracks.appearance))
    motion, appearance = select(scene.matches.born, (started, look), kept)
    scene = scene._replace(placement=Placement(to_box(motion.position)))
    return Tracks(slots, motion, appearance), scene


TRACKS = Layer("tracker", (TrackSettings, SlotSettings), _init, _step)
