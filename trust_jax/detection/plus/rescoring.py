"""The default method's score, box and id for each track, given the track's history.

    score = sigmoid(mean logit - spread x penalty)

The mean never exceeds the track's best logit, so repetition alone creates no certainty. No penalty
hides a box that the detector is sure of.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.info import Tracks, with_track_rows
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.plus import scores as scale
from trust_jax.detection.plus.scores import Values
from trust_jax.detection.plus.tracker import PlusTrackerSettings, TrackFit
from trust_jax.filters.arrays import TINY, select
from trust_jax.filters.assignment import UNMATCHED, put
from trust_jax.filters.running import RunningMean
from trust_jax.settings import number
from trust_jax.types import Detections, DetectorSpec

SAME_OBJECT_IOU = 0.84
"""A track that overlaps a stronger one by more is a duplicate, as it can be after filtering."""

MIN_FILTERED_IOU = 0.5
"""A filtered box that overlaps the detector's less than this gives way to it."""

_FULL_AGREEMENT = 0.81  # A track whose predictions overlap its boxes this well has no penalty.
_AGREEMENT_PRIOR = 0.5  # In boxes that agree fully.
_SPREAD_SECONDS = 10.0
_RISE_WEIGHT, _DIP_WEIGHT = 0.68, 0.19
_UNCERTAINTY_PENALTY = 2.7
_OCCLUSION_EXCUSE = 0.63  # The share of `idle_penalty` that a track behind another is spared.
_MAX_COASTING_LOGIT = 3.5
_MIN_COASTING_HITS = 3


class PlusRescoringSettings(PlusTrackerSettings):
    id_score: float = number(0.0)  # A track gets its id once it scores this; 0: confident_score.
    history_seconds: float = number(0.63, within=(1e-3, 1e3), search=(0.2, 2))
    disagreement_penalty: float = number(2.1, within=(0, 100), search=(0, 4))
    miss_penalty: float = number(0.0, within=(0, 100), search=(0, 2))
    idle_penalty: float = number(1.5, within=(0, 100), search=(0, 8))  # Per second.
    coast_seconds: float = number(1.0, within=(0, 1e3))


class History(NamedTuple):
    logit: RunningMean
    agreement: RunningMean  # Of the overlaps between a track's predictions and its boxes.
    latest_logit: Float[Array, " tracks"]
    hidden: Bool[Array, " tracks"]  # Whether it has left the view since its last box.
    public_ids: Int[Array, " tracks"]
    next_id: Int[Array, ""]
    moments: Float[Array, "classes 3"]  # Of the whole stream's logits.
    extent: Float[Array, " 4"]  # The image and all the detector's boxes, in image sizes.


def _init(spec: DetectorSpec, settings: PlusRescoringSettings) -> History:
    zeros = jnp.zeros(settings.max_tracks)
    return History(
        logit=RunningMean(zeros, zeros),
        agreement=RunningMean(zeros, zeros),
        latest_logit=zeros,
        hidden=jnp.zeros_like(zeros, bool),
        public_ids=jnp.full(settings.max_tracks, UNMATCHED),
        next_id=jnp.zeros((), jnp.int32),
        moments=jnp.zeros((spec.num_classes, 3)),
        extent=jnp.array([0.0, 0.0, 1.0, 1.0]),
    )


def _update(history: History, context: Context[PlusRescoringSettings]) -> History:
    """Fades the history, clears it in the slots of new tracks, and adds this frame's boxes."""
    settings, tracks, fit = context.settings, context[Tracks], context[TrackFit]
    seconds, old, trace = context.clock.observed_interval, ~tracks.born, tracks.trace
    logits, kept = scale.to_logit(trace.scores), old * jnp.exp(-seconds / settings.history_seconds)
    reached = jnp.vstack([history.extent, trace.boxes / jnp.tile(trace.image_size, 2)])
    latest = logits
    if context.frame.view is not None:  # Views alternate, and a box must not blink with them.
        latest += kept / 2 * (history.latest_logit - logits)
    return history._replace(
        logit=history.logit.add(logits, trace.scores, kept),
        agreement=history.agreement.add(fit.overlap, tracks.seen, kept),
        latest_logit=jnp.where(tracks.seen, latest, history.latest_logit),
        hidden=~tracks.seen & (history.hidden | fit.gone),
        public_ids=jnp.where(old, history.public_ids, UNMATCHED),
        moments=jnp.exp(-seconds / _SPREAD_SECONDS) * history.moments
        + scale.logit_moments(trace.scores, fit.class_probs),
        extent=boxes.hull(reached),
    )


def _scores(history: History, placed: boxes.Boxes, context: Context) -> Values:
    settings, tracks, fit = context.settings, context[Tracks], context[TrackFit]
    given, missed = tracks.trace.scores, tracks.idle > 0
    spread = scale.spread(history.moments[fit.class_probs.argmax(axis=-1)])

    # The score follows a rise more than a dip: occlusion and blur cause dips in true objects.
    change = history.latest_logit - history.logit.mean
    logit = history.logit.mean + jnp.where(change > 0, _RISE_WEIGHT, _DIP_WEIGHT) * change
    agreement = history.agreement.add(1, _AGREEMENT_PRIOR, 1).mean
    doubt = spread * settings.disagreement_penalty * jnp.maximum(_FULL_AGREEMENT - agreement, 0)
    logit -= doubt

    # Rows are the tracks in front: those with a box, and stronger unless the column has none.
    in_front = tracks.seen[:, None] & (~tracks.seen | (logit[:, None] > logit))
    shared, area = in_front * boxes.intersection(placed[:, None], placed), boxes.area(placed) + TINY
    crowding = jnp.max(shared / (area[:, None] + area - shared), axis=0)
    covered = jnp.max(shared * jnp.minimum(given / settings.score_ceiling, 1)[:, None], 0) / area

    penalty = settings.miss_penalty + _UNCERTAINTY_PENALTY * fit.uncertainty
    penalty += settings.idle_penalty * tracks.idle * (1 - _OCCLUSION_EXCUSE * covered)
    coasting = jnp.minimum(logit, _MAX_COASTING_LOGIT) - spread * penalty
    # Between passes, a box ranks lower where the pixels did not confirm its move.
    unchecked = ~context.clock.observed * spread * fit.lost if context.frame.motion else 0
    scores = jax.nn.sigmoid(jnp.where(missed, coasting, logit) - unchecked)
    scores *= scale.fading(tracks.idle, settings.coast_seconds)
    # A track too short to have a velocity would leave a trail, so it coasts under the threshold.
    scores *= jnp.where(missed & (tracks.hits < _MIN_COASTING_HITS), settings.confident_score, 1)
    # Disagreement decides whether a track is shown, but says little of its rank.
    ranked = scores / (scores + (1 - scores) * jnp.exp(-doubt) + TINY)
    withheld = jnp.minimum(ranked, settings.confident_score * (0.9 + 0.1 * ranked))
    scores = jnp.where(scores >= settings.confident_score, ranked, jnp.maximum(withheld, scores))
    scores *= jnp.where(crowding > SAME_OBJECT_IOU, settings.duplicate_weight, 1)
    least = scale.least_score(given, settings.confident_score, settings.score_ceiling)
    return jnp.maximum(scores, least)


def _step(
    history: History, found: Detections, context: Context[PlusRescoringSettings]
) -> tuple[History, Detections]:
    settings, tracks, history = context.settings, context[Tracks], _update(history, context)
    trace, seen, probs = tracks.trace, tracks.seen, context[TrackFit].class_probs
    placed = boxes.clip_to(tracks.boxes, history.extent * jnp.tile(trace.image_size, 2))
    strayed = seen & (boxes.iou(placed, trace.boxes) < MIN_FILTERED_IOU)
    placed = select(strayed, trace.boxes, placed)
    scores = _scores(history, placed, context)

    id_score = jnp.where(settings.id_score > 0, settings.id_score, settings.confident_score)
    named = seen & (history.public_ids == UNMATCHED) & (scores >= id_score)
    ids = jnp.where(named, history.next_id + jnp.cumsum(named) - 1, history.public_ids)
    history = history._replace(public_ids=ids, next_id=history.next_id + named.sum())

    # A track with a box is output in its query's row, and one that coasts in its own.
    tracked = Detections(placed, scores, probs.argmax(axis=-1), probs, ids, trace.queries, seen)
    changed = ("boxes", "scores", "labels", "class_probs", "track_ids")
    found = found._replace(
        **{x: put(getattr(found, x), trace.queries, getattr(tracked, x)) for x in changed}
    )
    coasts = ~seen & ~history.hidden
    # Without an id it has never been shown, and a miss is no reason to begin.
    scores = jnp.where(ids == UNMATCHED, jnp.minimum(scores, 0.99 * id_score), scores)
    rows = tracks.predicted_rows(coasts * scores, probs, ids)._replace(boxes=placed)
    return history, with_track_rows(found, rows)


PLUS_RESCORING = Layer(
    "plus_rescoring", _step, _init, PlusRescoringSettings, needs=(Tracks, TrackFit)
)
"""Gives each tracked box its track's score, class and filtered box, and bridges short misses."""
