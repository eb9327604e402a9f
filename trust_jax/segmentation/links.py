"""The links that methods are composed of. The built-in ones are listed at the end."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from trust_jax.errors import InputError
from trust_jax.filters.exposure import init as init_exposure
from trust_jax.models.segformer import operations as ops
from trust_jax.models.segformer.operations import Logits, PerPixel
from trust_jax.segmentation.forward import Model, NormalisedImages, Outputs
from trust_jax.segmentation.state import TRAINED, MemoryBank, State, Trained, optimiser

_SHARPNESS = 20.0  # Of the memory's vote: the inverse temperature of cosine similarities.
_TURNOVER = 8  # Steps after which the whole memory has been replaced.


class Batch(NamedTuple):
    """One batch on its way through a method's links. Maps have the network's input size."""

    state: State  # With what earlier links have learned from this batch.
    images: NormalisedImages
    context: Any  # What the prompt needs to know of each image.
    keys: Mapping[str, PRNGKeyArray]  # One for each use: a link left out changes no other's draws.
    plain: Outputs  # For the unaugmented view, from the teacher if there is one.
    prediction: Logits  # What the mask is made of. It may have any size.
    target: Logits  # What the pseudo-labels are made of.
    weights: PerPixel  # How much each pixel counts in the loss.
    objective: Callable[[Logits, Logits], PerPixel]  # Of log-probabilities and the target.
    gradient: Callable[[Callable[[Logits], Array]], tuple[Array, Trained]]  # Of the student's loss.
    loss: Float[Array, ""] | float = 0.0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Link:
    """One part of a method: pure functions that edit each batch, and the initial state.

    A built-in link reads its `settings` from the state, so another number compiles nothing.

    Attributes:
        name: For messages.
        update: `(batch) -> batch`, under `jit`.
        init: `(state) -> state`, once before the first image.
        settings: Values for `MethodSettings`.
    """

    name: str
    update: Callable[[Batch], Batch] = lambda batch: batch
    init: Callable[[State], State] = lambda state: state
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    def __call__(self, choice: str | int | None = None, **settings: Any) -> Self:
        """Returns this link with other settings. `choice` is the value of its first."""
        if choice is not None and not self.settings:
            raise InputError(f"The link {self.name!r} has no setting to take {choice!r}.")
        first = {} if choice is None else {next(iter(self.settings)): choice}
        return dataclasses.replace(self, settings={**self.settings, **first, **settings})


def _init_exposure(state: State) -> State:
    return state.with_learned(exposure=init_exposure(dark_level=state.settings.dark_level))


def _gate(batch: Batch) -> Batch:
    state, shape = batch.state, batch.state.source.spec.shape
    source = Model(state, state.source, batch.keys["views"])(batch.images, batch.context)
    is_sure = ops.confidence(ops.resize(source.logits, shape)) > state.settings.gate_confidence
    plain = ops.log_softmax(ops.resize(batch.plain.logits, shape))
    gated = jnp.where(is_sure[:, None], plain, batch.target)
    return batch._replace(prediction=gated, target=gated)


def _init_bank(state: State) -> State:
    widths = state.source.spec.config.decoder_hidden_size, len(state.source.spec.class_names)
    empty = (jnp.zeros((state.settings.memory, width)) for width in widths)
    return state.with_learned(bank=MemoryBank(*empty))


def _vote(batch: Batch) -> Batch:
    """Adds the stored probabilities, weighted by similarity, and then stores a sample of pixels."""
    bank, features = batch.state.learned.bank, batch.plain.activations
    assert bank
    probs = jax.nn.softmax(jnp.moveaxis(batch.plain.logits, -3, -1))
    units = features * jax.lax.rsqrt(jnp.square(features).sum(-1, keepdims=True) + 1e-12)
    votes = jax.nn.softmax(_SHARPNESS * units @ bank.features.T) @ bank.probs
    votes = ops.resize(jnp.moveaxis(votes, -1, -3), batch.target.shape[-2:])
    size = len(bank.features)
    chosen = jax.random.choice(batch.keys["memory"], probs[..., 0].size, (-(-size // _TURNOVER),))

    def push(old: Array, new: Array) -> Array:
        return jnp.concatenate([new.reshape(-1, new.shape[-1])[chosen], old])[:size]

    state = batch.state.with_learned(bank=MemoryBank(*map(push, bank, (units, probs), strict=True)))
    return batch._replace(state=state, target=jnp.log(ops.softmax(batch.target) + votes))


def _resample(batch: Batch) -> Batch:
    """Draws as many tiles as there are, by the mean inverse share of their pixels' classes."""
    (count, classes, *grid), side = batch.target.shape, batch.state.settings.regions
    predicted = jax.nn.one_hot(batch.target.argmax(ops.CLASS_AXIS), classes, axis=ops.CLASS_AXIS)
    rarity = ops.class_sum(predicted / jnp.maximum(predicted.sum((0, 2, 3), keepdims=True), 1))
    down, across = (np.eye(side)[np.arange(n) * side // n] for n in grid)
    areas = np.maximum(np.outer(down.sum(0), across.sum(0)), 1)
    odds = (down.T @ rarity @ across / areas).ravel()
    drawn = jax.random.choice(batch.keys["regions"], len(odds), odds.shape, p=odds / odds.sum())
    draws = jnp.bincount(drawn, length=len(odds)).reshape(count, side, side)
    return batch._replace(weights=batch.weights * (jnp.matmul(down, draws) @ across.T))


def _init_student(state: State) -> State:
    settings, source = state.settings, state.source
    weights = {
        name: value
        for name, value in source.weights.items()
        if re.search(TRAINED[settings.trained], name) and ".running_" not in name
    }
    student = Trained(weights, {} if settings.prompt == "none" else source.prompts)
    return state.with_learned(student=student, optimiser=jax.jit(optimiser(settings).init)(student))


def _learn(batch: Batch) -> Batch:
    settings, learned = batch.state.settings, batch.state.learned

    def mean_loss(logits: Logits) -> Array:
        losses = batch.objective(ops.log_softmax(logits), batch.target / settings.temperature)
        return (batch.weights * losses).sum() / jnp.maximum(batch.weights.sum(), 1)

    loss, gradients = batch.gradient(mean_loss)
    updates, moments = optimiser(settings).update(gradients, learned.optimiser, learned.student)
    student = optax.apply_updates(learned.student, updates)
    state = batch.state.with_learned(student=student, optimiser=moments)
    return batch._replace(state=state, loss=loss)


def _init_teacher(state: State) -> State:
    return state.with_learned(teacher=state.learned.student)


def _average(batch: Batch) -> Batch:
    def towards(old: Any, new: Any, decay: Array) -> Any:
        # optax's decay * old + (1 - decay) * new has rounding errors as large as TTAP's steps.
        return jax.tree.map(lambda old, new: old + (1 - decay) * (new - old), old, new)

    state, decay = batch.state, batch.state.settings.teacher_decay
    module = state.prompt_layout.build(state.source.prompts)
    decays = decay, module.teacher_decay(decay, batch.context)
    assert state.learned.teacher
    parts = map(towards, state.learned.teacher, state.learned.student, decays, strict=True)
    return batch._replace(state=state.with_learned(teacher=Trained(*parts)))


def _restore(batch: Batch) -> Batch:
    state, student, key = batch.state, batch.state.learned.student, batch.keys["restoration"]
    # One draw serves all tensors, since each draw is a loop of its own to compile.
    total = sum(value.size for value in student.weights.values())
    resets = jax.random.bernoulli(key, state.settings.restore_probability, (total,))
    restored, start = {}, 0
    for name, value in student.weights.items():
        reset = resets[start : start + value.size].reshape(value.shape)
        restored[name] = jnp.where(reset, state.source.weights[name], value)
        start += value.size
    return batch._replace(state=state.with_learned(student=student._replace(weights=restored)))


exposure = Link("exposure", init=_init_exposure, settings={"exposure": "on"})
"""Undoes fog and darkness before the image is resized."""
normalisation = Link("normalisation", settings={"normalisation": "batch"})
"""Chooses the statistics of the head's BatchNorm, or another norm in its place."""
prompt = Link("prompt", settings={"prompt": "ttap"})
"""Adds a visual prompt, which `learn` trains."""
views = Link("views", settings={"views": "four"})
"""Test-time augmentation: predicts the average over resized and mirrored views."""
gate = Link("gate", _gate, settings={"gate": "on"})
"""CoTTA's gate: keeps the unaugmented prediction wherever the source model is confident."""
memory = Link("memory", _vote, _init_bank, {"memory": 512})
"""Corrects each pseudo-label by the vote of similar pixels in earlier images."""
regions = Link("regions", _resample, settings={"regions": 8})
"""Region-level resampling: tiles with rare classes count more in the loss."""
learn = Link("learn", _learn, _init_student, {"trained": "all"})
"""Takes one Adam step on a subset of the weights, and on any prompt."""
teacher = Link("teacher", _average, _init_teacher, {"teacher": "on"})
"""A moving average of the student makes the predictions and the pseudo-labels."""
restoration = Link("restoration", _restore, settings={"restoration": "on"})
"""CoTTA's stochastic restoration: resets random weights of the student to the source's."""

ORDER = exposure, normalisation, prompt, views, gate, memory, regions, learn, teacher, restoration
