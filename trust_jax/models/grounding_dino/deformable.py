"""Multi-scale deformable attention (Zhu et al., 2021)."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import Linear, Tokens, checked_heads, take_rows


class Pyramid(NamedTuple):
    """The shapes of feature maps whose cells, level after level, are the image tokens.

    Attributes:
        shapes: Without any padding.
        padding_cells: How many cells of padding were dropped, on all levels together.
        valid_share: The share of the first level's width and height that is left.
    """

    shapes: tuple[tuple[int, int], ...]
    padding_cells: int = 0
    valid_share: tuple[float, float] = (1.0, 1.0)

    @property
    def sizes(self) -> Float[np.ndarray, "levels 2"]:
        """Each level's width and height."""
        return np.array(self.shapes, np.float32)[:, ::-1]

    @property
    def cells(self) -> list[int]:
        return [rows * columns for rows, columns in self.shapes]

    def centres(self) -> Float[np.ndarray, "tokens 2"]:
        """Each token's x and y, as shares of the image."""
        grids = [np.indices(shape, np.float32)[::-1].reshape(2, -1).T for shape in self.shapes]
        return (np.concatenate(grids) + 0.5) / np.repeat(self.sizes, self.cells, axis=0)


def sample(
    values: Float[Array, "tokens heads dim"],
    pyramid: Pyramid,
    locations: Float[Array, "queries heads levels points 2"],
    weights: Float[Array, "queries heads levels points"],
) -> Float[Array, "queries heads dim"]:
    """Sums weighted bilinear samples of the levels, which are zero outside the image.

    One point at a time is added for all queries and heads. Each step is then a single small fused
    loop, and no array of all the samples is ever formed.
    """
    queries, heads, levels, points = weights.shape
    table, head = values.reshape(-1, values.shape[-1]), jnp.arange(queries * heads) % heads

    def add_point(total: Array, point: tuple[Any, ...]) -> tuple[Array, None]:
        x, y, weight, first_token, (rows, columns) = point
        for (row, row_weight), (column, column_weight) in itertools.product(
            _neighbours(y, rows), _neighbours(x, columns)
        ):
            corner = take_rows(table, (first_token + row * columns + column) * heads + head)
            total += (weight * row_weight * column_weight)[:, None] * corner
        return total, None

    each_point = (
        *locations.reshape(-1, levels * points, 2).T,
        weights.reshape(-1, levels * points).T,
        np.repeat(np.cumsum([0, *pyramid.cells[:-1]]), points),
        np.repeat(pyramid.shapes, points, axis=0),
    )
    total, _ = lax.scan(add_point, jnp.zeros((len(head), table.shape[1]), jnp.float32), each_point)
    return total.reshape(queries, heads, -1)


def _neighbours(share: Float[Array, " points"], cells: Array) -> list[tuple[Array, Array]]:
    """The cells on either side of a position along one axis, each with its linear weight."""
    position = share * cells - 0.5
    return [
        (
            jnp.clip(cell.astype(jnp.int32), 0, cells - 1),
            jnp.where((cell >= 0) & (cell < cells), 1 - abs(position - cell), 0),
        )
        for cell in (jnp.floor(position), jnp.floor(position) + 1)
    ]


class DeformableAttention(nnx.Module):
    """Each head of each query reads a few points, at learned offsets from an anchor."""

    def __init__(self, weights: Weights, width: int, heads: int, levels: int, points: int) -> None:
        self.value = Linear(weights / "value_proj", width, width)
        self.offsets = Linear(weights / "sampling_offsets", width, heads * levels * points * 2)
        self.logits = Linear(weights / "attention_weights", width, heads * levels * points)
        self.output = Linear(weights / "output_proj", width, width)
        self.heads, self.levels, self.points = checked_heads(heads, width), levels, points

    def values(self, image: Tokens) -> Float[Array, "tokens heads dim"]:
        """Projects the image once, for any number of calls."""
        return self.value(image).reshape(len(image), self.heads, -1)

    def __call__(
        self,
        queries: Tokens,
        values: Float[Array, "tokens heads dim"],
        pyramid: Pyramid,
        anchors: Float[Array, "queries 2"],
        offset_units: Float[Array, "#queries #levels 2"],
    ) -> Tokens:
        """Anchors, and the units in which offsets count, are x and y as shares of the image."""
        shape = (len(queries), self.heads, self.levels, self.points)
        offsets = self.offsets(queries).reshape(*shape, 2) * offset_units[:, None, :, None]
        weights = jax.nn.softmax(self.logits(queries).reshape(*shape[:2], -1)).reshape(shape)
        sampled = sample(values, pyramid, anchors[:, None, None, None] + offsets, weights)
        return self.output(sampled.reshape(queries.shape))
