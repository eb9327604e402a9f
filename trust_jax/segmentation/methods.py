"""Makes a method, from a chain of links or from the name of a preset."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Int

from trust_jax.errors import InputError, unknown_name
from trust_jax.models.segmenter import Segmenter
from trust_jax.segmentation.links import ORDER, Link
from trust_jax.segmentation.presets import DEFAULT_METHOD, METHODS
from trust_jax.segmentation.state import MethodSettings, State, initial_state
from trust_jax.segmentation.steps import ImageOrStack, step
from trust_jax.settings import checked_settings

logger = logging.getLogger(__name__)


class SegmentationAdapter(NamedTuple):
    """A method: a pair of pure functions. `step` fits `jax.jit` and `lax.scan`."""

    init: Callable[[Segmenter], State]
    step: Callable[[State, ImageOrStack], tuple[State, Int[Array, "*batch height width"]]]


def chain(*links: Link, seed: int = 0) -> SegmentationAdapter:
    """Composes a method. Built-in links keep the order of `links.ORDER`; yours go anywhere.

    Raises:
        InputError: If a link is out of order, lacks another that it needs, or has a bad setting.
    """
    if others := [type(link).__name__ for link in links if not isinstance(link, Link)]:
        raise InputError(f"chain takes each Link as an argument, not a {others[0]}.")
    settings = method_settings((), _settings_of(links) | {"seed": seed})
    given = [link.name for link in links if link in ORDER]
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
    chosen = method_settings(METHODS[name].links, settings)

    def init(segmenter: Segmenter) -> State:
        if name == "ttap_released" and segmenter.spec.prompt == "none":
            logger.warning("This model has had no warm-up, so TTAP starts from neutral prompts.")
        return initial_state(chosen, _links_for(chosen), segmenter)

    return SegmentationAdapter(init, step)


def method_settings(links: Sequence[Link], changes: Mapping[str, Any]) -> MethodSettings:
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


def _settings_of(links: Sequence[Link]) -> dict[str, Any]:
    return {key: value for link in links for key, value in link.settings.items()}


def _links_for(settings: MethodSettings) -> tuple[Link, ...]:
    """A built-in link is in use if the setting of its name differs from the default."""
    in_use = {key for key, value in vars(settings).items() if value != getattr(MethodSettings, key)}
    in_use |= {"learn"} if settings.learns else set()
    return tuple(link for link in ORDER if link.name in in_use)
