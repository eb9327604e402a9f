"""Settings as pytrees: numbers are leaves, so a sweep is one `vmap`; sizes are static."""

import dataclasses
import functools
import logging
import numbers
from collections.abc import Container, Mapping
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from trust_jax.errors import InputError, unknown_name

_RENAMED = {
    "disagreement_doubt": "disagreement_penalty",
    "miss_doubt": "miss_penalty",
    "idle_doubt": "idle_penalty",
    "weak_score": "id_score",
}
_DELETED = {
    "appearance_sharpness": 0,
    "prompt_rate_factor": 1,
    "min_confidence": 0,
    "min_affinity": 0.26,
    "strength_sharpness": 0.759,
    "runner_up_weight": 1,
}
"""Each with its last default, which is dropped without a warning."""

logger = logging.getLogger(__name__)


def number(
    default: float | str,
    *,
    within: tuple[float, float] = (0, 1),
    search: tuple[float, float] | None = None,
) -> Any:
    """Declares a numeric setting. It is a leaf of the state, so changing it does not recompile.

    Args:
        default: A number or, in a layer, the name of a field of the detector's `ScoreScale`.
        within: The least and greatest values allowed.
        search: The range that `tune` searches, if any.
    """
    return dataclasses.field(default=default, metadata={"within": within, "search": search})


def size(default: int, *, within: tuple[int, int]) -> Any:
    """Declares a capacity or count. It fixes array shapes, so changing it recompiles."""
    return dataclasses.field(default=default, metadata={"within": within, "static": True})


def choice(*options: str) -> Any:
    """Declares a static choice. The first option is the default."""
    return dataclasses.field(default=options[0], metadata={"options": options, "static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Base class: each subclass becomes a frozen dataclass and a pytree."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field]:
        return vars(cls)["__dataclass_fields__"]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Builds the settings from those of `values` that belong to this class."""
        return cls(**{name: values[name] for name in cls.fields() if name in values})

    def plain(self) -> dict[str, Any]:
        """Returns the values as JSON holds them, in float32's shortest spelling, such as 0.7."""
        return {
            name: value
            if self.fields()[name].metadata.get("static")
            else np.asarray(value, np.float32).astype(str).astype(float).tolist()
            for name, value in vars(self).items()
        }


@functools.cache
def union(*groups: Any) -> type[Settings]:
    """Returns one class with the settings of all `groups`. A name's first declaration holds."""
    fields: dict[str, Any] = {}
    for group in groups:
        for name, field in group.fields().items():
            fields.setdefault(
                name, dataclasses.field(default=field.default, metadata=field.metadata)
            )
    return type("Settings", (Settings,), fields | {"__annotations__": dict.fromkeys(fields, Any)})


def upgraded_settings(values: Mapping[str, Any], known: Container[str]) -> dict[str, Any]:
    """Returns settings that an earlier release stored, given the names that are `known` today."""
    upgraded = {}
    for name, value in values.items():
        if name in known or name not in _DELETED:
            is_renamed = name not in known and _RENAMED.get(name) in known
            upgraded[_RENAMED[name] if is_renamed else name] = value
        elif value not in (_DELETED[name], float(np.float32(_DELETED[name]))):
            logger.warning("Ignoring %s=%s: that setting no longer exists.", name, value)
    return upgraded


def checked_settings(
    kind: str, fields: Mapping[str, dataclasses.Field], values: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a user's `values`, each `checked`. `kind` is what errors call an unknown one."""
    values = upgraded_settings(values, fields)
    for name in values:
        if name not in fields:
            raise unknown_name(kind, name, fields)
    return {name: checked(fields[name], value) for name, value in values.items()}


def checked(field: dataclasses.Field, value: Any) -> Any:
    """Returns a user's `value` for `field` as a plain Python value, or says what is wrong."""
    if "options" in field.metadata:
        if value not in field.metadata["options"]:
            raise unknown_name(field.name, str(value), field.metadata["options"])
        return value
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    low, high = field.metadata["within"]
    whole = field.metadata.get("static", False)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high) or (whole and value != int(value)):
        kind = "a whole number" if whole else "a number"
        raise InputError(f"{field.name} must be {kind} from {low:g} to {high:g}, not {value!r}.")
    return int(value) if whole else float(value)
