"""Small array operations that the filters share."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

TINY = 1e-10
"""The paper's epsilon: keeps logarithms and divisions finite."""

einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)
"""Full float32 on every device; GPUs and TPUs otherwise round the operands."""


def to_sphere(vectors: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Scales each vector to unit length. Zero stays zero."""
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + TINY**2)


def to_simplex(weights: Float[Array, "*batch classes"]) -> Float[Array, "*batch classes"]:
    """Scales non-negative weights to sum to one. Zero stays zero."""
    return weights / jnp.maximum(jnp.sum(weights, axis=-1, keepdims=True), TINY)


def sum_by(
    values: Float[Array, "n columns"], groups: Int[Array, " n"], count: int
) -> Float[Array, "count columns"]:
    """`segment_sum` as a product. A GPU scatters by atomic adds, whose rounding varies by run."""
    return einsum("ng,nc->gc", jax.nn.one_hot(groups, count, dtype=values.dtype), values)


def stack[Tree](trees: Iterable[Tree]) -> Tree:
    """Merges like pytrees, on the host, into one whose leaves have a leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def select[Tree](mask: Bool[Array, " *rows"], chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over two pytrees, with `mask` spanning the leading axes of every leaf."""

    def select_leaf(a: Array, b: Array) -> Array:
        trailing = max(jnp.ndim(a), jnp.ndim(b)) - mask.ndim
        return jnp.where(mask.reshape(mask.shape + (1,) * trailing), a, b)

    return jax.tree.map(select_leaf, chosen, otherwise)
