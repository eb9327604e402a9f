"""STAD with Gaussian prototypes: a Kalman filter per class, with optional RTS (section B.4.2).

The initial, process and emission covariances are all isotropic, so the diagonal P stays one number
per class.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.filters.arrays import TINY, einsum, select, to_sphere
from trust_jax.filters.mixture import Features, MixtureSettings, Probs, dirichlet_mean, posterior
from trust_jax.settings import number, size

MAX_VARIANCE = 2.0
"""The squared distance between unrelated unit vectors: a prototype cannot be less certain."""


class GaussianSettings(MixtureSettings):
    emission_variance: float = number(0.1, within=(1e-4, 1e2), search=(0.02, 1))  # sigma^2
    drift_variance: float = number(0.1, within=(0, 1e2), search=(0.01, 1))  # q_scale per second
    initial_variance: float = number(0.1, within=(1e-6, MAX_VARIANCE), search=(0.01, 1))  # P_0
    count_decay: float = number(0.9, within=(0, 0.9999), search=(0.5, 0.99))  # pi's EMA
    smoothing_lag: int = size(0, within=(0, 100))  # frames of RTS; 0 only filters


def smooth_oldest(
    means: Float[Array, "frames classes dim"],
    variances: Float[Array, "frames classes"],
    drift: Float[Array, "frames classes"],
) -> tuple[Float[Array, "classes dim"], Float[Array, " classes"]]:
    """RTS for a random walk: the first frame's mean and variance, given all the frames.

    `drift[t]` is the process variance that was added between frames t - 1 and t.
    """
    mean, variance = means[-1], variances[-1]
    for t in reversed(range(len(means) - 1)):
        predicted = variances[t] + drift[t + 1]
        gain = variances[t] / predicted
        mean = means[t] + gain[:, None] * (mean - means[t])
        variance = variances[t] + gain**2 * (variance - predicted)
    return mean, variance


class GaussianMixture(NamedTuple):
    """A `Mixture` that keeps its last `smoothing_lag + 1` filtered states, oldest first."""

    means: Float[Array, "frames classes dim"]  # mu
    variances: Float[Array, "frames classes"]  # P
    drift: Float[Array, "frames classes"]
    counts: Float[Array, " classes"]
    class_prior: Float[Array, " classes"]  # pi

    @classmethod
    def start(
        cls,
        settings: GaussianSettings,
        prototypes: Float[Array, "classes dim"],
        class_prior: Float[Array, " classes"],
        samples: int,
    ) -> Self:
        del samples  # Each update is summarised at once, so none are stored.
        means = jnp.repeat(prototypes[None], settings.smoothing_lag + 1, axis=0)
        zeros = jnp.zeros(means.shape[:2])
        return cls(means, zeros + settings.initial_variance, zeros, zeros[0], class_prior)

    def predict(self, settings: GaussianSettings, seconds: Float[Array, ""]) -> Self:
        drift = jnp.minimum(settings.drift_variance * seconds, MAX_VARIANCE - self.variances[-1])
        return self._replace(
            means=jnp.concatenate([self.means[1:], self.means[-1:]]),
            variances=jnp.concatenate([self.variances[1:], self.variances[-1:] + drift]),
            drift=jnp.concatenate([self.drift[1:], drift[None]]),
        )

    def classify(self, settings: GaussianSettings, features: Features) -> Probs:
        means, variances = smooth_oldest(self.means, self.variances, self.drift)
        distances = 1 - 2 * einsum("nd,cd->nc", features, means) + jnp.sum(means**2, axis=-1)
        # These variances are on the scale of a whole squared distance, not of one coordinate, so
        # the normaliser counts once. Counted D times, it would outvote any feature.
        spread = variances + settings.emission_variance
        return posterior(settings, -(distances / spread + jnp.log(spread)) / 2, self.class_prior)

    def update(
        self,
        settings: GaussianSettings,
        features: Features,
        probs: Probs,
        used: Bool[Array, " samples"],
    ) -> Self:
        responsibilities = used[:, None] * probs
        counts = responsibilities.sum(axis=0)
        observed = einsum("nc,nd->cd", responsibilities / (counts + TINY), features)
        mean, variance = self.means[-1], self.variances[-1]
        gain = variance * counts / (variance * counts + settings.emission_variance)
        mean, variance = select(
            counts >= settings.min_count,
            (to_sphere(mean + gain[:, None] * (observed - mean)), (1 - gain) * variance),
            (mean, variance),
        )
        counts += settings.count_decay * self.counts
        updated = self._replace(
            means=self.means.at[-1].set(mean),
            variances=self.variances.at[-1].set(variance),
            counts=counts,
            class_prior=dirichlet_mean(settings, counts),
        )
        return select(used.any(), updated, self)
