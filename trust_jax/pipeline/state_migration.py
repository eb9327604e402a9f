"""Brings the arrays of a saved state of version 1 up to date."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from trust_jax.data import npz

_FIXED_DARK_RANGE = np.float32(0.05)
_ADAM_LEAF = re.compile(
    r"(?P<part>(?P<learned>.*)\.optimiser\[(?P<index>[01])\](?:\[1\])?)"
    r"\.inner_states\['(?:small|large)'\]\.inner_state"
    r"(?P<field>\[1\]\[0\]\.(?:count|mu|nu))(?P<tensor>\[.*\])?"
)


def from_version_1(
    stored: Mapping[str, npz.AnyArray], expected: Mapping[str, np.ndarray]
) -> dict[str, npz.AnyArray]:
    """Returns `stored` with the names and shapes of `expected`, if it is the same method's."""
    migrated = _with_split_moments(stored, expected)
    for name, leaf in expected.items():
        # The exposure stage's hand-over to darkness had a fixed width.
        if name.endswith(".settings.dark_range"):
            migrated.setdefault(name, np.asarray(_FIXED_DARK_RANGE))
        # Every method kept the class embeddings, whether it read them or not.
        if (
            name.endswith(".class_embeddings")
            and name in stored
            and leaf.shape[1:] == stored[name].shape
        ):
            migrated[name] = leaf
    return migrated


def structure_in_version_1(state: Any) -> Any:
    """Returns the structure of `state` without the optimiser's division into small and large."""

    def is_divided(node: Any) -> bool:
        return hasattr(node, "inner_states")  # By name, so that a replay need not import optax.

    pruned = jax.tree.map(lambda x: None if is_divided(x) else x, state, is_leaf=is_divided)
    return jax.tree.structure(pruned)


def _with_split_moments(
    stored: Mapping[str, npz.AnyArray], expected: Mapping[str, np.ndarray]
) -> dict[str, npz.AnyArray]:
    """Segmentation's Adam kept each moment of all tensors in one vector, the large ones too."""
    migrated = dict(stored)
    for name in expected:
        if not (leaf := _ADAM_LEAF.fullmatch(name)) or leaf["tensor"]:
            continue
        if (old := leaf["part"] + leaf["field"]) not in stored:
            continue
        migrated.pop(old, None)
        migrated[name] = values = npz.whole(stored[old])
        trained = f"{leaf['learned']}.student.{('weights', 'prompts')[int(leaf['index'])]}"
        tensors = {k.removeprefix(trained): v for k, v in expected.items() if k.startswith(trained)}
        sizes = [tensor.size for tensor in tensors.values()]
        if values.shape != (sum(sizes),):  # The count of steps, or another method's moments.
            continue
        small = [values[:0]]
        for key, piece in zip(tensors, np.split(values, np.cumsum(sizes)[:-1]), strict=True):
            if (large := name.replace("['small']", "['large']") + key) in expected:
                migrated[large] = piece.reshape(tensors[key].shape)
            else:
                small.append(piece)
        migrated[name] = np.concatenate(small)
    return migrated
