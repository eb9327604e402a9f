"""One step of any method, from an image of any size to its mask.

It has three jitted stages: resize, `update`, and upsample. Only the small first and last depend on
the image's size, so a new size does not compile the network again.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, UInt8

from trust_jax.data.images import check_image
from trust_jax.errors import InputError
from trust_jax.filters import exposure
from trust_jax.models.segformer import operations as ops
from trust_jax.models.segformer.operations import CLASS_AXIS, Logits, PerPixel
from trust_jax.models.segmenter import SegmenterSpec
from trust_jax.segmentation.forward import Model, Outputs
from trust_jax.segmentation.links import Batch
from trust_jax.segmentation.state import VIEWS, Learned, State, Trained

ImageOrStack = UInt8[ArrayLike, "*batch height width 3"]
"""One RGB image, or a stack of them that makes one batch."""
_ClassIds = Int[Array, "batch rows columns"]
_Truth = tuple[_ClassIds, Float[Array, ""]]
"""True labels, and the share of pixels that may learn from them."""
_Exposure = exposure.ExposureState | None
_PROGRAMS_KEPT = 32

OBJECTIVES: dict[str, Callable[[Logits, Logits], PerPixel]] = {
    "entropy": lambda log_probs, _: -ops.class_sum(jnp.exp(log_probs) * log_probs),
    "hard": lambda log_probs, target: _cross_entropy(log_probs, target.argmax(CLASS_AXIS)),
    # The paper's section 5.1 divides this cross-entropy by the number of classes.
    "soft": lambda log_probs, target: (
        -ops.class_sum(ops.softmax(target) * log_probs) / target.shape[CLASS_AXIS]
    ),
}


class Prediction(NamedTuple):
    """A method's prediction, made before it learned from the image.

    Attributes:
        mask: Class ids, at the image's size.
        confidence: The probability of each pixel's class.
        loss: 0 for a method that trains nothing. NaN when the state was left unchanged because
            something was not finite.
    """

    mask: Int[Array, "*batch height width"]
    confidence: Float[Array, "*batch height width"]
    loss: Float[Array, ""]


def step(state: State, image: ImageOrStack) -> tuple[State, Int[Array, "*batch height width"]]:
    """Returns the next state and the mask."""
    state, logits, _ = _adapt(state, _checked(image))
    return state, _compiled(_mask, np.shape(image)[:-1])(logits)


def detailed_step(state: State, image: ImageOrStack) -> tuple[State, Prediction]:
    """Like `step`, with the confidence and the loss."""
    return _predict(state, _checked(image))


def oracle_step(
    state: State,
    image: ImageOrStack,
    labels: Int[ArrayLike, "*batch height width"],
    share: float = 1.0,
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
    return _predict(state, pixels, (labels, jnp.float32(share)))


def _predict(state: State, pixels: Array, truth: _Truth | None = None) -> tuple[State, Prediction]:
    state, logits, loss = _adapt(state, pixels, truth)
    mask, confidence = _compiled(_mask_and_confidence, pixels.shape[:-1])(logits)
    return state, Prediction(mask, confidence, loss)


def _adapt(state: State, pixels: Array, truth: _Truth | None = None) -> tuple[State, Array, Array]:
    prepare = _compiled(_prepare, pixels.shape, state.settings.views)
    levels, scales = prepare(state.source.spec, state.learned.exposure, pixels)
    learned, logits, loss = update(state, scales, levels, truth)
    return state._replace(learned=learned), logits, loss


@jax.jit
@jax.default_matmul_precision("highest")  # GPUs and TPUs would round the operands.
def update(
    state: State, scales: tuple[Array, ...], levels: _Exposure, truth: _Truth | None
) -> tuple[Learned, Logits, Float[Array, ""]]:
    """Predicts, then runs the method's links. Returns what was learned, the logits and the loss.

    The loss is NaN, and nothing is learned, if it or a gradient or statistic is not finite.
    """
    key, *keys = jax.random.split(state.learned.key, 6)
    keys[3], oracle_key = jax.random.split(keys[3])
    uses = dict(zip(["views", "prompt", "memory", "regions", "restoration"], keys, strict=True))
    batch = _begin(state, tuple(map(state.source.spec.preprocessor.normalise, scales)), uses)
    for link in state.links:
        if truth and link.name == "learn":
            batch = _reveal(batch, *truth, oracle_key)
        if not isinstance(batch := link.update(batch), Batch):
            raise InputError(f"The update of {link.name!r} must return a Batch.")
    statistics = batch.plain.statistics
    learned = batch.state.learned._replace(statistics=statistics, exposure=levels, key=key)

    # A gradient that is not finite shows in the optimiser's moments.
    results = batch.loss, learned.optimiser, batch.plain.logits, statistics.batch
    is_finite = jnp.isfinite(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(results)))
    learned = optax.tree.where(is_finite, learned, state.learned)
    return learned, batch.prediction, jnp.where(is_finite, batch.loss, jnp.nan)


def _begin(state: State, scales: tuple[Array, ...], keys: dict[str, Array]) -> Batch:
    """Runs the forward passes: the student's if it learns, and those that predict."""
    settings, source, learned, images = state.settings, state.source, state.learned, scales[0]
    model = Model(state, (learned.teacher or learned.student).over(source), keys["views"])
    head = model.network.head
    context = model.prompt.context(lambda: model(images).activations, head, keys["prompt"])

    def student(values: Trained) -> tuple[Logits, Outputs]:
        outputs = Model(state, values.over(source), keys["views"])(images, context)
        return ops.resize(outputs.logits, source.spec.shape), outputs

    def gradient(loss: Callable[[Logits], Array]) -> tuple[Array, Trained]:
        value, cotangent = jax.value_and_grad(loss)(logits)
        return value, *backward(cotangent)

    if settings.learns:
        logits, backward, plain = jax.vjp(student, learned.student, has_aux=True)
    if settings.learns and not learned.teacher and settings.views == "one":
        prediction, target = plain.logits, logits  # The student's own pass predicts.
    else:
        plain, prediction = model.over_views(scales, context)
        target = ops.resize(prediction, source.spec.shape)
    weights, objective = jnp.ones_like(target[:, 0]), OBJECTIVES[settings.objective]
    return Batch(
        state, images, context, keys, plain, prediction, target, weights, objective, gradient
    )


def _reveal(batch: Batch, labels: _ClassIds, share: Array, key: Array) -> Batch:
    """Makes a random share of the pixels learn from their true labels, unless those are void."""
    revealed = jax.random.uniform(key, labels.shape) < share
    is_class = (labels >= 0) & (labels < batch.target.shape[CLASS_AXIS])

    def objective(log_probs: Logits, target: Logits) -> Array:
        own = batch.objective(log_probs, target)
        return jnp.where(revealed, _cross_entropy(log_probs, labels), own)

    return batch._replace(objective=objective, weights=jnp.where(revealed, is_class, batch.weights))


def _cross_entropy(log_probs: Logits, labels: _ClassIds) -> PerPixel:
    """Is zero where the label is not a class."""
    chosen = jax.nn.one_hot(labels, log_probs.shape[CLASS_AXIS], axis=CLASS_AXIS)
    return -ops.class_sum(chosen * log_probs)


@functools.lru_cache(_PROGRAMS_KEPT)
def _compiled(function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
    """`jax.jit` would keep every size's program, and hundreds exceed the memory map limit."""
    return jax.jit(functools.partial(function, *static))


def _prepare(
    shape: tuple[int, ...], views: str, spec: SegmenterSpec, levels: _Exposure, pixels: Array
) -> tuple[_Exposure, tuple[Array, ...]]:
    pixels = pixels.reshape(-1, *shape[-3:])
    if levels:
        levels, pixels = jax.lax.scan(exposure.step, levels, pixels)
    sides = np.maximum(np.outer(VIEWS[views], spec.shape).round(), spec.config.min_side)
    resample = spec.preprocessor.resample
    return levels, tuple(ops.resize_pixels(pixels, (int(h), int(w)), resample) for h, w in sides)


def _nearest(shape: tuple[int, ...], target: tuple[int, int], labels: Array) -> Array:
    labels = labels.reshape(-1, *shape[-2:]).astype(jnp.int32)
    return jax.image.resize(labels, (len(labels), *target), "nearest")


def _mask_and_confidence(shape: tuple[int, ...], logits: Array) -> tuple[Array, Array]:
    mask, confidence = ops.best_classes(logits, (shape[-2], shape[-1]))
    return mask.reshape(shape), confidence.reshape(shape)


def _mask(shape: tuple[int, ...], logits: Array) -> Array:
    return _mask_and_confidence(shape, logits)[0]


def _checked(image: ImageOrStack) -> Array:
    check_image(image, np.ndarray | jax.Array, ranks=(3, 4))
    return jax.device_put(image)
