"""A step, from a picture of any size to its mask.

It is three jitted stages, so it fits `jax.jit` and `lax.scan`. Only the small first and last depend
on the picture's size, and the frozen weights pass round them without being copied.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, UInt8

from trust_jax.errors import InputError
from trust_jax.filters import exposure
from trust_jax.models.preprocessing import MAX_IMAGE_SIDE
from trust_jax.models.segformer.resampling import best_classes
from trust_jax.models.segmenter import SegmenterSpec
from trust_jax.segmentation.state import State
from trust_jax.segmentation.update import Truth, update
from trust_jax.segmentation.views import VIEWS, Pixels, scaled

Pictures = UInt8[ArrayLike, "*batch height width 3"]
"""One RGB picture, or a stack of them that makes one batch."""

_PROGRAMS_KEPT = 32


class Prediction(NamedTuple):
    """A method's answer, from before it learned from the picture.

    Attributes:
        mask: Class ids, at the picture's size.
        confidence: The probability of each pixel's class.
        loss: 0 for a method that trains nothing. NaN when the state was left unchanged because
            something was not finite.
    """

    mask: Int[Array, "*batch height width"]
    confidence: Float[Array, "*batch height width"]
    loss: Float[Array, ""]


def step(state: State, image: Pictures) -> tuple[State, Int[Array, "*batch height width"]]:
    """Returns the next state and the mask."""
    pixels = _checked(image)
    state, logits, _ = _adapt(state, pixels, None)
    return state, _compiled(_mask, pixels.shape[:-1])(logits)


def detailed_step(state: State, image: Pictures) -> tuple[State, Prediction]:
    """Like `step`, with the confidence and the loss."""
    return _predict(state, _checked(image), None)


def oracle_step(
    state: State, image: Pictures, labels: Int[ArrayLike, "*batch height width"], share: float = 1.0
) -> tuple[State, Prediction]:
    """Like `detailed_step`, but a random `share` of the pixels learn from their TRUE labels.

    This is supervised training, for source models and the paper's oracle experiments.
    """
    pixels = _checked(image)
    if not state.settings.learns:
        raise InputError("True labels need a method that trains something.")
    if np.shape(labels) != pixels.shape[:-1] or not 0 <= share <= 1:
        raise InputError(
            f"Labels must have the image's shape, {pixels.shape[:-1]}, and a share from 0 to 1, "
            f"not {np.shape(labels)} and {share}."
        )
    labels = _compiled(_nearest, pixels.shape[:-1], state.source.spec.shape)(labels)
    return _predict(state, pixels, Truth(labels, jnp.float32(share)))


def _predict(state: State, pixels: Array, truth: Truth | None) -> tuple[State, Prediction]:
    state, logits, loss = _adapt(state, pixels, truth)
    mask, confidence = _compiled(_mask_and_confidence, pixels.shape[:-1])(logits)
    return state, Prediction(mask, confidence, loss)


def _adapt(state: State, pixels: Array, truth: Truth | None) -> tuple[State, Array, Array]:
    before = state.learned.exposure
    prepare = _compiled(_prepare, pixels.shape, state.settings.views)
    after, scales = prepare(state.source.spec, before, pixels)
    learned, logits, loss = update(state, scales, truth)
    if before:
        learned = learned._replace(exposure=_unless_failed(loss, after, before))
    return state._replace(learned=learned), logits, loss


@functools.lru_cache(_PROGRAMS_KEPT)
def _compiled(function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
    """`jax.jit` would keep every size's program, and a few hundred exhaust the memory maps."""
    return jax.jit(functools.partial(function, *static))


def _prepare(
    shape: tuple[int, ...],
    views: str,
    spec: SegmenterSpec,
    levels: exposure.ExposureState | None,
    pixels: Array,
) -> tuple[exposure.ExposureState | None, tuple[Pixels, ...]]:
    pixels = pixels.reshape(-1, *shape[-3:])
    if levels:
        levels, pixels = jax.lax.scan(exposure.step, levels, pixels)
    return levels, scaled(pixels, spec, VIEWS[views])


@jax.jit
def _unless_failed(
    loss: Array, new: exposure.ExposureState, old: exposure.ExposureState
) -> exposure.ExposureState:
    return optax.tree.where(jnp.isnan(loss), old, new)


def _nearest(shape: tuple[int, ...], target: tuple[int, int], labels: Array) -> Array:
    labels = labels.reshape(-1, *shape[-2:]).astype(jnp.int32)
    return jax.image.resize(labels, (len(labels), *target), "nearest")


def _mask_and_confidence(shape: tuple[int, ...], logits: Array) -> tuple[Array, Array]:
    mask, confidence = best_classes(logits, (shape[-2], shape[-1]))
    return mask.reshape(shape), confidence.reshape(shape)


def _mask(shape: tuple[int, ...], logits: Array) -> Array:
    return _mask_and_confidence(shape, logits)[0]


def _checked(image: Pictures) -> Array:
    if not isinstance(image, np.ndarray | jax.Array):
        raise InputError(f"An image must be a uint8 array, not a {type(image).__name__}.")
    *sides, channels = image.shape or (0,)
    fits = len(sides) in (2, 3) and all(0 < side <= MAX_IMAGE_SIDE for side in sides)
    if image.dtype != np.uint8 or channels != 3 or not fits:
        raise InputError(
            f"An image must be uint8 [height, width, 3] with sides of 1 to {MAX_IMAGE_SIDE}, or a "
            f"stack of such, not {image.dtype} {list(image.shape)}."
        )
    return jax.device_put(image)
