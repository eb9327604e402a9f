"""Saves a state, which may be any pytree, and loads it back, without pickles.

An array's key is its path of field names and layer names, as in `state/layers/cache/counts`.
Settings are JSON, by name. No key holds the name of a class or the kind of a container.
"""

import json
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np

from trust_jax.data import npz
from trust_jax.data.storage import check_version
from trust_jax.errors import InputError
from trust_jax.runs import migrate
from trust_jax.settings import Settings, upgraded_settings

VERSION = 6


def save_state(path: str | os.PathLike, state: Any) -> None:
    """Writes `state` to the `.npz` file `path`, which appears whole or not at all."""
    npz.write_npz(Path(path), state_arrays(state))


def load_state[State](path: str | os.PathLike, like: State) -> State:
    """Reads what `save_state` wrote, in this release or an earlier one, numeric settings included.

    Args:
        path: The file.
        like: A state of the same method, sizes and choices, such as `adapter.init(spec)`.

    Raises:
        InputError: If the file is not a saved state, or does not fit `like`.
    """
    return state_from(npz.open_npz(Path(path)), like, Path(path))


def state_arrays(state: Any) -> dict[str, np.ndarray]:
    """Returns the arrays of a saved state, by key."""
    parts = {_key(place): part for place, part in _flatten(state)[0]}
    settings = {key: part.plain() for key, part in parts.items() if isinstance(part, Settings)}
    arrays = {key: np.asarray(_storable(parts[key])) for key in parts if key not in settings}
    return {
        "state_version": np.array(VERSION),
        "settings": np.array(json.dumps(settings)),
        **arrays,
    }


def state_from[State](arrays: Mapping[str, npz.StoredArray], like: State, path: Path) -> State:
    """Undoes `state_arrays`, given the arrays that are stored in `path`."""
    stored: dict[str, Any] = dict(arrays)
    if "state_version" not in stored:
        raise InputError(f"{path} is not a saved state.")
    version = stored.pop("state_version").read().tolist()
    check_version(path, version, VERSION)
    parts, structure = _flatten(like)
    expected = {_key(place): part for place, part in parts}
    try:
        if version < 3:
            old = {f"state{jax.tree_util.keystr(place)}": part for place, part in parts}
            keys = dict(zip(old, expected, strict=True))
            stored = {keys.get(k, k): v for k, v in migrate.state(stored, version, old).items()}
        else:
            stored |= json.loads(stored.pop("settings").read().item())
    except (LookupError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged: its settings cannot be read.") from error

    _check_same(path, stored := migrate.with_added_arrays(stored, version, expected), expected)
    return jax.tree.unflatten(structure, [_load(path, stored[k], expected[k]) for k in expected])


def _storable(leaf: Any) -> jax.Array:
    """NumPy's files have no type for a random key, nor for bfloat16 and its kin."""
    array = jnp.asarray(leaf)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array)
    return array.astype(jnp.float32) if array.dtype.isbuiltin == 2 else array


def _load(path: Path, stored: Any, like: Any) -> Any:
    if not isinstance(like, Settings):
        array, like = jnp.asarray(npz.whole(stored)), jnp.asarray(like)
        if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
        return array.astype(like.dtype)
    values = upgraded_settings(stored, like.fields())
    static = [name for name, field in like.fields().items() if field.metadata.get("static")]
    for name in values.keys() & like.fields().keys() - set(static):
        values[name] = jnp.asarray(values[name], jnp.float32)
    _check_same(path, values, vars(like), static)
    return like.pick(values)


def _check_same(
    path: Path, stored: Mapping[str, Any], expected: Mapping[str, Any], static: Container[str] = ()
) -> None:
    def describe(parts: Mapping[str, Any], key: str) -> str:
        if key not in parts or key in static or isinstance(parts[key], str):
            return str(parts.get(key, "absent"))
        if isinstance(parts[key], dict | Settings):
            return "a group of settings"
        array = parts[key] if isinstance(parts[key], npz.StoredArray) else _storable(parts[key])
        return f"{array.dtype}{list(array.shape)}"

    for key in sorted(stored.keys() | expected.keys()):
        if (found := describe(stored, key)) != (wanted := describe(expected, key)):
            raise InputError(
                f"{path} was saved for another method, detector or capacity: "
                f"{key} is {found} there and {wanted} here."
            )


def _flatten(state: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Returns the arrays and the groups of settings, each with its place, and the structure."""
    return jax.tree.flatten_with_path(state, is_leaf=lambda node: isinstance(node, Settings))


def _key(place: tuple[Any, ...]) -> str:
    names = (quote(jax.tree_util.keystr((step,), simple=True), safe="") for step in place)
    return "/".join(["state", *names])
