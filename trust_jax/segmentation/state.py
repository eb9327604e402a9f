"""A method's settings, what it carries from image to image, and the model that results."""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, UInt32

from trust_jax.errors import InputError, unknown_name
from trust_jax.filters.exposure import ExposureState
from trust_jax.models.segformer.network import Moments
from trust_jax.models.segmenter import FreshWeights, Layout, Parameters, Segmenter
from trust_jax.segmentation.prompts import PROMPTS
from trust_jax.settings import Settings, choice, number, size

logger = logging.getLogger(__name__)

_LARGE = 2**19  # Values in a tensor.
BLENDING_RULES = ("batch", "augmented", "moving")
"""These mix the source's moments with the stream's, by `source_weight`."""
AVERAGING_RULES = (*BLENDING_RULES, "global")
"""These keep a moving average, which replaces the source's moments in a saved model."""

TRAINED = {
    "nothing": r"(?!)",
    "batch_norm": r"batch_norm",
    "norms": r"_norm",
    "attention": r"\.attention\.",
    "stage2_attention": r"block\.1\.attention\.",
    "all_but_batch_norm": r"^(?!.*batch_norm)",
    "all": r"",
}
"""A pattern for the names of each subset of the network's parameters."""

VIEWS: dict[str, tuple[float, ...]] = {
    "one": (1,),
    "two": (1,),
    "four": (1, 1.5),
    "six": (1, 0.5, 2),
    "fourteen": (1, 0.5, 0.75, 1.25, 1.5, 1.75, 2),
}
"""Multiples of the network's size. Except in "one", each is also mirrored."""


class MethodSettings(Settings):
    """The settings of all built-in links. Choices and sizes are static; numbers are leaves."""

    exposure: str = choice("off", "on")
    dark_level: Any = number(0.46)
    normalisation: str = choice("source", *AVERAGING_RULES, "local", "layer", "group")
    source_weight: Any = number(0.0)
    momentum: Any = number(0.1)

    trained: str = choice(*TRAINED)
    prompt: str = choice(*PROMPTS)
    objective: str = choice("entropy", "hard", "soft")
    learning_rate: Any = number(1e-3)
    weight_decay: Any = number(0.0)
    l2_penalty: Any = number(0.0)
    temperature: Any = number(1.0, within=(0.01, 100))
    regions: int = size(0, within=(0, 32))
    memory: int = size(0, within=(0, 4096))
    restoration: str = choice("off", "on")
    restore_probability: Any = number(0.01)

    teacher: str = choice("off", "on")
    teacher_decay: Any = number(0.999)
    views: str = choice(*VIEWS)
    averaged: str = choice("probabilities", "logits")
    gate: str = choice("off", "on")
    gate_confidence: Any = number(0.69)
    seed: Any = number(0, within=(0, 2**24))

    @property
    def learns(self) -> bool:
        return self.trained != "nothing" or self.prompt != "none"

    def in_effect(self) -> dict[str, Any]:
        """Returns the settings that the method reads, as plain values."""
        learning = "objective learning_rate weight_decay l2_penalty regions memory restoration"
        is_read = {
            **dict.fromkeys([*learning.split(), "teacher"], self.learns),
            **dict.fromkeys(["averaged", "gate"], self.views != "one"),
            "dark_level": self.exposure == "on",
            "source_weight": self.normalisation in BLENDING_RULES,
            "momentum": self.normalisation in AVERAGING_RULES,
            "temperature": self.objective == "soft",
            "restore_probability": self.restoration == "on",
            "teacher_decay": self.teacher == "on",
            "gate_confidence": self.gate == "on",
        }
        return {name: value for name, value in self.plain().items() if is_read.get(name, True)}


class Statistics(NamedTuple):
    """The moments of the features that reach the head's BatchNorm."""

    batch: Moments  # The latest batch's.
    average: Moments  # Their moving average, which starts from the source's.
    started: Bool[Array, ""]  # Whether there has been a batch.


class MemoryBank(NamedTuple):
    """Unit features and their class probabilities, newest first. Empty rows are zero."""

    features: Float[Array, "size channels"]
    probs: Float[Array, "size classes"]


class Trained(NamedTuple):
    """The values that a method trains. All others stay in the source model, undifferentiated."""

    weights: Parameters
    prompts: Parameters

    def over(self, source: Segmenter) -> Segmenter:
        return Segmenter(source.spec, source.weights | self.weights, source.prompts | self.prompts)


class Learned(NamedTuple):
    """All that a step changes. What a missing link would keep is None, and `extra` is for yours."""

    student: Trained
    teacher: Trained | None
    optimiser: optax.OptState
    statistics: Statistics
    bank: MemoryBank | None
    exposure: ExposureState | None
    key: UInt32[Array, " 2"]
    extra: Any = None


class State(NamedTuple):
    """A method's state. `source` is the model before adaptation, with its initial prompts."""

    settings: MethodSettings
    links: tuple[Any, ...]  # Static, so that one compiled step serves all methods with these links.
    source: Segmenter
    prompt_layout: Layout
    learned: Learned

    def with_learned(self, **changes: Any) -> State:
        return self._replace(learned=self.learned._replace(**changes))


def initial_state(settings: MethodSettings, links: tuple[Any, ...], segmenter: Segmenter) -> State:
    """Returns the state before the first image."""
    settings = jax.tree.map(jnp.float32, settings)
    source, prompt_layout = _with_prompts(segmenter, settings)
    moments, key = source.network.head.moments, jax.random.PRNGKey(int(settings.seed))
    statistics = Statistics(moments, moments, started=jnp.array(False))
    learned = Learned(Trained({}, {}), None, None, statistics, None, None, key)
    state = State(settings, links, source, prompt_layout, learned)
    for link in links:
        if not isinstance(state := link.init(state), State):
            raise InputError(f"The init of {link.name!r} must return a State.")
    return state


def optimiser(settings: MethodSettings) -> optax.GradientTransformation:
    """AdamW, or Adam with an L2 penalty. It is built inside the step, so that rates are leaves."""
    adam = optax.chain(
        optax.add_decayed_weights(settings.l2_penalty),
        optax.adamw(settings.learning_rate, weight_decay=settings.weight_decay),
    )
    # Joined in one vector, small tensors compile once. Large ones would be slow to copy.
    adam = optax.partition({"small": optax.flatten(adam), "large": adam}, _by_size)
    regulariser = PROMPTS[settings.prompt].regulariser()
    parts = (
        optax.identity() if settings.trained == "nothing" else adam,
        optax.identity() if settings.prompt == "none" else optax.chain(regulariser, adam),
    )

    def init(values: Trained) -> Any:
        return tuple(part.init(value) for part, value in zip(parts, values, strict=True))

    def update(gradients: Trained, state: Any, values: Trained) -> tuple[Trained, Any]:
        steps = zip(parts, gradients, state, values, strict=True)
        updates, state = zip(*(part.update(*rest) for part, *rest in steps), strict=True)
        return Trained(*updates), state

    return optax.GradientTransformation(init, update)


def _by_size(values: Parameters) -> dict[str, str]:
    """The smallest tensor counts as small whatever its size, since optax cannot join none."""
    limit = max(_LARGE, min(value.size for value in values.values()))
    return {name: "large" if value.size > limit else "small" for name, value in values.items()}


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
    mean, variance = source.mix(learned.statistics.average, settings.source_weight)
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
