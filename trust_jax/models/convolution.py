"""Two-dimensional convolution."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Float

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import FeatureMap, project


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
