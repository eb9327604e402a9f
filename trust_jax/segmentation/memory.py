"""A memory bank that corrects pseudo-labels by the vote of similar, earlier pixels."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from trust_jax.models.segformer.model import Features, Logits

_SHARPNESS = 20.0  # Of the vote over cosine similarities.
_TURNOVER = 8  # Steps after which the whole bank has been replaced.


class Bank(NamedTuple):
    """Unit features and their class probabilities, newest first. Empty rows are zero."""

    features: Float[Array, "size channels"]
    probs: Float[Array, "size classes"]

    @classmethod
    def empty(cls, size: int, channels: int, classes: int) -> Self:
        return cls(jnp.zeros((size, channels)), jnp.zeros((size, classes)))

    def vote(self, features: Features, logits: Logits, key: PRNGKeyArray) -> tuple["Bank", Logits]:
        """Returns the bank with some of these pixels in it, and the vote before they joined.

        A vote is a distribution over classes, or zero while the bank is empty.
        """
        probs = jax.nn.softmax(jnp.moveaxis(logits, -3, -1))
        units = features * jax.lax.rsqrt(jnp.square(features).sum(-1, keepdims=True) + 1e-12)
        votes = jax.nn.softmax(_SHARPNESS * units @ self.features.T) @ self.probs
        size = len(self.features)
        chosen = jax.random.choice(key, probs[..., 0].size, (-(-size // _TURNOVER),))

        def push(old: Array, new: Array) -> Array:
            return jnp.concatenate([new.reshape(-1, new.shape[-1])[chosen], old])[:size]

        bank = Bank(push(self.features, units), push(self.probs, probs))
        return bank, jnp.moveaxis(votes, -1, -3)
