"""Rules for the head's BatchNorm, which is SegFormer's only one."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool

from trust_jax.models.layers import standardise
from trust_jax.models.segformer.model import EPSILON, Features, Moments

GROUPS = 32


class Statistics(NamedTuple):
    """What a stream's features have looked like.

    Attributes:
        batch: The latest batch's moments.
        average: Their moving average, which starts from the source's.
        started: Whether there has been a batch.
    """

    batch: Moments
    average: Moments
    started: Bool[Array, ""]

    @classmethod
    def initial(cls, source: Moments) -> Self:
        return cls(source, source, jnp.array(False))

    def updated(self, features: Features, momentum: Array | float) -> "Statistics":
        batch = _moments(features)
        average = mix(lax.stop_gradient(batch), self.average, momentum)
        return Statistics(batch, average, jnp.array(True))


def mix(first: Moments, second: Moments, first_weight: Array | float) -> Moments:
    return Moments(*optax.incremental_update(first, second, first_weight))


def _moments(features: Features) -> Moments:
    rows = features.reshape(-1, features.shape[-1])
    shares = jnp.full(len(rows), 1 / len(rows))  # A product sums columns quicker than a reduction.
    mean = shares @ rows
    return Moments(mean, shares @ jnp.square(rows - mean))


def _renormalise(features: Features, batch: Moments, reference: Moments) -> Features:
    """Batch renormalisation, unclipped: the reference's values with the batch's gradients."""
    ratio = jnp.sqrt((batch.variance + EPSILON) / (reference.variance + EPSILON))
    ratio, shift = lax.stop_gradient((ratio, reference.normalise(batch.mean)))
    return batch.normalise(features) * ratio + shift


def _group_norm(features: Features, groups: int) -> Features:
    grouped = features.reshape(len(features), -1, groups, features.shape[-1] // groups)
    return standardise(grouped, (1, 3), EPSILON).reshape(features.shape)


Rule = Callable[[Features, Statistics, Moments, Array], Features]
"""Normalises a batch, given statistics that include it, the source's moments and their weight."""


def _batch(features: Features, seen: Statistics, source: Moments, weight: Array) -> Features:
    return mix(source, seen.batch, weight).normalise(features)


def _moving(features: Features, seen: Statistics, source: Moments, weight: Array) -> Features:
    return mix(source, seen.average, weight).normalise(features)


RULES: dict[str, Rule] = {
    "source": lambda features, seen, source, weight: source.normalise(features),
    "batch": _batch,
    "augmented": _batch,  # AugBN differs in its batch, which `views.distorted` doubles.
    "moving": _moving,
    "local": lambda features, seen, source, _: _renormalise(features, seen.batch, source),
    "global": lambda features, seen, *_: _renormalise(features, seen.batch, seen.average),
    "layer": lambda features, *_: standardise(features, -1, EPSILON),
    "group": lambda features, *_: _group_norm(features, math.gcd(features.shape[-1], GROUPS)),
}
BLENDING_RULES = ("batch", "augmented", "moving")
"""Those that give the source's moments a weight."""
AVERAGING_RULES = (*BLENDING_RULES, "global")
"""Those whose moving average replaces the source's moments in a saved model."""


def normalise(
    rule: str,
    features: Features,
    statistics: Statistics,
    source: Moments,
    source_weight: Array,
    momentum: Array,
) -> tuple[Features, Statistics]:
    """Applies one of `RULES`, and returns the statistics with this batch in them."""
    if rule == "global":  # DELTA's average starts at the first batch.
        momentum = jnp.where(statistics.started, momentum, 1)
    if rule in (*AVERAGING_RULES, "local"):
        statistics = statistics.updated(features, momentum)
    return RULES[rule](features, statistics, source, source_weight), statistics
