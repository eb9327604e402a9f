"""What the cache and STAD share: hybrid features (B.2), and fusing two beliefs (4.3, 4.5, B.4)."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.detection.info import Candidates
from trust_jax.detection.layer import CommonSettings, Context
from trust_jax.filters.arrays import TINY, to_simplex, to_sphere
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.settings import choice, number
from trust_jax.types import Detections

Probs = Float[Array, "*boxes classes"]


class FusionSettings(CommonSettings):
    hybrid_weight: float = number(0.0, search=(0, 0.7))  # alpha_mix
    fusion: str = choice("entropy", "convex")
    convex_weight: float = number(0.5)  # lambda


def hybrid(
    settings: FusionSettings, features: Float[Array, "n dim"], probs: Probs
) -> Float[Array, "n dim+classes"]:
    """Joins each query's direction and its class probabilities into one unit vector."""
    weight = settings.hybrid_weight
    parts = [(1 - weight) * to_sphere(features), weight * to_sphere(probs)]
    return to_sphere(jnp.concatenate(parts, axis=-1))


def fuse(settings: FusionSettings, probs: Probs, remembered: Probs) -> Probs:
    """Averages `probs` with a `remembered` belief, by a fixed weight or by exp(-entropy)."""
    if settings.fusion == "convex":
        return to_simplex(probs + settings.convex_weight * (remembered - probs))
    return to_simplex(_certainty(probs) * probs + _certainty(remembered) * remembered)


def _certainty(probs: Probs) -> Float[Array, "*boxes 1"]:
    return jnp.exp(jnp.sum(probs * jnp.log(probs + TINY), axis=-1, keepdims=True))


def with_probs(settings: FusionSettings, found: Detections, probs: Probs) -> Detections:
    """Gives boxes new class probabilities, and the labels and scores that follow from them."""
    best = probs.max(axis=-1)
    if settings.scoring == "paper":
        scores = jnp.where(found.valid, best, 0)
    else:
        scores = scale_odds(found.scores, best / jnp.maximum(found.class_probs.max(axis=-1), TINY))
    return found._replace(scores=scores, labels=probs.argmax(axis=-1), class_probs=probs)


def scale_odds(probability: Float[Array, "*n"], ratio: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Adds log(ratio) to the logit of `probability`, which a ratio of 1 returns exactly."""
    return probability * ratio / jnp.maximum(1 + probability * (ratio - 1), TINY)


def trusted(context: Context, candidates: Candidates, score: float) -> Bool[Array, " candidates"]:
    """Which candidates reach `score` before any fusion, so that no belief reinforces itself."""
    return (candidates.take(context.raw.scores) >= score) & (candidates.queries != UNMATCHED)
