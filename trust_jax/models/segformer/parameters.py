"""Parameters outside their modules: by name, freshly drawn, and back in a checkpoint's layout."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from trust_jax.models.checkpoint import Weights

Parameters = dict[str, Array]
"""By attribute path, as in "encoder.block.2.attention.query.kernel". Any subset is a pytree."""

_CHECKPOINT_NAMES = {
    r"^encoder": "segformer.encoder",
    r"^head": "decode_head",
    r"\.(kernel|scale)$": ".weight",
    r"attention\.(query|key|value)": r"attention.self.\1",
    r"attention\.output": "attention.output.dense",
    r"attention\.reduction": "attention.self",
    r"dwconv": "dwconv.dwconv",
    r"linear_c\.\d": r"\g<0>.proj",
}
_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """A module without its values."""

    names: tuple[str, ...]
    structure: Any

    @classmethod
    def split(cls, module: nnx.Module) -> tuple[Self, Parameters]:
        leaves, structure = jax.tree.flatten_with_path(module)
        values = {
            jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
            for path, leaf in leaves
        }
        return cls(tuple(values), structure), values

    def build(self, parameters: Parameters) -> Any:
        return jax.tree.unflatten(self.structure, [parameters[name] for name in self.names])


@dataclasses.dataclass(frozen=True)
class FreshWeights(Weights):
    """Stands in for a checkpoint, and draws each tensor as SegFormer's authors initialise it."""

    _random: np.random.Generator = dataclasses.field(kw_only=True)

    @classmethod
    def seeded(cls, seed: int) -> Self:
        return cls(np.float32, Path(), {}, set(), _random=np.random.default_rng(seed))

    def take(self, name: str, *shape: int) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, name in ("weight", "running_var"), np.float32)
        deviation = 0.02
        if len(shape) == 4 and shape[-1] > 1:
            is_depthwise = shape[1] == 1
            deviation = (2 / (1 if is_depthwise else shape[0])) ** 0.5 / shape[-1]
        return deviation * self._random.standard_normal(shape, np.float32)


def checkpoint_tensors(parameters: Mapping[str, Array]) -> dict[str, np.ndarray]:
    """Returns a network's parameters under transformers' names and in its layouts."""
    tensors = {"decode_head.batch_norm.num_batches_tracked": np.zeros((), np.int64)}
    for name, value in parameters.items():
        for pattern, replacement in _CHECKPOINT_NAMES.items():
            name = re.sub(pattern, replacement, name)
        parts = {name: np.asarray(value)}
        if stacked := re.fullmatch(r"(.*\.block\.\d)(\..*)", name):
            parts = {f"{stacked[1]}.{i}{stacked[2]}": part for i, part in enumerate(parts[name])}
        for key, part in parts.items():
            tensors[key] = np.ascontiguousarray(part.transpose(_TORCH_AXES[part.ndim]))
    return tensors
