"""Assigning items to each other or to groups, where any may stay unmatched.

A general solver visits every padded row. `assign` settles the easy rows all at once and runs the
Hungarian search only for the rest, so its cost follows the conflicts in the frame and not the
capacity.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

UNMATCHED = -1


class _Matching(NamedTuple):
    owner: Int[Array, " columns"]
    price: Float[Array, " columns"]  # The dual variables; zero for a column without an owner.
    waiting: Bool[Array, " rows"]


class _Search(NamedTuple):
    distance: Float[Array, " columns"]
    parent: Int[Array, " columns"]  # The previous column on the path; UNMATCHED at its start.
    visited: Bool[Array, " columns"]
    column: Int[Array, ""]


def assign(gain: Float[Array, "rows columns"]) -> Int[Array, " rows"]:
    """Returns each row's column, or UNMATCHED, so that the total gain is greatest.

    A pair whose gain is not positive is never matched.
    """
    rows, columns = gain.shape
    row_ids = jnp.arange(rows)
    gain = jnp.where(gain > 0, gain, -jnp.inf)

    def gains_of(row: Int[Array, ""]) -> Float[Array, " columns+rows"]:
        # Each row has a private column of gain zero, which stands for staying unmatched.
        return jnp.concatenate([gain[row], jnp.where(row_ids == row, 0, -jnp.inf)])

    def augment(matching: _Matching) -> _Matching:
        """Gives one waiting row a column, along the path that loses least (Dijkstra)."""
        owner, price, waiting = matching
        row = jnp.argmax(waiting)

        def extend(search: _Search) -> _Search:
            distance, parent, visited, column = search
            visited |= jnp.arange(len(owner)) == column
            profit = gains_of(owner[column]) - price
            through = distance[column] + profit[column] - profit
            shorter = ~visited & (through < distance)
            distance = jnp.where(shorter, through, distance)
            nearest = jnp.argmin(jnp.where(visited, jnp.inf, distance))
            return _Search(distance, jnp.where(shorter, column, parent), visited, nearest)

        distance = price - gains_of(row)
        distance, parent, visited, end = jax.lax.while_loop(
            lambda search: owner[search.column] != UNMATCHED,
            extend,
            _Search(
                distance,
                jnp.full_like(owner, UNMATCHED),
                jnp.zeros_like(owner, bool),
                jnp.argmin(distance),
            ),
        )
        heir = jnp.where(parent == UNMATCHED, row, owner[parent])
        _, shifted = jax.lax.while_loop(
            lambda path: path[0] != UNMATCHED,
            lambda path: (parent[path[0]], path[1].at[path[0]].set(heir[path[0]])),
            (end, owner),
        )
        price = jnp.where(visited, price + distance[end] - distance, price)
        return _Matching(shifted, price, waiting & (row_ids != row))

    # One round of an auction: each row bids what its favourite is worth over its next choice.
    favourite = jnp.argmax(gain, axis=1)
    others = jnp.where(jnp.arange(columns) == favourite[:, None], 0, gain)
    bid = gain[row_ids, favourite] - others.max(axis=1)
    price = jnp.zeros(columns + rows).at[favourite].max(bid)
    claims = jnp.where(bid == price[favourite], row_ids, UNMATCHED)
    owner = jnp.full(columns + rows, UNMATCHED).at[favourite].max(claims)
    # Prices only rise, so a row that can afford no column now never will.
    tempted = jnp.max(gain - price[:columns], axis=1) > 0
    start = _Matching(owner, price, tempted & (owner[favourite] != row_ids))
    matching = jax.lax.while_loop(lambda matching: matching.waiting.any(), augment, start)
    return invert(matching.owner[:columns], rows)


def invert(partner: Int[Array, " left"], size: int) -> Int[Array, " size"]:
    """Returns the same matching as seen from its other side, which has `size` members."""
    return put(jnp.full(size, UNMATCHED), partner, jnp.arange(len(partner)))


def take(values: Array, rows: Int[Array, " n"], fill: float = 0) -> Array:
    """`values[rows]`, with `fill` where a row is UNMATCHED."""
    return values.at[rows].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def put(values: Array, rows: Int[Array, " n"], new: Array) -> Array:
    """`values` with `new` at `rows`, except where a row is UNMATCHED."""
    return values.at[rows].set(new, mode="drop", wrap_negative_indices=False)


def pair_in_order(left: Bool[Array, " left"], right: Bool[Array, " right"]) -> Int[Array, " left"]:
    """Matches the k-th marked item on the left to the k-th on the right, while both last."""
    ranked = invert(jnp.where(right, jnp.cumsum(right) - 1, UNMATCHED), len(left))
    return jnp.where(left, ranked[jnp.cumsum(left) - 1], UNMATCHED)


def group_greedily(
    priority: Float[Array, " items"],
    joins: Callable[[Int[Array, ""], Bool[Array, " items"]], Bool[Array, " items"]],
    capacity: int,
) -> tuple[Int[Array, " capacity"], Int[Array, " items"]]:
    """Lets the best free item lead a group of those that `joins(leader, free)` marks, and repeats.

    Items whose priority is not positive take no part. Each round costs one row of comparisons,
    so no items x items matrix is formed, and the rounds stop when no item is free.

    Returns the leaders, best first, and each item's group. Both are UNMATCHED where there is none.
    """

    def lead(carry: tuple) -> tuple:
        count, leader, priority, leaders, groups = carry
        free = priority > 0
        members = (free & joins(leader, free)) | (jnp.arange(len(free)) == leader)
        priority, groups = jnp.where(members, 0, priority), jnp.where(members, count, groups)
        return count + 1, jnp.argmax(priority), priority, leaders.at[count].set(leader), groups

    empty = jnp.full(capacity, UNMATCHED), jnp.full(len(priority), UNMATCHED)
    *_, leaders, groups = jax.lax.while_loop(
        lambda carry: (carry[0] < capacity) & (carry[2][carry[1]] > 0),
        lead,
        (jnp.int32(0), jnp.argmax(priority), priority, *empty),
    )
    return leaders, groups
