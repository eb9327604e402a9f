"""How the default method reads a detector's scores, and which boxes it must show."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from trust_jax.detection.layer import CommonSettings
from trust_jax.filters.arrays import TINY, sum_by, to_simplex
from trust_jax.settings import number

Values = Float[Array, "*n"]

PEAK_FADING = 0.3
"""A track's best logit counts this much less for each second that it is away."""

_MIN_SPREAD = 0.75
_MAX_LIFT = 2.0  # In spreads.
_CLASS_PRIOR, _CLASS_PRIOR_HITS = 2.0, 10
_ROUNDING = 1e-6
_MIRRORED_VOTE = 1e-7


class CeilingSettings(CommonSettings):
    score_ceiling: float = number("ceiling", within=(1e-3, 1))


def sure_score(confident: ArrayLike, ceiling: ArrayLike) -> Values:
    """The score from which a box is always shown: 0.95 for DETR, and 0.5 for Grounding DINO."""
    return jnp.minimum(jnp.multiply(0.95, ceiling), jnp.divide(confident, 0.6)) - _ROUNDING


def least_score(given: Values, confident: Any, ceiling: Any) -> Values:
    """The floor under a box's score. It maps [sure, ceiling] onto [confident, ceiling]."""
    sure = sure_score(confident, ceiling)
    floor = confident + _ROUNDING + (given - sure) * (ceiling - confident) / (ceiling - sure)
    return jnp.where(given >= sure, jnp.minimum(given, floor), 0)


def to_logit(scores: Values) -> Values:
    return jax.scipy.special.logit(jnp.clip(scores, 1e-6, 1 - 1e-4))


def logit_moments(
    scores: Float[Array, " n"], probs: Float[Array, "n classes"]
) -> Float[Array, "classes 3"]:
    """For the boxes of each class, the score-weighted sums of 1, the logit and its square."""
    logits = to_logit(scores)
    powers = jnp.column_stack([scores, scores * logits, scores * logits**2])
    return sum_by(powers, probs.argmax(axis=-1), probs.shape[-1])


def spread(moments: Float[Array, "*n 3"]) -> Values:
    """The standard deviation of the logits: the unit in which penalties suit any detector."""
    mean, square = (moments[..., power] / (moments[..., 0] + TINY) for power in (1, 2))
    return jnp.sqrt(jnp.maximum(square - mean**2, _MIN_SPREAD**2))


def lifted(logit: Values, peak: Values, spread: Values, share: float) -> Values:
    """Raises a track's logit towards its `peak`, as a lower score mostly means a hidden object."""
    return logit + share * jnp.clip(peak - logit, 0, _MAX_LIFT * spread)


def ranked(scores: Values, doubt: Values, confident: Any) -> Values:
    """Gives `scores` back the logits that `doubt` took, as far as that shows no further box.

    Doubt decides well whether to show a track, but says little of its rank.
    """
    undoubted = scores / (scores + (1 - scores) * jnp.exp(-doubt) + TINY)
    withheld = jnp.minimum(undoubted, confident * (0.9 + 0.1 * undoubted))
    return jnp.where(scores >= confident, undoubted, jnp.maximum(withheld, scores))


def fading(missed_for: Values, limit: float) -> Values:
    """A factor that falls from 1 to 0 at `limit` seconds."""
    return jnp.maximum(1 - (missed_for / (limit + TINY)) ** 2, 0)


def top_class(probs: Float[Array, "*n classes"]) -> Bool[Array, "*n classes"]:
    """Marks the class that the detector named for each box, and none where there is no box."""
    return (probs == probs.max(axis=-1, keepdims=True)) & (probs > 0)


def with_class_prior(
    probs: Float[Array, "*n classes"],
    named: Bool[Array, "tracks classes"],
    hits: Int[Array, " tracks"],
    moments: Float[Array, "classes 3"],
) -> Float[Array, "*n classes"]:
    """Among the classes that the detector has `named` for a track, leans to those seen most.

    This corrects for label shift: on a road full of cars, what wavers between car and truck is
    mostly a car. The odds move by a factor of 3 at most. A track of few boxes is left alone, as
    one mistake would then look like wavering.
    """
    named &= hits[:, None] >= _CLASS_PRIOR_HITS
    own = named * probs
    weighted = own * (1 + _CLASS_PRIOR * to_simplex(moments[:, 0]))
    return jnp.where(named, own.sum(axis=-1, keepdims=True) * to_simplex(weighted), probs)


def class_votes(
    scores: Values, probs: Float[Array, "*n classes"], mirrored: Any = None
) -> Float[Array, "*n classes"]:
    """A name may depend on left and right, so a mirrored box only stands in for a missing vote."""
    weights = scores**2 if mirrored is None else scores**2 * (1 - mirrored + _MIRRORED_VOTE)
    return weights[..., None] * probs
