"""The default method's score and class for each track, filtered over the track's history.

    score = sigmoid(mean logit - spread x penalty)

The mean never exceeds the track's best logit, so repetition alone creates no certainty. The spread
is the standard deviation of the stream's logits, so the same penalties suit any detector.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.info import Tracks, with_track_rows
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.plus.tracker import MotionFit
from trust_jax.detection.slots import SlotSettings
from trust_jax.filters.arrays import TINY, select, to_simplex
from trust_jax.filters.assignment import UNMATCHED, put
from trust_jax.filters.running import RunningMean
from trust_jax.settings import number
from trust_jax.types import Detections, DetectorSpec

_FULL_AGREEMENT = 0.85  # A track whose predictions overlap its boxes this well has no penalty.
_MIN_SPREAD = 0.75
_SPREAD_SECONDS = 10.0
_SAME_OBJECT_IOU = 0.84
_RISE_WEIGHT, _DIP_WEIGHT = 0.7, 0.1
_MIN_RUNNER_UP, _MAX_RUNNER_UP = 0.1, 0.24  # The cap is under every default threshold.

Values = Float[Array, "*n"]
Probs = Float[Array, "*n classes"]


class PlusRescoringSettings(SlotSettings):
    weak_score: float = number("weak")  # A track gets its id once it scores this.
    history_seconds: float = number(0.302, within=(1e-3, 1e3), search=(0.2, 2))
    disagreement_penalty: float = number(2.458, within=(0, 100), search=(0, 4))
    miss_penalty: float = number(0.3, within=(0, 100), search=(0, 2))
    idle_penalty: float = number(3.0, within=(0, 100), search=(0, 8))  # Per second.
    coast_seconds: float = number(1.0, within=(0, 1e3))
    class_seconds: float = number(2.0, within=(1e-3, 1e3), search=(0.5, 5))
    runner_up_weight: float = number(1.0)


class History(NamedTuple):
    logit: RunningMean
    agreement: RunningMean  # Of the overlaps between a track's predictions and its boxes.
    latest_logit: Float[Array, " tracks"]
    votes: Float[Array, "tracks classes"]
    hidden: Bool[Array, " tracks"]  # Whether it has left the view since its last box.
    public_ids: Int[Array, " tracks"]
    next_id: Int[Array, ""]
    moments: RunningMean  # Of the whole stream's logits and their squares.


def to_logit(scores: Values) -> Values:
    return jax.scipy.special.logit(jnp.clip(scores, 1e-6, 1 - 1e-6))


def logit_moments(scores: Float[Array, " n"]) -> Float[Array, " 2"]:
    """The score-weighted means of the logits and of their squares."""
    logits = to_logit(scores)
    return jnp.sum(jnp.stack([logits, logits**2]) * to_simplex(scores), axis=-1)


def track_score(logit: Values, penalty: Values, moments: Float[Array, " 2"]) -> Values:
    spread = jnp.sqrt(jnp.maximum(moments[1] - moments[0] ** 2, _MIN_SPREAD**2))
    return jax.nn.sigmoid(logit - spread * penalty)


def disagreement(agreement: RunningMean, prior: ArrayLike) -> Values:
    """How far the mean overlap falls short. The `prior` counts as half a box, for short tracks."""
    return jnp.maximum(_FULL_AGREEMENT - agreement.add(prior, 0.5, 1).mean, 0)


def fading(missed_for: Values, limit: float) -> Values:
    """A factor that falls from 1 to 0 at `limit` seconds, as no penalty would fade a score of 1."""
    return jnp.maximum(1 - (missed_for / (limit + TINY)) ** 2, 0)


def class_votes(scores: Values, probs: Probs) -> Probs:
    return scores[..., None] ** 2 * probs


def runner_up(rows: Detections, latest: Probs, weight: ArrayLike) -> Detections:
    """Returns an untracked copy of each row for its second-best class, with a low score.

    That class is judged by the mean of the track's belief and the detector's `latest`.
    NumPy inputs stay on the host.
    """
    is_other = np.arange(latest.shape[-1]) != rows.labels[:, None]
    others = is_other * (rows.class_probs + latest) / 2
    chance = others.max(axis=-1).clip(max=_MAX_RUNNER_UP)
    return rows._replace(
        scores=weight * (chance >= _MIN_RUNNER_UP) * chance * rows.scores,
        labels=others.argmax(axis=-1),
        track_ids=rows.track_ids.clip(max=UNMATCHED),
    )


def converged(placed: Float[Array, "n 4"], scores: Float[Array, " n"]) -> Bool[Array, " n"]:
    """Which tracks lie on a stronger one, as they can after filtering although they passed NMS."""
    same_object = boxes.iou(placed[:, None], placed) > _SAME_OBJECT_IOU
    return (same_object & (scores[:, None] > scores)).any(axis=0)


def _init(spec: DetectorSpec, settings: PlusRescoringSettings) -> History:
    zeros = jnp.zeros(settings.max_tracks)
    return History(
        logit=RunningMean(zeros, zeros),
        agreement=RunningMean(zeros, zeros),
        latest_logit=zeros,
        votes=jnp.zeros((settings.max_tracks, spec.num_classes)),
        hidden=jnp.zeros_like(zeros, bool),
        public_ids=jnp.full(settings.max_tracks, UNMATCHED),
        next_id=jnp.zeros((), jnp.int32),
        moments=RunningMean(jnp.zeros(2), jnp.zeros(())),
    )


def _update(history: History, context: Context[PlusRescoringSettings]) -> History:
    """Fades the history, clears it in the slots of new tracks, and adds this frame's boxes."""
    settings, tracks, fit = context.settings, context[Tracks], context[MotionFit]
    seconds, old, scores = context.clock.observed_interval, ~tracks.born, tracks.trace.scores
    logits, kept = to_logit(scores), old * jnp.exp(-seconds / settings.history_seconds)
    votes = (old * jnp.exp(-seconds / settings.class_seconds))[:, None] * history.votes
    return history._replace(
        logit=history.logit.add(logits, jnp.sqrt(scores), kept),
        agreement=history.agreement.add(fit.overlap, tracks.seen, kept),
        latest_logit=jnp.where(tracks.seen, logits, history.latest_logit),
        votes=votes + class_votes(scores, tracks.trace.class_probs),
        hidden=~tracks.seen & (history.hidden | fit.gone),
        public_ids=jnp.where(old, history.public_ids, UNMATCHED),
        moments=history.moments.add(
            logit_moments(scores), scores.sum(), jnp.exp(-seconds / _SPREAD_SECONDS)
        ),
    )


def _scores(history: History, idle: Values, settings: PlusRescoringSettings) -> Values:
    # The score follows a rise more than a dip: occlusion and blur cause dips in true objects.
    change = history.latest_logit - history.logit.mean
    logit = history.logit.mean + jnp.where(change > 0, _RISE_WEIGHT, _DIP_WEIGHT) * change
    penalty = settings.disagreement_penalty * disagreement(history.agreement, prior=1)
    penalty += jnp.where(idle > 0, settings.miss_penalty + settings.idle_penalty * idle, 0)
    return track_score(logit, penalty, history.moments.mean) * fading(idle, settings.coast_seconds)


def _step(
    history: History, found: Detections, context: Context[PlusRescoringSettings]
) -> tuple[History, Detections]:
    settings, tracks, history = context.settings, context[Tracks], _update(history, context)
    trace, seen = tracks.trace, tracks.seen
    scores, probs = _scores(history, tracks.idle, settings), to_simplex(history.votes)

    named = seen & (history.public_ids == UNMATCHED) & (scores >= settings.weak_score)
    ids = jnp.where(named, history.next_id + jnp.cumsum(named) - 1, history.public_ids)
    history = history._replace(public_ids=ids, next_id=history.next_id + named.sum())

    placed = boxes.clip(tracks.boxes, trace.image_size)
    placed = select(boxes.area(placed) > 0, placed, trace.boxes)
    coasts = ~seen & ~history.hidden & ~context.clock.is_stale(settings.track_seconds)
    rank = scores * (seen | (coasts & (trace.keys != UNMATCHED)))
    scores *= jnp.where(converged(placed, rank), settings.duplicate_weight, 1)

    # A track with a box is output in its query's row, which frees its own for the runner-up.
    tracked = Detections(placed, scores, probs.argmax(axis=-1), probs, ids, trace.queries, seen)
    changed = ("boxes", "scores", "labels", "class_probs", "track_ids")
    found = found._replace(
        **{x: put(getattr(found, x), trace.queries, getattr(tracked, x)) for x in changed}
    )
    second = runner_up(tracked, trace.class_probs, settings.runner_up_weight)
    rows = select(seen, second, tracks.predicted_rows(coasts * scores, probs, ids))
    return history, with_track_rows(found, rows)


PLUS_RESCORING = Layer(
    "plus_rescoring", _step, _init, PlusRescoringSettings, needs=(Tracks, MotionFit)
)
"""Gives each tracked box its track's score, class and filtered box, and bridges short misses."""
