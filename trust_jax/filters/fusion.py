"""Combining two beliefs about one box (sections 4.3, 4.5 and B.4)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from trust_jax.filters.arrays import TINY, to_simplex
from trust_jax.settings import Settings, choice, number

Probs = Float[Array, "*boxes classes"]


class FusionSettings(Settings):
    fusion: str = choice("entropy", "convex")
    convex_weight: float = number(0.5)  # lambda


def fuse(settings: FusionSettings, probs: Probs, remembered: Probs) -> Probs:
    """Averages `probs` with a `remembered` belief, by a fixed weight or by exp(-entropy)."""
    if settings.fusion == "convex":
        return to_simplex(probs + settings.convex_weight * (remembered - probs))
    return to_simplex(_certainty(probs) * probs + _certainty(remembered) * remembered)


def _certainty(probs: Probs) -> Float[Array, "*boxes 1"]:
    return jnp.exp(jnp.sum(probs * jnp.log(probs + TINY), axis=-1, keepdims=True))


def scale_odds(probability: Float[Array, "*n"], ratio: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Adds log(ratio) to the logit of `probability`, which a ratio of 1 returns exactly."""
    return probability * ratio / jnp.maximum(1 + probability * (ratio - 1), TINY)
