"""The decoder head and the whole network, cut in two at its only BatchNorm."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from trust_jax.models.checkpoint import Weights
from trust_jax.models.layers import FeatureMap, Linear, project
from trust_jax.models.segformer.config import SegformerConfig
from trust_jax.models.segformer.encoder import Encoder, Hook
from trust_jax.models.segformer.operations import interpolation, mix_rows

EPSILON = 1e-5

Features = Float[Array, "*batch rows columns channels"]
Logits = Float[Array, "*batch classes rows columns"]
"""Classes come first, so that softmaxes and resizes vectorise over pixels."""


class Moments(NamedTuple):
    """What BatchNorm normalises with."""

    mean: Float[Array, " channels"]
    variance: Float[Array, " channels"]

    def normalise(self, features: Features) -> Features:
        return (features - self.mean) * jax.lax.rsqrt(self.variance + EPSILON)


class _BatchNorm(nnx.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        self.scale = nnx.Param(weights.take("weight", width))
        self.bias = nnx.Param(weights.take("bias", width))
        self.running_mean = nnx.BatchStat(weights.take("running_mean", width))
        self.running_var = nnx.BatchStat(weights.take("running_var", width))
        weights.skip("num_batches_tracked")


class _Pointwise(nnx.Module):
    """A 1x1 convolution's parameters."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, *, bias: bool) -> None:
        self.kernel = nnx.Param(weights.take("weight", outputs, inputs, 1, 1).transpose(2, 3, 1, 0))
        self.bias = nnx.Param(weights.take("bias", outputs)) if bias else None


class Head(nnx.Module):
    def __init__(self, weights: Weights, config: SegformerConfig, num_outputs: int) -> None:
        width = config.decoder_hidden_size
        self.linear_c = nnx.List(
            Linear(weights / "linear_c" / stage / "proj", inputs, width)
            for stage, inputs in enumerate(config.hidden_sizes)
        )
        joined = len(self.linear_c) * width
        self.linear_fuse = _Pointwise(weights / "linear_fuse", joined, width, bias=False)
        self.batch_norm = _BatchNorm(weights / "batch_norm", width)
        self.classifier = _Pointwise(weights / "classifier", width, num_outputs, bias=True)

    def fuse(self, stages: list[FeatureMap]) -> FeatureMap:
        """Projects, upsamples, concatenates and mixes the stages.

        All four are linear, so each stage is projected and mixed at its own resolution, and the
        concatenation, which would cost more than all of B0's encoder, is never formed.
        """
        height, width, _ = stages[0].shape
        mixers = jnp.split(self.linear_fuse.kernel[0, 0], len(stages))[::-1]  # Deepest first.
        parts, bias = [], jnp.zeros(())
        for x, linear, mixer in zip(stages, self.linear_c, mixers, strict=True):
            part = jnp.linalg.multi_dot([x.reshape(-1, x.shape[-1]), linear.kernel[...], mixer])
            parts.append(part.reshape(*x.shape[:2], -1))
            bias += linear.bias[...] @ mixer
        finest, *coarse = parts
        widened = jnp.concatenate([mix_rows(interpolation(x.shape[1], width), x) for x in coarse])
        down = np.hstack([interpolation(len(x), height) for x in coarse])
        upsampled = mix_rows(down, widened.reshape(len(widened), -1))
        return finest + upsampled.reshape(finest.shape) + bias

    @property
    def moments(self) -> Moments:
        """The statistics of the training data."""
        return Moments(self.batch_norm.running_mean[...], self.batch_norm.running_var[...])

    def activate(self, normalised: Features) -> Features:
        return jax.nn.relu(normalised * self.batch_norm.scale[...] + self.batch_norm.bias[...])

    def classify(self, activations: Features) -> Logits:
        assert self.classifier.bias is not None
        logits = project(activations, self.classifier.kernel[0, 0]) + self.classifier.bias[...]
        if logits.shape[-1] == 1:  # A sigmoid output z is the softmax of (0, z).
            logits = jnp.concatenate([jnp.zeros_like(logits), logits], -1)
        return jnp.moveaxis(logits, -1, -3)


class Segformer(nnx.Module):
    """The network in evaluation mode: there is no dropout and no stochastic depth."""

    def __init__(self, weights: Weights, config: SegformerConfig, num_outputs: int) -> None:
        self.encoder = Encoder(weights / "segformer.encoder", config)
        self.head = Head(weights / "decode_head", config, num_outputs)

    def features(self, image: FeatureMap, hook: Hook, context: Any = None) -> FeatureMap:
        """Returns the input of the BatchNorm, for a normalised image."""
        return self.head.fuse(self.encoder(image, hook, context))

    def __call__(self, image: FeatureMap) -> Logits:
        """Returns logits at the first stage's resolution, as transformers does."""
        features = self.features(image, Hook())
        return self.head.classify(self.head.activate(self.head.moments.normalise(features)))
