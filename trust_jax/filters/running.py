"""Weighted means and lines that forget."""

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


class RunningLine(NamedTuple):
    """A weighted least-squares line through values over time, with the present as time 0.

    Its moments are central, so that float32 holds them however large the times and values are.
    """

    weight: Float[Array, "#*values"]
    mean_time: Float[Array, "#*values"]
    mean: Float[Array, "*values"]
    time_variance: Float[Array, "#*values"]
    covariance: Float[Array, "*values"]
    variance: Float[Array, "*values"]

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> RunningLine:
        return cls._make(jnp.zeros(shape) for _ in cls._fields)

    def add(self, value: Array, weight: Array, seconds: Array, kept: Array) -> RunningLine:
        """Moves on by `seconds`, keeps the share `kept` of the past, and takes in `value`."""
        total = self.weight * kept + weight
        share = jnp.where(weight > 0, weight / total, 0)
        later, higher = seconds - self.mean_time, value - self.mean
        return RunningLine(
            total,
            (share - 1) * later,
            self.mean + share * higher,
            (1 - share) * (self.time_variance + share * later**2),
            (1 - share) * (self.covariance + share * later * higher),
            (1 - share) * (self.variance + share * higher**2),
        )

    def fit(self, ridge: float) -> tuple[Array, Array, Array]:
        """Returns the present value, the slope and the mean squared residual.

        `ridge` is added to the variance of the times, which flattens a line through few values.
        """
        slope = self.covariance / (self.time_variance + ridge)
        residual = self.variance - slope * (2 * self.covariance - slope * self.time_variance)
        return self.mean - slope * self.mean_time, slope, jnp.maximum(residual, 0)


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
