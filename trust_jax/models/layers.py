"""Layers that the networks share. Each takes its parameters from a checkpoint.

Networks see one image at a time, channels last. Only the operands of products with weights take
the checkpoint's `dtype`; sums, norms, softmaxes and coordinates are always float32.
"""

import itertools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from trust_jax.chunks import map_chunks
from trust_jax.errors import InputError
from trust_jax.models.checkpoint import Weights

Tokens = Float[Array, "*batch tokens width"]
FeatureMap = Float[Array, "height width channels"]

BERT_PROJECTIONS = ("self.query", "self.key", "self.value", "output.dense")
"""What BERT and the vision transformers modelled on it call the parts of `Attention`."""

_CHUNK_LOGITS = 2**22


def gelu(x: Array) -> Array:
    """The exact GELU, which torch uses and JAX does not by default."""
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


def project(x: Float[Array, "... inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    """Multiplies in the kernel's precision and accumulates in float32."""
    return jnp.dot(x.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32)


def take_rows(table: Float[Array, "rows width"], indices: Int[Array, "..."]) -> Array:
    """`table[indices]` for indices that are known to be in range, which saves checking each."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scan_layers[Stacked, Carry](
    apply: Callable[[Stacked, Carry], Carry], layers: Stacked, carry: Carry
) -> Carry:
    """Applies stacked layers in turn. Only one is compiled, which keeps the program small."""
    return lax.scan(lambda carry, layer: (apply(layer, carry), None), carry, layers)[0]


class Linear(nnx.Module):
    def __init__(self, weights: Weights, inputs: int, outputs: int) -> None:
        kernel = weights.take("weight", outputs, inputs).T
        self.kernel = nnx.Param(kernel.astype(weights.dtype, copy=False))
        self.bias = nnx.Param(weights.take("bias", outputs))

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return project(x, self.kernel[...]) + self.bias[...]


class Conv(nnx.Module):
    """A square convolution. Odd kernels pad as torch's `padding=size // 2`; even ones do not."""

    def __init__(
        self,
        kernel: Float[np.ndarray, "outputs inputs size size"],
        bias: Float[np.ndarray, " outputs"],
        dtype: DTypeLike,
        stride: int = 1,
    ) -> None:
        self.kernel = nnx.Param(kernel.transpose(2, 3, 1, 0).astype(dtype, copy=False))
        self.bias = nnx.Param(bias)
        self.stride = stride

    @classmethod
    def load(cls, weights: Weights, inputs: int, outputs: int, size: int, stride: int = 1) -> Self:
        kernel = weights.take("weight", outputs, inputs, size, size)
        return cls(kernel, weights.take("bias", outputs), weights.dtype, stride)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return self.without_bias(x) + self.bias[...]

    def without_bias(self, x: FeatureMap) -> FeatureMap:
        kernel = self.kernel[...]
        size = len(kernel)
        if size == 1:
            return project(x[:: self.stride, :: self.stride], kernel[0, 0])
        padding = size // 2 if size % 2 else 0
        return lax.conv_general_dilated(
            x[None].astype(kernel.dtype),
            kernel,
            (self.stride,) * 2,
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            preferred_element_type=jnp.float32,
        )[0]


class LayerNorm(nnx.Module):
    def __init__(self, weights: Weights, width: int, epsilon: float = 1e-5) -> None:
        self.scale = nnx.Param(weights.take("weight", width))
        self.bias = nnx.Param(weights.take("bias", width))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return standardise(x, -1, self.epsilon) * self.scale[...] + self.bias[...]


class GroupNorm(nnx.Module):
    def __init__(self, weights: Weights, channels: int, groups: int = 32) -> None:
        self.scale = nnx.Param(weights.take("weight", channels))
        self.bias = nnx.Param(weights.take("bias", channels))
        self.groups = groups

    def __call__(self, x: FeatureMap) -> FeatureMap:
        grouped = standardise(x.reshape(*x.shape[:2], self.groups, -1), (0, 1, 3), 1e-5)
        return grouped.reshape(x.shape) * self.scale[...] + self.bias[...]


def standardise(x: Array, axis: int | tuple[int, ...], epsilon: float) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axis, keepdims=True) + epsilon)


class MLP(nnx.Module):
    """Linear layers of the given widths, with an activation between each and the next."""

    def __init__(
        self,
        layers: list[Weights],
        widths: list[int],
        activation: Callable[[Array], Array] = jax.nn.relu,
    ) -> None:
        shapes = zip(layers, itertools.pairwise(widths), strict=True)
        self.layers = nnx.List([Linear(weights, *shape) for weights, shape in shapes])
        self.activation = activation

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        *hidden, last = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
        return last(x)


def feed_forward(weights: Weights, width: int, hidden: int) -> MLP:
    """The feed-forward block of the DETR family's transformer layers."""
    return MLP([weights / "fc1", weights / "fc2"], [width, hidden, width])


def bert_feed_forward(weights: Weights, width: int, hidden: int) -> MLP:
    """The feed-forward block of BERT and Swin."""
    layers = [weights / "intermediate.dense", weights / "output.dense"]
    return MLP(layers, [width, hidden, width], gelu)


def prediction_head(weights: Weights, *widths: int) -> MLP:
    """The DETR family's small heads, such as the one that predicts boxes."""
    return MLP([weights / "layers" / index for index in range(len(widths) - 1)], list(widths))


class Attention(nnx.Module):
    """Multi-head attention. `names` are those of its query, key, value and output projections."""

    def __init__(self, weights: Weights, names: tuple[str, ...], width: int, heads: int) -> None:
        self.query, self.key, self.value, self.output = (
            Linear(weights / name, width, width) for name in names
        )
        self.heads = checked_heads(heads, width)

    def __call__(
        self,
        queries: Tokens,
        keys: Tokens,
        values: Tokens,
        bias: Float[Array, "*#batch #heads queries keys"] | float = 0.0,
    ) -> Tokens:
        query, key, value = (
            x.reshape(*x.shape[:-1], self.heads, -1).swapaxes(-2, -3)
            for x in (self.query(queries), self.key(keys), self.value(values))
        )
        query *= query.shape[-1] ** -0.5
        if query.ndim == 3 and np.ndim(bias) == 0:  # These have the most logits.
            heads = max(_CHUNK_LOGITS // (query.shape[1] * key.shape[1]), 1)
            mixed = map_chunks(_attend, query, key, value, chunk_size=heads)
        else:
            mixed = _attend(query, key, value, bias)
        return self.output(mixed.swapaxes(-2, -3).reshape(queries.shape))


def _attend(query: Tokens, key: Tokens, value: Tokens, bias: Array | float = 0.0) -> Tokens:
    logits = query @ key.mT + bias
    # The softmax is normalised after the product, where there are fewer numbers to divide.
    shares = jnp.exp(logits - logits.max(-1, keepdims=True))
    return shares @ value / shares.sum(-1, keepdims=True)


def checked_heads(heads: int, width: int) -> int:
    if heads < 1 or width % heads:
        raise InputError(f"config.json splits a width of {width} among {heads} attention heads.")
    return heads


def sine_embedding(
    positions: Float[Array, "..."], width: int, temperature: float = 10_000
) -> Float[Array, "... width"]:
    """Interleaved sines and cosines, the first of which turns once as a position goes 0 to 1."""
    periods = temperature ** (np.arange(0, width, 2) / width)
    angles = positions[..., None] * (2 * np.pi / periods).astype(np.float32)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(*positions.shape, width)


def pad(image: FeatureMap, size: tuple[int, int]) -> FeatureMap:
    """Adds zeros below and to the right of an image that is smaller than `size`."""
    below, right = np.maximum(np.subtract(size, image.shape[:2]), 0)
    return jnp.pad(image, ((0, below), (0, right), (0, 0)))


def crop_padding(feature_map: FeatureMap, image: FeatureMap, size: tuple[int, int]) -> FeatureMap:
    """Drops the cells that transformers' pixel mask would hide, which has the same effect.

    The mask is shrunk as torch does it: a cell takes its first pixel, found in float32.
    """
    rows, columns = (
        np.sum(np.arange(cells, dtype=np.float32) * np.float32(max(side, padded) / cells) < side)
        for cells, side, padded in zip(feature_map.shape[:2], image.shape[:2], size, strict=True)
    )
    return feature_map[:rows, :columns]


def grid_embedding(feature_map: FeatureMap, temperature: float = 10_000) -> Tokens:
    """The sine embedding of each cell of a feature map: its row's, then its column's."""
    rows, columns, width = feature_map.shape
    y, x = (
        sine_embedding(
            jnp.arange(1, n + 1, dtype=jnp.float32) / (n + 1e-6), width // 2, temperature
        )
        for n in (rows, columns)
    )
    return jnp.concatenate(jnp.broadcast_arrays(y[:, None], x[None]), -1).reshape(-1, width)
