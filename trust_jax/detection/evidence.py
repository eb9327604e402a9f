"""trust_plus's answer for each track: its confidence and class, filtered over its history.

A score never exceeds the best that the detector gave the track, so repetition alone creates no
certainty. Doubts lower it, in units of the stream's own spread of logits, so that the same
settings suit any detector's calibration.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.compose import Layer
from trust_jax.detection.scene import Scene
from trust_jax.detection.slots import SlotSettings
from trust_jax.filters.arrays import TINY, select, to_simplex
from trust_jax.filters.assignment import UNMATCHED, put
from trust_jax.filters.running import RunningMean
from trust_jax.settings import Settings, number
from trust_jax.types import DetectorSpec

FULL_AGREEMENT = 0.85
"""A track whose predictions overlap its boxes this well is not doubted at all."""

_MIN_SPREAD = 0.75
_SPREAD_SECONDS = 10.0
_SAME_OBJECT_IOU = 0.84
_RISE_WEIGHT, _DIP_WEIGHT = 0.7, 0.1
_MIN_RUNNER_UP, _MAX_RUNNER_UP = 0.1, 0.24


class EvidenceSettings(Settings):
    weak_score: float = number()  # A track gets its id once it scores this.
    history_seconds: float = number(0.302, within=(1e-3, 1e3), search=(0.2, 2))
    disagreement_penalty: float = number(2.458, within=(0, 100), search=(0, 4))
    miss_penalty: float = number(0.3, within=(0, 100), search=(0, 2))
    idle_penalty: float = number(3.0, within=(0, 100), search=(0, 8))  # Per second.
    coast_seconds: float = number(1.0, within=(0, 1e3))
    class_seconds: float = number(2.0, within=(1e-3, 1e3), search=(0.5, 5))
    runner_up_weight: float = number(1.0)


class Evidence(NamedTuple):
    logit: RunningMean
    agreement: RunningMean
    latest_logit: Float[Array, " tracks"]
    votes: Float[Array, "tracks classes"]
    hidden: Bool[Array, " tracks"]  # Judged gone since its last box.
    public_ids: Int[Array, " tracks"]
    next_id: Int[Array, ""]
    moments: RunningMean  # Of the stream's logits and their squares.


def to_logit(scores: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return jax.scipy.special.logit(jnp.clip(scores, 1e-6, 1 - 1e-6))


def logit_moments(scores: Float[Array, " n"]) -> Float[Array, " 2"]:
    """The score-weighted means of the logits and of their squares."""
    logits = to_logit(scores)
    return jnp.sum(jnp.stack([logits, logits**2]) * to_simplex(scores), axis=-1)


def logit_spread(moments: Float[Array, "*n 2"]) -> Float[Array, "*n"]:
    """The unit of doubt: the standard deviation of the logits."""
    return jnp.sqrt(jnp.maximum(moments[..., 1] - moments[..., 0] ** 2, _MIN_SPREAD**2))


def fading(missed_for: Float[Array, "*n"], limit: float) -> Float[Array, "*n"]:
    """Falls from 1 to 0 at `limit` seconds. No doubt on the logit would fade a score of 1."""
    return jnp.maximum(1 - (missed_for / (limit + TINY)) ** 2, 0)


def runner_up(
    belief: Float[Array, "n classes"], latest: Float[Array, "n classes"]
) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """A track's second-best class, and the share of its score that a box for that class gets.

    The cap keeps such a box under every usual threshold. NumPy inputs stay on the host.
    """
    is_other = np.arange(belief.shape[-1]) != belief.argmax(axis=-1)[:, None]
    others = is_other * (belief + latest) / 2
    chance = others.max(axis=-1).clip(max=_MAX_RUNNER_UP)
    return others.argmax(axis=-1), (chance >= _MIN_RUNNER_UP) * chance


def converged(placed: Float[Array, "n 4"], scores: Float[Array, " n"]) -> Bool[Array, " n"]:
    """Which tracks lie on a stronger one, as they can although their boxes passed NMS."""
    same_object = boxes.iou(placed[:, None], placed) > _SAME_OBJECT_IOU
    return (same_object & (scores[:, None] > scores)).any(axis=0)


def _init(spec: DetectorSpec, _: EvidenceSettings, slots: SlotSettings) -> Evidence:
    zeros = jnp.zeros(slots.max_tracks)
    return Evidence(
        logit=RunningMean(zeros, zeros),
        agreement=RunningMean(zeros, zeros),
        latest_logit=zeros,
        votes=jnp.zeros((slots.max_tracks, spec.num_classes)),
        hidden=jnp.zeros_like(zeros, bool),
        public_ids=jnp.full(slots.max_tracks, UNMATCHED),
        next_id=jnp.zeros((), jnp.int32),
        moments=RunningMean(jnp.zeros(2), jnp.zeros(())),
    )


def _absorb(state: Evidence, scene: Scene, settings: EvidenceSettings) -> Evidence:
    assert scene.matches is not None and scene.placement is not None
    queries, seconds = scene.matched_queries, scene.clock.observed_interval
    seen, old = queries != UNMATCHED, ~scene.matches.born
    scores = scene.matches.trace.scores
    logits = to_logit(scores)
    kept = old * jnp.exp(-seconds / settings.history_seconds)
    votes = (old * jnp.exp(-seconds / settings.class_seconds))[:, None] * state.votes
    votes += scores[:, None] ** 2 * scene.matches.trace.class_probs
    return state._replace(
        logit=state.logit.add(logits, jnp.sqrt(scores), kept),
        agreement=state.agreement.add(scene.placement.agreement, seen, kept),
        latest_logit=jnp.where(seen, logits, state.latest_logit),
        votes=votes,
        hidden=~seen & (state.hidden | scene.placement.gone),
        public_ids=jnp.where(old, state.public_ids, UNMATCHED),
        moments=state.moments.add(
            logit_moments(scores), scores.sum(), jnp.exp(-seconds / _SPREAD_SECONDS)
        ),
    )


def _confidence(
    state: Evidence, idle: Float[Array, " tracks"], settings: EvidenceSettings
) -> Float[Array, " tracks"]:
    # A dip says less than a rise does: occlusion and blur cause dips, and clutter seldom rises.
    change = state.latest_logit - state.logit.mean
    logit = state.logit.mean + jnp.where(change > 0, _RISE_WEIGHT, _DIP_WEIGHT) * change
    # Half a box of full agreement, so that a newborn track is doubted but not buried.
    agreement = state.agreement.add(1, 0.5, 1).mean
    doubt = settings.disagreement_penalty * jnp.maximum(FULL_AGREEMENT - agreement, 0)
    doubt += jnp.where(idle > 0, settings.miss_penalty + settings.idle_penalty * idle, 0)
    score = jax.nn.sigmoid(logit - logit_spread(state.moments.mean) * doubt)
    return score * fading(idle, settings.coast_seconds)


def _step(
    state: Evidence, scene: Scene, settings: EvidenceSettings, slots: SlotSettings
) -> tuple[Evidence, Scene]:
    assert scene.matches is not None and scene.placement is not None
    state = _absorb(state, scene, settings)
    queries, found = scene.matched_queries, scene.detections
    seen, idle = queries != UNMATCHED, scene.matches.idle
    scores, probs = _confidence(state, idle, settings), to_simplex(state.votes)
    labels = probs.argmax(axis=-1)

    named = seen & (state.public_ids == UNMATCHED) & (scores >= settings.weak_score)
    ids = jnp.where(named, state.next_id + jnp.cumsum(named) - 1, state.public_ids)
    state = state._replace(public_ids=ids, next_id=state.next_id + named.sum())

    placed = boxes.clip(scene.placement.boxes, scene.frame.image_size)
    placed = select(boxes.area(placed) > 0, placed, scene.matches.trace.boxes)
    coasts = ~seen & ~state.hidden & ~scene.clock.is_stale(slots.track_seconds)
    rank = scores * (seen | (coasts & (scene.matches.trace.keys != UNMATCHED)))
    scores *= jnp.where(converged(placed, rank), scene.settings.duplicate_weight, 1)
    second, share = runner_up(probs, scene.matches.trace.class_probs)
    trace = scene.matches.trace._replace(runner_up_weight=jnp.asarray(settings.runner_up_weight))
    scene = scene._replace(
        matches=scene.matches._replace(trace=trace),
        detections=found._replace(
            boxes=put(found.boxes, queries, placed),
            scores=put(found.scores, queries, scores),
            labels=put(found.labels, queries, labels),
            class_probs=put(found.class_probs, queries, probs),
            track_ids=put(found.track_ids, queries, ids),
        ),
    )
    rows = scene.coasting(coasts * scores, probs, ids)
    # A track that has a box does not need its own row, which can hold its second-best class.
    alternative = rows._replace(
        boxes=placed,
        scores=settings.runner_up_weight * share * scores,
        labels=second,
        track_ids=jnp.full_like(ids, UNMATCHED),
        source_query=queries,
        valid=seen,
    )
    return state, scene.with_rows(select(seen, alternative, rows))


EVIDENCE = Layer("plus_rescoring", (EvidenceSettings, SlotSettings), _init, _step)
