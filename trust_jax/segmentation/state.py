"""What a method carries from picture to picture."""

import dataclasses
import logging
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, UInt32

from trust_jax.errors import InputError, unknown_name
from trust_jax.filters import exposure
from trust_jax.models.segformer.parameters import FreshWeights, Layout, Parameters
from trust_jax.models.segmenter import Segmenter
from trust_jax.segmentation.memory import Bank
from trust_jax.segmentation.normalisation import AVERAGING_RULES, Statistics, mix
from trust_jax.segmentation.prompts import PROMPTS
from trust_jax.segmentation.settings import TRAINED, MethodSettings

logger = logging.getLogger(__name__)

_LARGE = 2**19


class Trained(NamedTuple):
    """The values that a method trains. All others stay in the source model, undifferentiated."""

    weights: Parameters
    prompts: Parameters

    def over(self, source: Segmenter) -> Segmenter:
        return Segmenter(source.spec, source.weights | self.weights, source.prompts | self.prompts)


class Learned(NamedTuple):
    """All that a step changes. Parts that a method lacks are None."""

    student: Trained
    teacher: Trained | None
    optimiser: optax.OptState
    statistics: Statistics
    bank: Bank | None
    exposure: exposure.ExposureState | None
    key: UInt32[Array, " 2"]


class State(NamedTuple):
    """A method's state. `source` is the model before adaptation, with the first prompts."""

    settings: MethodSettings
    source: Segmenter
    prompt_layout: Layout
    learned: Learned


def initial_state(settings: MethodSettings, segmenter: Segmenter) -> State:
    """Returns the state before the first picture."""
    settings = jax.tree.map(jnp.float32, settings)
    source, prompt_layout = _with_prompts(segmenter, settings)
    weights = {
        name: value
        for name, value in source.weights.items()
        if re.search(TRAINED[settings.trained], name) and ".running_" not in name
    }
    student = Trained(weights, {} if settings.prompt == "none" else source.prompts)
    sizes = source.spec.config.decoder_hidden_size, len(source.spec.class_names)
    learned = Learned(
        student=student,
        teacher=student if settings.teacher == "on" else None,
        optimiser=jax.jit(optimiser(settings).init)(student) if settings.learns else None,
        statistics=Statistics.initial(source.network.head.moments),
        bank=Bank.empty(settings.memory, *sizes) if settings.memory else None,
        exposure=exposure.init(dark_level=settings.dark_level)
        if settings.exposure == "on"
        else None,
        key=jax.random.PRNGKey(int(settings.seed)),
    )
    return State(settings, source, prompt_layout, learned)


def optimiser(settings: MethodSettings) -> optax.GradientTransformation:
    """AdamW, or Adam with an L2 penalty. It is built inside the step, so that rates are leaves."""

    def adam(rate: Any) -> optax.GradientTransformation:
        steps = optax.chain(
            optax.add_decayed_weights(settings.l2_penalty),
            optax.adamw(rate, weight_decay=settings.weight_decay),
        )
        # Joined in one vector, small tensors compile once. Large ones would be slow to copy.
        return optax.partition(
            {"small": optax.flatten(steps), "large": steps},
            lambda values: {n: "large" if v.size > _LARGE else "small" for n, v in values.items()},
        )

    prompt_rate = settings.learning_rate * settings.prompt_rate_factor
    parts = (
        optax.identity() if settings.trained == "nothing" else adam(settings.learning_rate),
        optax.identity()
        if settings.prompt == "none"
        else optax.chain(PROMPTS[settings.prompt].regulariser(), adam(prompt_rate)),
    )

    def init(values: Trained) -> Any:
        return tuple(part.init(value) for part, value in zip(parts, values, strict=True))

    def update(gradients: Trained, state: Any, values: Trained) -> tuple[Trained, Any]:
        steps = zip(parts, gradients, state, values, strict=True)
        updates, state = zip(*(part.update(*rest) for part, *rest in steps), strict=True)
        return Trained(*updates), state

    return optax.GradientTransformation(init, update)


def adapted_segmenter(state: State) -> Segmenter:
    """Returns the model that now makes the predictions: the teacher, if there is one.

    Its BatchNorm holds the stream's moving average, if the method normalises by the stream.
    """
    learned, settings = state.learned, state.settings
    segmenter = (learned.teacher or learned.student).over(state.source)
    if settings.normalisation in ("layer", "group"):
        logger.warning("A checkpoint has no %s norm: it gets BatchNorm.", settings.normalisation)
    if settings.normalisation not in AVERAGING_RULES:
        return segmenter
    source = segmenter.network.head.moments
    mean, variance = mix(source, learned.statistics.average, settings.source_weight)
    moments = {"head.batch_norm.running_mean": mean, "head.batch_norm.running_var": variance}
    return segmenter._replace(weights=segmenter.weights | moments)


def _with_prompts(segmenter: Segmenter, settings: MethodSettings) -> tuple[Segmenter, Layout]:
    """A checkpoint's own prompts are part of the model. Without any, fresh ones are drawn."""
    saved = segmenter.spec.prompt
    kind = settings.prompt if saved == "none" else saved
    if kind not in PROMPTS:
        raise unknown_name("prompt in the model's folder:", kind, PROMPTS)
    if settings.prompt not in ("none", kind):
        raise InputError(
            f"This model was trained with {saved} prompts, so it cannot take {settings.prompt} "
            "prompts. Choose another method, or the model from before it had prompts."
        )
    weights = FreshWeights.seeded(int(settings.seed))
    layout, fresh = Layout.split(PROMPTS[kind](weights, segmenter.spec))
    if saved == "none":
        spec = dataclasses.replace(segmenter.spec, prompt=kind)
        return Segmenter(spec, segmenter.weights, jax.device_put(fresh)), layout
    if jax.tree.map(jnp.shape, fresh) != jax.tree.map(jnp.shape, segmenter.prompts):
        raise InputError(f"The model's {saved} prompts were made for another network or size.")
    return segmenter, layout
