"""Saves a method's state and loads it back, without pickles."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from trust_jax.data import npz
from trust_jax.data.storage import check_version
from trust_jax.errors import InputError
from trust_jax.pipeline.state_migration import from_version_1, structure_in_version_1

State = TypeVar("State")

VERSION = 2
_VERSION_KEY, _STATIC_KEY = "state_version", "static_values"


def save_state(path: str | os.PathLike, state: Any) -> None:
    """Writes `state` to the `.npz` file `path`, which appears whole or not at all."""
    npz.write_npz(Path(path), state_arrays(state))


def load_state(path: str | os.PathLike, like: State) -> State:
    """Reads what `save_state` wrote, numeric settings included.

    Args:
        path: The file.
        like: A state of the same method, sizes and choices, such as `adapter.init(spec)`.
    """
    return state_from(npz.open_npz(Path(path)), like, Path(path))


def state_arrays(state: Any) -> dict[str, np.ndarray]:
    """Returns the arrays of a saved state, by name."""
    static = np.array(_static_values(jax.tree.structure(state)), str)
    return {_VERSION_KEY: np.array(VERSION), _STATIC_KEY: static, **_named_leaves(state)}


def state_from(arrays: Mapping[str, npz.StoredArray], like: State, path: Path) -> State:
    """Undoes `state_arrays`, given the arrays that are stored in `path`."""
    stored: dict[str, npz.AnyArray] = dict(arrays)
    if _VERSION_KEY not in stored:
        raise InputError(f"{path} is not a saved state.")
    version = npz.whole(stored.pop(_VERSION_KEY)).tolist()
    check_version(path, version, VERSION)
    static = npz.whole(stored.pop(_STATIC_KEY)).tolist() if _STATIC_KEY in stored else []
    expected, structure = _named_leaves(like), jax.tree.structure(like)
    if version == 1:
        stored, structure = from_version_1(stored, expected), structure_in_version_1(like)
    for name in sorted(stored.keys() | expected.keys()):
        found, wanted = _describe(stored.get(name)), _describe(expected.get(name))
        if found != wanted:
            raise InputError(
                f"{path} was saved for another method, detector or capacity: "
                f"{name} is {found} there and {wanted} here."
            )
    for found, wanted in itertools.zip_longest(static, _static_values(structure)):
        if found != wanted:
            raise InputError(f"{path} was saved with a setting of {found}, which here is {wanted}.")
    leaves = [jnp.asarray(npz.whole(stored[name])) for name in expected]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _named_leaves(state: Any) -> dict[str, np.ndarray]:
    return {
        f"state{jax.tree_util.keystr(path)}": np.asarray(jnp.asarray(leaf))
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _static_values(structure: Any) -> list[str]:
    """Returns the settings that live in a pytree's structure rather than in its leaves."""
    _, own = structure.node_data() or (None, None)
    plain = [str(value) for value in jax.tree.leaves(own) if isinstance(value, str | int | float)]
    return plain + [value for child in structure.children() for value in _static_values(child)]


def _describe(array: npz.AnyArray | None) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"
