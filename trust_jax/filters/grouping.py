"""Greedy grouping around the best remaining item: NMS, and the cache's clustering."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.filters.assignment import UNMATCHED


class Groups(NamedTuple):
    leaders: Int[Array, " capacity"]  # Best first, then UNMATCHED.
    group_of: Int[Array, " items"]  # UNMATCHED for an item that no group took.


def group_greedily(
    priority: Float[Array, " items"],
    joins: Callable[[Int[Array, ""], Bool[Array, " items"]], Bool[Array, " items"]],
    capacity: int,
) -> Groups:
    """Lets the best free item lead a group of those that `joins(leader, free)` marks, and repeats.

    Items whose priority is not positive take no part. Each round costs one row of comparisons,
    so no items x items matrix is formed, and the rounds stop when no item is free.
    """

    def lead(carry: tuple[Array, Array, Array, Groups]) -> tuple[Array, Array, Array, Groups]:
        count, leader, priority, groups = carry
        free = priority > 0
        members = (free & joins(leader, free)) | (jnp.arange(len(free)) == leader)
        priority = jnp.where(members, 0, priority)
        groups = Groups(
            groups.leaders.at[count].set(leader), jnp.where(members, count, groups.group_of)
        )
        return count + 1, jnp.argmax(priority), priority, groups

    empty = Groups(jnp.full(capacity, UNMATCHED), jnp.full(len(priority), UNMATCHED))
    return jax.lax.while_loop(
        lambda carry: (carry[0] < capacity) & (carry[2][carry[1]] > 0),
        lead,
        (jnp.int32(0), jnp.argmax(priority), priority, empty),
    )[-1]
