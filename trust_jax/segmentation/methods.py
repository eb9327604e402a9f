"""The named methods, each a chain of links. Sections are those of Yi et al. (2024)."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Int

from trust_jax.errors import InputError, unknown_name
from trust_jax.models.segmenter import Segmenter
from trust_jax.segmentation import links as ln
from trust_jax.segmentation.state import MethodSettings, State, initial_state
from trust_jax.segmentation.steps import Images, step
from trust_jax.settings import checked_settings

logger = logging.getLogger(__name__)

_TENT = ln.learn("batch_norm", objective="entropy")
_SELF_TRAIN = ln.learn("all", objective="hard", learning_rate=7.5e-6)
_TTAP = ln.learn("attention", objective="hard", learning_rate=1e-6, weight_decay=1e-5)
_TUNE_PROMPT = ln.learn("nothing", objective="hard")
_FAST_TEACHER = ln.teacher(teacher_decay=0.99)

METHODS: dict[str, tuple[ln.Link, ...]] = {
    "source": (),
    "source_aug": (ln.views("six"),),
    # Section 4: normalisation.
    "bn_adapt": (ln.normalisation("batch"),),
    "augbn": (ln.normalisation("augmented", source_weight=0.8),),
    "tent": (ln.normalisation("batch"), _TENT),
    "tent_bn_fixed": (_TENT,),
    "tent_bn_initialised": (ln.normalisation("moving"), _TENT),
    "tent_layer_norm": (ln.normalisation("layer"), _TENT),
    "tent_group_norm": (ln.normalisation("group"), _TENT),
    "local_renorm": (ln.normalisation("local"), _TENT),
    "global_renorm": (ln.normalisation("global", momentum=0.05), _TENT),
    "tent_attention": (_TENT("attention", learning_rate=1e-5),),
    "tent_all": (ln.normalisation("batch"), _TENT("all", learning_rate=1e-5)),
    "tent_all_but_bn": (ln.normalisation("batch"), _TENT("all_but_batch_norm", learning_rate=1e-5)),
    "tent_continual": (_SELF_TRAIN("norms"),),
    # Sections 5 and 6: self-training.
    "single": (_SELF_TRAIN,),
    "single_aug": (ln.views("six"), _SELF_TRAIN),
    "teacher_student": (_SELF_TRAIN, ln.teacher),
    "teacher_student_aug": (ln.views("six"), _SELF_TRAIN, ln.teacher),
    "region_resampling": (ln.regions(8), _SELF_TRAIN, ln.teacher),
    "cotta": (ln.views("fourteen"), ln.gate, _SELF_TRAIN, ln.teacher, ln.restoration),
    # Section 7: prompts. At temperature 1, a student that equals its teacher has no gradient.
    "ttap": (ln.prompt("ttap"), _TTAP(objective="soft", temperature=0.5), _FAST_TEACHER),
    "ttap_released": (ln.prompt("ttap"), _TTAP("stage2_attention"), _FAST_TEACHER),
    "dept": (ln.prompt("dept"), ln.memory(512), _TUNE_PROMPT, _FAST_TEACHER),
    "dvpt": (ln.prompt("dvpt"), _TUNE_PROMPT(learning_rate=1e-2), _FAST_TEACHER),
    "univpt": (
        ln.prompt("univpt"),
        ln.views("four"),
        ln.memory(512),
        _TUNE_PROMPT(learning_rate=1e-5),
        _FAST_TEACHER,
    ),
    "svdp": (
        ln.prompt("svdp"),
        ln.views("fourteen"),
        ln.gate,
        _SELF_TRAIN(learning_rate=1e-4),
        ln.teacher,
        ln.restoration,
    ),
    # Not in the paper. It trains nothing, so errors cannot accumulate in its weights.
    "steady": (
        ln.exposure,
        ln.normalisation("moving", source_weight=0.2, momentum=0.2),
        ln.views("four", averaged="logits"),
    ),
}
DEFAULT_METHOD = "steady"


class SegmentationAdapter(NamedTuple):
    """A method: a pair of pure functions. `step` fits `jax.jit` and `lax.scan`."""

    init: Callable[[Segmenter], State]
    step: Callable[[State, Images], tuple[State, Int[Array, "*batch height width"]]]


def chain(*links: ln.Link, seed: int = 0) -> SegmentationAdapter:
    """Composes a method. Built-in links keep the order of `links.ORDER`; yours go anywhere.

    Raises:
        InputError: If a link is out of order, lacks another that it needs, or has a bad setting.
    """
    settings = method_settings((), _settings_of(links) | {"seed": seed})
    given = [link.name for link in links if link in ln.ORDER]
    if given != (needed := [link.name for link in _links_for(settings)]):
        raise InputError(f"These settings need the links {needed} in that order, not {given}.")
    return SegmentationAdapter(lambda segmenter: initial_state(settings, links, segmenter), step)


def make_segmentation_adapter(name: str = DEFAULT_METHOD, **settings: Any) -> SegmentationAdapter:
    """Returns the method called `name`. A setting may change a link, add it or leave it out.

    Raises:
        InputError: For an unknown method or setting, a value out of range, or a setting that
            the method would not read.
    """
    if name not in METHODS:
        raise unknown_name("segmentation method", name, METHODS)
    chosen = method_settings(METHODS[name], settings)

    def init(segmenter: Segmenter) -> State:
        if name == "ttap_released" and segmenter.spec.prompt == "none":
            logger.warning("This model has had no warm-up, so TTAP starts from neutral prompts.")
        return initial_state(chosen, _links_for(chosen), segmenter)

    return SegmentationAdapter(init, step)


def method_settings(links: Sequence[ln.Link], changes: Mapping[str, Any]) -> MethodSettings:
    """Returns the settings of `links` after a user's `changes`, checked."""
    fields = MethodSettings.fields()
    switches = {key for key, field in fields.items() if field.default == "off"}
    given = _settings_of(links) | dict(changes)
    given |= {k: ("off", "on")[given[k]] for k in switches if isinstance(given.get(k), bool)}
    values = checked_settings("segmentation setting", fields, given)
    # A link that is switched off takes its numbers, and the links that need it, with it.
    in_effect = MethodSettings(**values).in_effect()
    chosen = MethodSettings(**{key: values[key] for key in values if key in in_effect})
    for key in (changes.keys() & values.keys()) - chosen.in_effect().keys():
        raise InputError(f"{key} would have no effect: it needs a link that this method lacks.")
    return chosen


def _settings_of(links: Sequence[ln.Link]) -> dict[str, Any]:
    return {key: value for link in links for key, value in link.settings.items()}


def _links_for(settings: MethodSettings) -> tuple[ln.Link, ...]:
    """A built-in link is in use if the setting of its name differs from the default."""
    in_use = {key for key, value in vars(settings).items() if value != getattr(MethodSettings, key)}
    in_use |= {"learn"} if settings.learns else set()
    return tuple(link for link in ln.ORDER if link.name in in_use)
