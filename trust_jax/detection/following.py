"""trust_plus's tracker. It follows weak boxes too, so that each has a history when it matters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes, camera
from trust_jax.detection.compose import Layer
from trust_jax.detection.scene import Placement, Scene
from trust_jax.detection.slots import Slots, SlotSettings
from trust_jax.filters.assignment import UNMATCHED, assign, invert, take
from trust_jax.filters.motion_bank import MotionBank, measurement_noise
from trust_jax.filters.running import RunningMean
from trust_jax.settings import Settings, number
from trust_jax.types import DetectorSpec

_MIN_BIRTH_STRENGTH = 0.05
_RESERVED_SLOTS = 0.2  # The share that only confident boxes may take.
_NEWBORN_PULL = 0.375  # The share of the way.
_ESTABLISHED_HITS = 10
_CLAIM_SECONDS = 2 / 3  # How fast a missed track loses its precedence.
_FAINT = 0.02  # Strengths under this count as alike.
_LEAVING_SPEED = 0.2  # Box sizes a second.
_LEAVING_SECONDS = 0.15  # How long a track coasts out through the edge.
_STRENGTH_SECONDS = 0.5
_LEAST_MEMORY = 1e-4  # In boxes.


class FollowSettings(Settings):
    score_ceiling: float = number(within=(1e-3, 1))
    min_affinity: float = number(0.26, search=(0.1, 0.4))
    strength_sharpness: float = number(0.759, within=(0, 100), search=(0, 1.5))
    camera_weight: float = number(1.0)


class Following(NamedTuple):
    slots: Slots
    motion: MotionBank
    strength: RunningMean  # Of the scores, as a share of the detector's ceiling.


class _Candidates(NamedTuple):
    boxes: Float[Array, "candidates 4"]
    strength: Float[Array, " candidates"]
    confident: Bool[Array, " candidates"]


def _init(spec: DetectorSpec, _: FollowSettings, slots: SlotSettings) -> Following:
    zeros = jnp.zeros(slots.max_tracks)
    return Following(Slots.start(slots), MotionBank.start(len(zeros)), RunningMean(zeros, zeros))


def _associate(
    settings: FollowSettings, state: Following, predicted: boxes.Boxes, found: _Candidates
) -> Int[Array, " tracks"]:
    """One matching by overlap and strength, in which strong, proven tracks go first."""
    # A newborn track has no velocity yet, so it is assumed to have moved towards each box.
    drawn = jnp.where(state.slots.hits < 2, _NEWBORN_PULL, 0)[:, None, None]
    towards = (
        jnp.tile(boxes.centres(found.boxes), 2) - jnp.tile(boxes.centres(predicted), 2)[:, None]
    )
    overlap = boxes.iou(predicted[:, None] + drawn * towards, found.boxes)
    strength = state.strength.mean[:, None]
    contrast = jnp.log(strength + _FAINT) - jnp.log(found.strength + _FAINT)
    unlike = settings.strength_sharpness * jnp.abs(contrast)
    affinity = overlap * jnp.exp(-unlike)
    # Otherwise a track that began on a duplicate would take its object's box, and so its id.
    slots = state.slots
    recent = jnp.maximum(jnp.exp(-slots.idle / _CLAIM_SECONDS), 0.01)
    proven = jnp.minimum(slots.hits / _ESTABLISHED_HITS, 1) * recent
    precedence = (slots.live * proven)[:, None] * jnp.sqrt(strength) * jnp.sqrt(found.strength)
    return assign((affinity - settings.min_affinity) * precedence)


def _may_start(
    slots: Slots, found: _Candidates, matched: Int[Array, " tracks"]
) -> Bool[Array, " candidates"]:
    unclaimed = invert(matched, len(found.strength)) == UNMATCHED
    weak = unclaimed & (found.strength >= _MIN_BIRTH_STRENGTH)
    spare = jnp.sum(~slots.live) - int(_RESERVED_SLOTS * len(slots.live))
    return found.confident | (weak & (jnp.cumsum(weak) <= spare))


def _has_left(state: Following, box: boxes.Boxes, image_size: Array) -> Bool[Array, " tracks"]:
    """Whether a track at the picture's edge, moving outwards, has had time to get out."""
    speed = state.motion.velocity[:2].T / boxes.sizes(box)
    low, high = box[:, :2] < 0.01 * image_size, box[:, 2:] > 0.99 * image_size
    leaving = jnp.any((low & (speed < -_LEAVING_SPEED)) | (high & (speed > _LEAVING_SPEED)), -1)
    mostly_out = boxes.share_inside(box, image_size) < 0.5
    return leaving & (mostly_out | (state.slots.idle > _LEAVING_SECONDS))


class _Association(NamedTuple):
    predicted: Float[Array, "tracks 4"]  # After the jolt.
    matched: Int[Array, " tracks"]
    ended: Bool[Array, " tracks"]
    jolt: Float[Array, " 2"]
    scene_break: camera.Break


def _find_tracks(
    settings: FollowSettings, state: Following, found: _Candidates, scene: Scene
) -> _Association:
    """Matches the predicted tracks to the boxes, allowing for a jolt or a cut."""
    strength, predicted = state.strength.mean, boxes.from_coordinates(state.motion.position)
    sure = strength * settings.score_ceiling >= scene.settings.confident_score
    expected = scene.frame.observed & state.slots.live & sure & (state.slots.idle == 0)
    votes, anchors = jax.lax.top_k(expected * strength, min(camera.ANCHORS, len(strength)))
    best = slice(camera.ANCHORS)
    jolt = camera.jolt(predicted[anchors], votes > 0, found.boxes[best], found.confident[best])
    jolt *= settings.camera_weight
    predicted += jnp.tile(jolt, 2)
    matched = _associate(settings, state, predicted, found)

    # There is always some clutter to match, so only a partner of like strength counts.
    continued = take(found.strength, matched) > strength / 3
    known = take(strength, invert(matched, len(found.strength))) > found.strength / 3
    scene_break = camera.scene_break(expected, continued, found.confident, known)
    on_clutter = expected & ~continued & (matched != UNMATCHED)
    ended = scene_break.certain | (scene_break.suspected & on_clutter)
    return _Association(predicted, jnp.where(ended, UNMATCHED, matched), ended, jolt, scene_break)


def _learn(
    state: Following, own: _Candidates, born: Bool[Array, " tracks"], seconds: Float[Array, ""]
) -> Following:
    """Updates each track with its `own` box, which is all zeros if it has none."""
    seen, noise = own.strength > 0, measurement_noise(own.strength, state.strength.mean)
    # However long a track is missed, its strength must not round to nothing.
    kept = jnp.maximum(
        jnp.exp(-seconds / _STRENGTH_SECONDS),
        _LEAST_MEMORY / (state.strength.weight + _LEAST_MEMORY),
    )
    return Following(
        state.slots,
        state.motion.update(boxes.to_coordinates(own.boxes), noise, own.strength, born, seconds),
        state.strength.add(own.strength, seen, ~born * kept),
    )


def _step(
    state: Following, scene: Scene, settings: FollowSettings, slot_settings: SlotSettings
) -> tuple[Following, Scene]:
    scores, strength = scene.of_candidates(scene.detections.scores), state.strength.mean
    found = _Candidates(
        scene.of_candidates(scene.detections.boxes),
        jnp.minimum(scores / settings.score_ceiling, 1),
        (scores > 0) & (scores >= scene.settings.confident_score),
    )
    # Once missed, weak tracks are given up sooner.
    patience = jnp.where(state.slots.idle > 0, 0.3 + 0.7 * strength, 1)
    slots = state.slots.without_expired(patience * slot_settings.track_seconds, scene)
    state = state._replace(
        slots=slots, motion=state.motion.predict(slots.live * scene.clock.interval)
    )
    predicted, matched, ended, jolt, scene_break = _find_tracks(settings, state, found, scene)
    outlived = scene.clock.interval > slot_settings.track_seconds
    new_shot = scene_break.suspected | outlived | (slots.next_key == 0)
    slots = slots.without(ended)
    slots, scene = slots.admit(scene, matched, _may_start(slots, found, matched))
    assert scene.matches is not None

    own = _Candidates._make(take(field, scene.matches.candidate) for field in found)
    settled = (slots.hits > 3) * strength * own.strength
    jitter = settings.camera_weight * camera.jitter(predicted, own.boxes, settled)
    state = state._replace(slots=slots, motion=state.motion.shift(jolt + jitter))
    state = _learn(state, own, scene.matches.born, scene.clock.observed_interval)

    filtered = boxes.from_coordinates(state.motion.position)
    overlap = boxes.iou(predicted + jnp.tile(jitter, 2), own.boxes)
    has_left = scene.frame.observed & _has_left(state, filtered, scene.frame.image_size)
    placement = Placement(
        boxes=filtered,
        # A track that starts with its shot is as proven as any can be.
        agreement=jnp.where(scene.matches.born, new_shot, overlap),
        gone=has_left | scene_break.suspected,
    )
    trace = scene.matches.trace._replace(camera_shift=jolt + jitter, cut=scene_break.suspected)
    return state, scene._replace(matches=scene.matches._replace(trace=trace), placement=placement)


FOLLOWING = Layer("plus_tracker", (FollowSettings, SlotSettings), _init, _step)
