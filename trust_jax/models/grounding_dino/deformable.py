"""Multi-scale deformable attention (Zhu et al., 2021)."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import Linear, Tokens


class Pyramid(NamedTuple):
    """The shapes of feature maps whose cells, level after level, are the image tokens."""

    shapes: tuple[tuple[int, int], ...]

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
    """Sums weighted bilinear samples of every level, which is zero outside the image."""
    _, heads, levels, points = weights.shape
    columns, rows = pyramid.sizes.T[..., None].astype(np.int32)
    starts = np.cumsum([0, *pyramid.cells[:-1]])[:, None]
    x, y = locations[..., 0] * columns - 0.5, locations[..., 1] * rows - 0.5
    table = values.reshape(-1, values.shape[-1])
    total = 0
    for dx, dy in itertools.product(range(2), repeat=2):
        cx, cy = jnp.floor(x) + dx, jnp.floor(y) + dy
        inside = (cx >= 0) & (cx < columns) & (cy >= 0) & (cy < rows)
        w = jnp.where(inside, weights * (1 - abs(x - cx)) * (1 - abs(y - cy)), 0)
        index = jnp.where(inside, starts + cy.astype(int) * columns + cx.astype(int), 0)
        index = index * heads + np.arange(heads)[:, None, None]
        for level, point in itertools.product(range(levels), range(points)):
            total += w[:, :, level, point, None] * table.at[index[:, :, level, point]].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )
    return total


class DeformableAttention(nnx.Module):
    """Each head of each query reads a few points, at learned offsets from an anchor."""

    def __init__(self, weights: Weights, width: int, heads: int, levels: int, points: int) -> None:
        self.value = Linear(weights / "value_proj", width, width)
        self.offsets = Linear(weights / "sampling_offsets", width, heads * levels * points * 2)
        self.logits = Linear(weights / "attention_weights", width, heads * levels * points)
        self.output = Linear(weights / "output_proj", width, width)
        self.heads, self.levels, self.points = heads, levels, points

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
