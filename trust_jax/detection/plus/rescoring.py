"""The default method's score, box and id for each track, given the track's history.

    score = sigmoid(level - spread x penalty)

The level never exceeds the track's best logit, so repetition alone creates no certainty. No penalty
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
from trust_jax.filters.arrays import select
from trust_jax.filters.assignment import UNMATCHED, put
from trust_jax.filters.running import RunningMean
from trust_jax.settings import number
from trust_jax.types import Detections, DetectorSpec

SAME_OBJECT_IOU = 0.84
"""A track that overlaps a stronger one by more is a duplicate, as it can be after filtering."""

MIN_FILTERED_IOU = 0.5
"""A filtered box that overlaps the detector's less than this gives way to it."""

_SPREAD_SECONDS = 10.0
_MIN_COASTING_HITS = 3


class Constants(NamedTuple):
    """What `experiments.plus.fit` searches, besides `disagreement_penalty`."""

    dip_weight: float = 0.29
    lift: float = 0.38
    full_agreement: float = 0.88  # Predictions that overlap their boxes this well add no doubt.
    agreement_prior: float = 1.2  # In boxes that agree fully.
    uncertainty_penalty: float = 2.2


FITTED = Constants()


class PlusRescoringSettings(PlusTrackerSettings):
    id_score: float = number(0.0)  # A track gets its id once it scores this; 0: confident_score.
    history_seconds: float = number(0.63, within=(1e-3, 1e3), search=(0.2, 2))
    disagreement_penalty: float = number(3.0, within=(0, 100), search=(0, 6))
    miss_penalty: float = number(0.0, within=(0, 100), search=(0, 2))
    idle_penalty: float = number(1.5, within=(0, 100), search=(0, 8))  # Per second.
    coast_seconds: float = number(1.0, within=(0, 1e3))


class History(NamedTuple):
    logit: RunningMean
    agreement: RunningMean  # Of the overlaps between a track's predictions and its boxes.
    latest_logit: Float[Array, " tracks"]
    peak_logit: Float[Array, " tracks"]
    named: Bool[Array, "tracks classes"]  # The classes that the detector has given its boxes.
    hidden: Bool[Array, " tracks"]  # Whether it has left the view since its last box.
    public_ids: Int[Array, " tracks"]
    next_id: Int[Array, ""]
    moments: Float[Array, "classes 3"]  # Of the whole stream's logits.
    extent: Float[Array, " 4"]  # The image and all the detector's boxes, in image sizes.


class Evidence(NamedTuple):
    """All that a track's score follows from, in one frame."""

    given: Values  # The score of its box, or 0.
    mean_logit: Values
    latest_logit: Values
    peak_logit: Values
    agreement: RunningMean
    spread: Values
    hits: Int[Array, " *n"]
    idle: Values
    uncertainty: Values
    unchecked: Values  # Between passes, how far the pixels failed to confirm its move.
    is_duplicate: Bool[Array, " *n"]


def _init(spec: DetectorSpec, settings: PlusRescoringSettings) -> History:
    zeros = jnp.zeros(settings.max_tracks)
    return History(
        logit=RunningMean(zeros, zeros),
        agreement=RunningMean(zeros, zeros),
        latest_logit=zeros,
        peak_logit=zeros,
        named=jnp.zeros((settings.max_tracks, spec.num_classes), bool),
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
    peak = history.peak_logit - scale.PEAK_FADING * seconds
    return history._replace(
        logit=history.logit.add(logits, trace.scores, kept),
        agreement=history.agreement.add(fit.overlap, tracks.seen, kept),
        latest_logit=jnp.where(tracks.seen, latest, history.latest_logit),
        peak_logit=jnp.where(old, jnp.maximum(peak, logits), logits),
        named=(old[:, None] & history.named) | scale.top_class(trace.class_probs),
        hidden=~tracks.seen & (history.hidden | fit.gone),
        public_ids=jnp.where(old, history.public_ids, UNMATCHED),
        moments=jnp.exp(-seconds / _SPREAD_SECONDS) * history.moments
        + scale.logit_moments(trace.scores, fit.class_probs),
        extent=boxes.hull(reached),
    )


def _evidence(history: History, placed: boxes.Boxes, context: Context) -> Evidence:
    tracks, fit, logit = context[Tracks], context[TrackFit], history.logit.mean
    # Rows are the tracks in front: those with a box, and stronger unless the column has none.
    in_front = tracks.seen[:, None] & (~tracks.seen | (logit[:, None] > logit))
    is_behind = in_front & (boxes.iou(placed[:, None], placed) > SAME_OBJECT_IOU)
    is_carried = ~context.clock.observed & (context.frame.motion is not None)
    return Evidence(
        given=tracks.trace.scores,
        mean_logit=logit,
        latest_logit=history.latest_logit,
        peak_logit=history.peak_logit,
        agreement=history.agreement,
        spread=scale.spread(history.moments[fit.class_probs.argmax(axis=-1)]),
        hits=tracks.hits,
        idle=tracks.idle,
        uncertainty=fit.uncertainty,
        unchecked=jnp.broadcast_to(is_carried * fit.lost, logit.shape),
        is_duplicate=is_behind.any(axis=0),
    )


def score(track: Evidence, settings: PlusRescoringSettings, constants: Constants) -> Values:
    """Step 7 of the equations in docs/methods.md."""
    # The score follows a rise at once, but not a dip, which occlusion and blur cause.
    dip, missed = jnp.maximum(track.mean_logit - track.latest_logit, 0), track.idle > 0
    logit = track.latest_logit + (1 - constants.dip_weight) * dip
    logit = scale.lifted(logit, track.peak_logit, track.spread, constants.lift)
    agreement = track.agreement.add(1, constants.agreement_prior, 1).mean
    disagreement = jnp.maximum(constants.full_agreement - agreement, 0)
    doubt = track.spread * settings.disagreement_penalty * disagreement

    penalty = settings.miss_penalty + constants.uncertainty_penalty * track.uncertainty
    penalty = missed * (penalty + settings.idle_penalty * track.idle) + track.unchecked
    scores = jax.nn.sigmoid(logit - doubt - track.spread * penalty)
    scores *= scale.fading(track.idle, settings.coast_seconds)
    # A track too short to have a velocity would leave a trail, so it coasts under the threshold.
    scores *= jnp.where(missed & (track.hits < _MIN_COASTING_HITS), settings.confident_score, 1)
    scores = scale.ranked(scores, doubt, settings.confident_score)
    scores *= jnp.where(track.is_duplicate, settings.duplicate_weight, 1)
    least = scale.least_score(track.given, settings.confident_score, settings.score_ceiling)
    return jnp.maximum(scores, least)


def _step(
    history: History,
    found: Detections,
    context: Context[PlusRescoringSettings],
    constants: Constants = FITTED,
) -> tuple[History, Detections, Evidence]:
    settings, tracks, history = context.settings, context[Tracks], _update(history, context)
    trace, seen, votes = tracks.trace, tracks.seen, context[TrackFit].class_probs
    probs = scale.with_class_prior(votes, history.named, tracks.hits, history.moments)
    placed = boxes.clip_to(tracks.boxes, history.extent * jnp.tile(trace.image_size, 2))
    strayed = seen & (boxes.iou(placed, trace.boxes) < MIN_FILTERED_IOU)
    placed = select(strayed, trace.boxes, placed)
    evidence = _evidence(history, placed, context)
    scores = score(evidence, settings, constants)

    id_score = jnp.where(settings.id_score > 0, settings.id_score, settings.confident_score)
    is_new = seen & (history.public_ids == UNMATCHED) & (scores >= id_score)
    ids = jnp.where(is_new, history.next_id + jnp.cumsum(is_new) - 1, history.public_ids)
    history = history._replace(public_ids=ids, next_id=history.next_id + is_new.sum())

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
    return history, with_track_rows(found, rows), evidence


PLUS_RESCORING = Layer(
    "plus_rescoring", _step, _init, PlusRescoringSettings, (Tracks, TrackFit), provides=(Evidence,)
)
"""Gives each tracked box its track's score, class and filtered box, and bridges short misses."""
