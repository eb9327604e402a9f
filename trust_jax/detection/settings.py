"""Reading a method's settings back from its state."""

from typing import Any

from trust_jax.detection.compose import MethodState


def settings_of(state: MethodState) -> dict[str, Any]:
    """Returns every setting as a plain value, fit for JSON and for `make_adapter`."""
    return state.settings.plain()


def search_space(state: MethodState) -> dict[str, tuple[float, float]]:
    """Returns the range worth searching for each setting that a vmapped sweep can vary."""
    return {
        name: field.metadata["search"]
        for name, field in state.settings.fields().items()
        if field.metadata.get("search")
    }
