"""STAD with von Mises-Fisher prototypes, fitted by windowed EM (section B.4.1)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.filters.arrays import TINY, einsum, select
from trust_jax.filters.mixture import Features, MixtureSettings, Probs, dirichlet_mean, posterior
from trust_jax.settings import number, size

MIN_CONCENTRATION, MAX_CONCENTRATION = 1.0, 200.0
_RECURRENCE_STEPS = 16


class VmfSettings(MixtureSettings):
    window: int = size(10, within=(1, 100))  # W_win, in frames with a confident box
    em_iterations: int = size(3, within=(1, 20))  # I
    temperature: float = number(1.0, within=(1e-3, 1e3), search=(0.1, 3))  # T
    detector_weight: float = number(0.8, search=(0.1, 1))  # eta
    emission_concentration: float = number(10.0, within=(1e-3, 1e4), search=(2, 40))
    transition_concentration: float = number(10.0, within=(0, 1e4), search=(1, 100))
    initial_concentration: float = number(10.0, within=(1, 200), search=(1, 200))  # gamma_init
    # The authors shrink gamma by 0.95 a frame, at 10 frames a second.
    concentration_seconds: float = number(2.0, within=(1e-3, 1e9), search=(0.5, 20))
    max_class_share: float = number(1.0, within=(1e-3, 1), search=(0.3, 1))  # caps R_c / N


def mean_resultant_length(dim: int, concentration: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """A_D(kappa) = I_{D/2}(kappa) / I_{D/2-1}(kappa), for any D.

    The Bessel functions themselves underflow. Their ratio has a close bound at a higher order,
    and the backward recurrence shrinks that bound's error at every step.
    """
    top = dim / 2 + _RECURRENCE_STEPS
    ratio = concentration / (top - 0.5 + jnp.sqrt((top + 0.5) ** 2 + concentration**2))
    for step in range(1, _RECURRENCE_STEPS + 1):
        ratio = concentration / (2 * (top - step) + concentration * ratio)
    return ratio


class Samples(NamedTuple):
    """The latest frames' confident samples, oldest first."""

    features: Float[Array, "frames samples dim"]
    log_probs: Float[Array, "frames samples classes"]
    used: Bool[Array, "frames samples"]

    def push(self, frame: Samples) -> Samples:
        return jax.tree.map(lambda old, new: jnp.concatenate([old[1:], new[None]]), self, frame)

    def recency(self) -> Float[Array, "frames samples"]:
        """omega: of n filled frames, the k-th weighs k / n."""
        order = jnp.cumsum(self.used.any(axis=1))
        return self.used * (order / jnp.maximum(order[-1], 1))[:, None]


class VmfMixture(NamedTuple):
    """A `Mixture` whose prototypes are directions with a concentration each."""

    directions: Float[Array, "classes dim"]  # rho
    concentrations: Float[Array, " classes"]  # gamma
    class_prior: Float[Array, " classes"]  # pi
    window: Samples

    @classmethod
    def start(
        cls,
        settings: VmfSettings,
        prototypes: Float[Array, "classes dim"],
        class_prior: Float[Array, " classes"],
        samples: int,
    ) -> Self:
        classes, dim = prototypes.shape
        rows = (settings.window, samples)
        window = Samples(
            jnp.zeros((*rows, dim)), jnp.zeros((*rows, classes)), jnp.zeros(rows, bool)
        )
        concentrations = jnp.full(classes, settings.initial_concentration, jnp.float32)
        return cls(prototypes, concentrations, class_prior, window)

    def predict(self, settings: VmfSettings, seconds: Float[Array, ""]) -> Self:
        faded = self.concentrations * jnp.exp(-seconds / settings.concentration_seconds)
        return self._replace(concentrations=jnp.maximum(faded, MIN_CONCENTRATION))

    def classify(self, settings: VmfSettings, features: Features) -> Probs:
        alignment = einsum("nd,cd->nc", features, self.directions) * self._lengths()
        sharpness = settings.emission_concentration / settings.temperature
        return posterior(settings, sharpness * alignment, self.class_prior)

    def update(
        self, settings: VmfSettings, features: Features, probs: Probs, used: Bool[Array, " samples"]
    ) -> Self:
        window = self.window.push(Samples(features, jnp.log(probs + TINY), used))
        pooled, log_probs, weights = (
            jax.lax.collapse(part, 0, 2)
            for part in (window.features, window.log_probs, window.recency())
        )
        inertia = settings.transition_concentration * self._lengths()[:, None] * self.directions
        max_count = settings.max_class_share * window.used.sum()

        fitted = self._replace(window=window)
        for _ in range(settings.em_iterations):
            # E-step: a geometric mixture of the detector's belief and the prototypes'.
            own = jnp.log(fitted.classify(settings, pooled) + TINY)
            mixed = jax.nn.softmax(own + settings.detector_weight * (log_probs - own))
            responsibilities = weights[:, None] * mixed
            # M-step. The cap scales a class's responsibilities, so s_c shrinks along with R_c.
            counts = responsibilities.sum(axis=0)
            cap = jnp.minimum(1, max_count / (counts + TINY))
            evidence = settings.emission_concentration * cap * responsibilities
            natural = einsum("nc,nd->cd", evidence, pooled) + inertia  # beta
            length = jnp.linalg.norm(natural, axis=-1)
            directions, concentrations = select(
                counts >= settings.min_count,
                (
                    natural / (length[:, None] + TINY),
                    jnp.clip(length, MIN_CONCENTRATION, MAX_CONCENTRATION),
                ),
                (self.directions, self.concentrations),
            )
            fitted = fitted._replace(
                directions=directions,
                concentrations=concentrations,
                class_prior=dirichlet_mean(settings, cap * counts),
            )
        return select(used.any(), fitted, self)

    def _lengths(self) -> Float[Array, " classes"]:
        """The length of each expected prototype, E[w] = A(gamma) rho."""
        return mean_resultant_length(self.directions.shape[-1], self.concentrations)
