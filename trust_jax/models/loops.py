"""A loop over like layers, which keeps a program small and quick to compile."""

from collections.abc import Callable
from typing import TypeVar

from jax import lax

Layer = TypeVar("Layer")
Carry = TypeVar("Carry")


def scan_layers(apply: Callable[[Layer, Carry], Carry], layers: Layer, carry: Carry) -> Carry:
    """Applies stacked layers in turn, compiling one of them."""
    return lax.scan(lambda carry, layer: (apply(layer, carry), None), carry, layers)[0]
