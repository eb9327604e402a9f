"""trust_plus's tracker. It follows weak boxes too, so that each has a history when it matters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes, camera
from trust_jax.detection.compose import Layer
from trust_jax.detection.scene import Placement, Scene
from trust_jax.detection.slots import Slots, SlotSettings
from trust_jax.filters.arrays import TINY, einsum, to_sphere
from trust_jax.filters.assignment import UNMATCHED, assign, invert, put, take
from trust_jax.filters.motion_bank import MotionBank, measurement_noise
from trust_jax.filters.running import RunningMean
from trust_jax.settings import Settings, number
from trust_jax.types import DetectorSpec

_MIN_BIRTH_STRENGTH = 0.05
_RESERVED_SLOTS = 0.2  # The share that only confident boxes may take.
_NEWBORN_PULL = 0.375
_FAINT = 0.02  # Strengths under this count as alike.
_LEAVING_SECONDS = 0.15  # How long a track coasts out through the edge.
_STRENGTH_SECONDS = 0.5
_APPEARANCE_SECONDS = 0.1


class FollowSettings(Settings):
    score_ceiling: float = number(within=(1e-3, 1))
    min_affinity: float = number(0.25, search=(0.1, 0.4))
    appearance_sharpness: float = number(4.0, within=(0, 100), search=(0, 12))
    strength_sharpness: float = number(0.2, within=(0, 100))
    camera_weight: float = number(1.0)


class Following(NamedTuple):
    slots: Slots
    bank: MotionBank
    appearance: Float[Array, "tracks dim"]
    strength: RunningMean  # Of the scores, as a share of the detector's ceiling.


class _Candidates(NamedTuple):
    boxes: Float[Array, "candidates 4"]
    strength: Float[Array, " candidates"]
    confident: Bool[Array, " candidates"]
    features: Float[Array, "candidates dim"]


def _init(spec: DetectorSpec, _: FollowSettings, slots: SlotSettings) -> Following:
    zeros = jnp.zeros(slots.max_tracks)
    appearance = jnp.zeros((slots.max_tracks, spec.feature_dim))
    return Following(
        Slots.start(slots), MotionBank.start(len(zeros)), appearance, RunningMean(zeros, zeros)
    )


def _associate(
    settings: FollowSettings, state: Following, predicted: boxes.Boxes, found: _Candidates
) -> Int[Array, " tracks"]:
    """One matching by overlap, look and strength, in which strong pairs take precedence."""
    # A newborn track has no velocity yet, so it is assumed to have moved towards each box.
    drawn = jnp.where(state.slots.hits < 2, _NEWBORN_PULL, 0)[:, None, None]
    towards = (
        jnp.tile(boxes.centres(found.boxes), 2) - jnp.tile(boxes.centres(predicted), 2)[:, None]
    )
    overlap = boxes.iou(predicted[:, None] + drawn * towards, found.boxes)
    strength = state.strength.mean[:, None]
    contrast = jnp.log(strength + _FAINT) - jnp.log(found.strength + _FAINT)
    unlike = settings.strength_sharpness * jnp.abs(contrast)
    if found.features.size:
        cosine = einsum("td,kd->tk", state.appearance, found.features)
        # A cosine of exactly 0 comes from a box without features, which is no evidence.
        unlike += settings.appearance_sharpness * jnp.where(cosine == 0, 0, 1 - cosine)
    affinity = overlap * jnp.exp(-unlike)
    precedence = state.slots.live[:, None] * jnp.sqrt(strength) * jnp.sqrt(found.strength)
    return assign((affinity - settings.min_affinity) * precedence)


def _may_start(slots: Slots, found: _Candidates, claimed: Bool[Array, " candidates"]) -> Array:
    weak = ~claimed & (found.strength >= _MIN_BIRTH_STRENGTH)
    spare = jnp.sum(~slots.live) - int(_RESERVED_SLOTS * len(slots.live))
    return found.confident | (weak & (jnp.cumsum(weak) <= spare))


def _leaving(box: boxes.Boxes, velocity: Float[Array, "tracks 2"], image_size: Array) -> Array:
    """Whether a box touches the picture's edge and is moving out through it."""
    speed = velocity / boxes.sizes(box)
    low, high = box[:, :2] < 0.01 * image_size, box[:, 2:] > 0.99 * image_size
    return jnp.any((low & (speed < -0.2)) | (high & (speed > 0.2)), axis=-1)


def _step(
    state: Following, scene: Scene, settings: FollowSettings, slot_settings: SlotSettings
) -> tuple[Following, Scene]:
    scores = scene.of_candidates(scene.detections.scores)
    found = _Candidates(
        scene.of_candidates(scene.detections.boxes),
        jnp.minimum(scores / settings.score_ceiling, 1),
        (scores > 0) & (scores >= scene.settings.confident_score),
        to_sphere(scene.of_candidates(scene.frame.features)),
    )
    strength = state.strength.mean
    # Weak tracks are given up sooner.
    slots = state.slots.without_expired(slot_settings.track_seconds * (0.3 + 0.7 * strength), scene)
    sure = (strength * settings.score_ceiling >= scene.settings.confident_score) & slots.live
    expected = sure & (slots.idle == 0)

    bank = state.bank.predict(slots.live * scene.clock.interval)
    predicted = boxes.from_coordinates(bank.position)
    votes, anchors = jax.lax.top_k(expected * strength, min(camera.ANCHORS, len(strength)))
    best = slice(camera.ANCHORS)
    jolt = camera.jolt(predicted[anchors], votes > 0, found.boxes[best], found.confident[best])
    predicted += jnp.tile(settings.camera_weight * jolt, 2)
    matched = _associate(settings, state._replace(slots=slots), predicted, found)

    # At a cut, the old objects go and new ones come. No track may cross it.
    continued = take(found.strength, matched) > strength / 2
    known = take(strength, invert(matched, len(scores))) > found.strength / 2
    cut = camera.mostly_lost(expected, continued, 1) & camera.mostly_lost(found.confident, known, 1)
    slots, matched = slots.without(cut), jnp.where(cut, UNMATCHED, matched)
    restarted = ~slots.live.any() & (cut | (slots.next_id == 0))
    claimed = invert(matched, len(scores)) != UNMATCHED
    slots, scene = slots.admit(scene, matched, _may_start(slots, found, claimed))
    assert scene.matches is not None

    born, seen = scene.matches.born, scene.matches.candidate != UNMATCHED
    own = _Candidates._make(take(field, scene.matches.candidate) for field in found)
    settled = (matched != UNMATCHED) & (slots.hits > 3)
    jitter = camera.jitter(predicted, own.boxes, settled * strength * own.strength)
    predicted += jnp.tile(settings.camera_weight * jitter, 2)
    shift = settings.camera_weight * (jolt + jitter)
    seconds = scene.clock.observed_interval
    noise = measurement_noise(own.strength, strength)
    bank = bank.shift(shift).update(
        boxes.to_coordinates(own.boxes), noise, own.strength, born, seconds
    )

    new_look = jnp.where(born, 1, seen * -jnp.expm1(-seconds / _APPEARANCE_SECONDS))[:, None]
    state = Following(
        slots,
        bank,
        to_sphere(state.appearance + new_look * (own.features - state.appearance)),
        state.strength.add(own.strength, seen, ~born * jnp.exp(-seconds / _STRENGTH_SECONDS)),
    )
    filtered = boxes.from_coordinates(bank.position)
    gone = _leaving(filtered, bank.velocity[:2].T, scene.frame.image_size)
    gone &= (slots.idle > _LEAVING_SECONDS) | (
        boxes.share_inside(filtered, scene.frame.image_size) < 0.5
    )
    gone |= camera.mostly_lost(expected, continued, 3)
    placement = Placement(
        boxes=filtered,
        # Tracks that start with the stream are as proven as any can be.
        agreement=jnp.where(born, restarted, boxes.iou(predicted, own.boxes)),
        gone=scene.frame.observed & gone,
    )
    matches = scene.matches._replace(
        trace=scene.matches.trace._replace(camera_shift=shift, cut=cut)
    )
    return state, scene._replace(matches=matches, placement=placement)


FOLLOWING = Layer("following", (FollowSettings, SlotSettings), _init, _step)


def _merge(state: tuple[()], scene: Scene) -> tuple[tuple[()], Scene]:
    """Gives each candidate the weighted mean of the boxes and classes that it suppressed."""
    found = scene.detections
    share = found.scores / take(scene.of_candidates(found.scores), scene.groups, 1)

    def merged(values: Array, weights: Float[Array, " queries"]) -> Array:
        rows = jnp.column_stack([weights[:, None] * values, weights])
        sums = jax.ops.segment_sum(rows, scene.groups, len(scene.candidates))
        return put(values, scene.candidates, sums[:, :-1] / (sums[:, -1:] + TINY))

    # Only a near rival may move a box, but any may speak for another class.
    probs = merged(found.class_probs, share)
    found = found._replace(
        boxes=merged(found.boxes, share**4), class_probs=probs, labels=probs.argmax(axis=-1)
    )
    return state, scene._replace(detections=found)


MERGE_DUPLICATES = Layer("merge", (), lambda spec: (), _merge)
