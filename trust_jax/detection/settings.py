"""Reading a method's settings back from its state."""

from typing import Any

import numpy as np

from trust_jax.detection.compose import MethodState


def settings_of(state: MethodState) -> dict[str, Any]:
    """Returns every setting as a plain value, fit for JSON and for `make_adapter`."""
    return {
        name: _plain(getattr(group, name))
        for _, group in sorted(state.settings.items())
        for name in group.fields()
    }


def search_space(state: MethodState) -> dict[str, tuple[float, float]]:
    """Returns the range worth searching for each setting that a vmapped sweep can vary."""
    return {
        name: field.metadata["search"]
        for _, group in sorted(state.settings.items())
        for name, field in group.fields().items()
        if field.metadata.get("search")
    }


def _plain(value: Any) -> Any:
    # float32's shortest spelling: 0.7, not 0.699999988.
    return value if isinstance(value, str | int) else float(str(np.float32(value)))
