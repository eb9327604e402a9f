"""A loop over like layers, which keeps a program small and quick to compile."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import numpy as np
from jax import lax

Layer = TypeVar("Layer")
Carry = TypeVar("Carry")


def stack(layers: Iterable[Layer]) -> Layer:
    """Merges like layers into one whose parameters have a leading axis, for `scan_layers`."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


def scan_layers(apply: Callable[[Layer, Carry], Carry], layers: Layer, carry: Carry) -> Carry:
    """Applies stacked layers in turn, compiling one of them."""
    return lax.scan(lambda carry, layer: (apply(layer, carry), None), carry, layers)[0]
