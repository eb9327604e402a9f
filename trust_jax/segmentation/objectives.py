"""What a method minimises at each pixel, and how much each pixel counts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from trust_jax.models.segformer.model import Logits
from trust_jax.models.segformer.probabilities import CLASS_AXIS, PerPixel, class_sum, softmax

Labels = Int[Array, "batch rows columns"]
"""Class ids. Any other value is void."""


def cross_entropy(log_probs: Logits, labels: Labels) -> PerPixel:
    """Zero at void pixels."""
    chosen = jax.nn.one_hot(labels, log_probs.shape[CLASS_AXIS], axis=CLASS_AXIS)
    return -class_sum(chosen * log_probs)


def _entropy(log_probs: Logits, target: Logits) -> PerPixel:
    return -class_sum(jnp.exp(log_probs) * log_probs)


def _hard(log_probs: Logits, target: Logits) -> PerPixel:
    return cross_entropy(log_probs, target.argmax(CLASS_AXIS))


def _soft(log_probs: Logits, target: Logits) -> PerPixel:
    """Section 5.1's loss, with its division by the number of classes."""
    return -class_sum(softmax(target) * log_probs) / log_probs.shape[CLASS_AXIS]


OBJECTIVES: dict[str, Callable[[Logits, Logits], PerPixel]] = {
    "entropy": _entropy,
    "hard": _hard,
    "soft": _soft,
}
"""Each takes the student's log-probabilities and the logits that its pseudo-labels come from."""


def region_weights(target: Logits, regions: int, key: PRNGKeyArray) -> PerPixel:
    """Region-level resampling: how often each pixel's tile is drawn.

    The pictures are cut into `regions` by `regions` tiles, and as many are drawn with replacement.
    A tile's chance is the mean, over its pixels, of one over the share of their predicted class.
    """
    batch, classes, rows, columns = target.shape
    predicted = jax.nn.one_hot(target.argmax(CLASS_AXIS), classes, axis=CLASS_AXIS)
    rarity = class_sum(predicted / jnp.maximum(predicted.sum((0, 2, 3), keepdims=True), 1))
    down, across = (np.eye(regions)[np.arange(n) * regions // n] for n in (rows, columns))
    areas = np.maximum(np.outer(down.sum(0), across.sum(0)), 1)
    chances = (down.T @ rarity @ across / areas).ravel()
    drawn = jax.random.choice(key, len(chances), chances.shape, p=chances / chances.sum())
    counts = jnp.bincount(drawn, length=len(chances)).reshape(batch, regions, regions)
    return jnp.matmul(down, counts) @ across.T
