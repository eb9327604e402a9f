"""What the vMF and Gaussian forms of STAD have in common (section B.4)."""

from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.filters.arrays import TINY, to_simplex
from trust_jax.settings import Settings, number

Features = Float[Array, "samples dim"]
Probs = Float[Array, "samples classes"]


class MixtureSettings(Settings):
    min_count: float = number(0.5, within=(1e-3, 1e3), search=(0.1, 10))  # N_min
    # alpha_0 times the number of classes, so that a long class list does not flatten pi.
    prior_count: float = number(0.6, within=(1e-6, 1e6), search=(0.06, 30))
    class_prior_weight: float = number(1.0, search=(0, 1))  # use_pi


class Mixture(Protocol):
    """A drifting prototype per class, as an immutable pytree. Features have unit length."""

    @classmethod
    def start(
        cls,
        settings: Any,
        prototypes: Float[Array, "classes dim"],
        class_prior: Float[Array, " classes"],
        samples: int,
    ) -> Self:
        """Returns a mixture whose updates will each bring `samples` rows."""

    def predict(self, settings: Any, seconds: Float[Array, ""]) -> Self:
        """Lets time pass: the prototypes stay, and become less certain."""

    def classify(self, settings: Any, features: Features) -> Probs:
        """Returns the posterior over classes, p^ssm."""

    def update(
        self, settings: Any, features: Features, probs: Probs, used: Bool[Array, " samples"]
    ) -> Self:
        """Learns from the `used` rows of one frame and the detector's raw `probs` for them."""


def posterior(
    settings: MixtureSettings, log_likelihood: Probs, class_prior: Float[Array, " classes"]
) -> Probs:
    return jax.nn.softmax(
        log_likelihood + settings.class_prior_weight * jnp.log(class_prior + TINY)
    )


def dirichlet_mean(
    settings: MixtureSettings, counts: Float[Array, " classes"]
) -> Float[Array, " classes"]:
    return to_simplex(counts + settings.prior_count / len(counts))
