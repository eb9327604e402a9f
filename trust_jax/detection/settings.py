"""Reads and varies the settings of any method whose state holds them as `Settings`."""

from typing import Any

import jax
import jax.numpy as jnp

from trust_jax.settings import Settings, checked_settings
from trust_jax.types import Adapter, DetectorSpec


def settings_of(state: Any) -> dict[str, Any]:
    """Returns every setting as a plain value, fit for JSON, `make_adapter` and `chain`."""
    return {name: value for group in _groups(state) for name, value in group.plain().items()}


def search_space(state: Any) -> dict[str, tuple[float, float]]:
    """Returns the range worth searching for each setting that declares one."""
    ranges = {name: field.metadata.get("search") for name, field in _numbers(state).items()}
    return {name: ends for name, ends in ranges.items() if ends}


def with_settings(adapter: Adapter, **changes: float) -> Adapter:
    """Returns `adapter` with other numeric settings in its first state, and the same step."""

    def init(spec: DetectorSpec) -> Any:
        state = adapter.init(spec)
        values = checked_settings("numeric setting", _numbers(state), changes)
        values = jax.tree.map(jnp.float32, values)

        def changed(node: Any) -> Any:
            return node.pick(vars(node) | values) if _is_group(node) else node

        return jax.tree.map(changed, state, is_leaf=_is_group)

    return Adapter(init, adapter.step)


def _numbers(state: Any) -> dict[str, Any]:
    fields = (item for group in _groups(state) for item in group.fields().items())
    return {name: field for name, field in fields if not field.metadata.get("static")}


def _groups(state: Any) -> list[Settings]:
    return list(filter(_is_group, jax.tree.leaves(state, is_leaf=_is_group)))


def _is_group(node: Any) -> bool:
    return isinstance(node, Settings)
