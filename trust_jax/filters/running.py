"""Weighted means that forget."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from trust_jax.filters.arrays import TINY, einsum


class RunningMean(NamedTuple):
    total: Float[Array, "*values"]
    weight: Float[Array, "#*values"]

    @property
    def mean(self) -> Float[Array, "*values"]:
        return self.total / (self.weight + TINY)

    def add(self, value: ArrayLike, weight: ArrayLike, kept: ArrayLike) -> RunningMean:
        """Keeps the share `kept` of the past, and takes in `value`."""
        return RunningMean(
            self.total * kept + jnp.multiply(weight, value), self.weight * kept + weight
        )


def two_sided_sum(
    values: Float[Array, "frames ..."], times: Float[Array, " frames"], seconds: ArrayLike
) -> Float[Array, "frames ..."]:
    """Sums each frame's past and future, weighted by exp(-distance / seconds).

    It equals a forgetting sum run forward plus one run backward, counting the frame itself once.
    """
    kernel = jnp.exp(-jnp.abs(times[:, None] - times) / seconds)
    return einsum("ts,s...->t...", kernel, values.astype(kernel.dtype))


def two_sided_mean(
    values: Float[Array, "frames ..."],
    weights: Float[Array, "frames ..."],
    times: Float[Array, " frames"],
    seconds: ArrayLike,
) -> RunningMean:
    return RunningMean(*(two_sided_sum(x, times, seconds) for x in (weights * values, weights)))
