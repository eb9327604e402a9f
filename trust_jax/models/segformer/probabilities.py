"""Softmaxes over the class axis.

On a CPU, XLA's own sum and maximum over that axis take fifty times as long as these.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from trust_jax.models.segformer.model import Logits

PerPixel = Float[Array, "batch rows columns"]

CLASS_AXIS = 1


def class_sum(values: Logits) -> PerPixel:
    batch, classes, *grid = values.shape
    ones, columns = jnp.ones((batch, 1, classes), values.dtype), values.reshape(batch, classes, -1)
    return jnp.matmul(ones, columns, precision="highest").reshape(batch, *grid)


def softmax(logits: Logits) -> Logits:
    """For targets and predictions. Differentiate `log_softmax` instead."""
    shares = jnp.exp(_below_top(logits))
    return shares / class_sum(shares)[:, None]


def confidence(logits: Logits) -> PerPixel:
    """The probability of the likeliest class."""
    return 1 / class_sum(jnp.exp(_below_top(logits)))


@jax.custom_vjp
def log_softmax(logits: Logits) -> Logits:
    return _below_top(logits) + jnp.log(confidence(logits))[:, None]


log_softmax.defvjp(
    lambda logits: (log_softmax(logits),) * 2,
    lambda log_probs, cotangent: (cotangent - jnp.exp(log_probs) * class_sum(cotangent)[:, None],),
)


def _below_top(logits: Logits) -> Logits:
    top = lax.reduce(logits, -jnp.inf, lambda a, b: jnp.where(a > b, a, b), [CLASS_AXIS])
    return logits - top[:, None]
