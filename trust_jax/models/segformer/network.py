"""SegFormer (Xie et al., 2021): its configuration, the Mix Transformer encoder and the head."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from trust_jax.filters.arrays import stack
from trust_jax.models.checkpoint import Weights
from trust_jax.models.config import Config
from trust_jax.models.layers import (
    BERT_PROJECTIONS,
    Conv,
    FeatureMap,
    LayerNorm,
    Linear,
    gelu,
    project,
    scan_layers,
)
from trust_jax.models.segformer.operations import Logits, attend, depthwise, interpolation, mix_rows

EPSILON = 1e-5

Features = Float[Array, "*batch rows columns channels"]


@dataclasses.dataclass(frozen=True)
class SegformerConfig:
    """Sizes, with one entry per stage. The defaults are transformers', which describe B0."""

    hidden_sizes: tuple[int, ...] = (32, 64, 160, 256)
    depths: tuple[int, ...] = (2, 2, 2, 2)
    num_attention_heads: tuple[int, ...] = (1, 2, 5, 8)
    sr_ratios: tuple[int, ...] = (8, 4, 2, 1)
    patch_sizes: tuple[int, ...] = (7, 3, 3, 3)
    strides: tuple[int, ...] = (4, 2, 2, 2)
    mlp_ratios: tuple[int, ...] = (4, 4, 4, 4)
    decoder_hidden_size: int = 256

    @classmethod
    def read(cls, config: Config) -> Self:
        config.require(
            model_type="segformer",
            hidden_act="gelu",
            num_channels=3,
            reshape_last_stage=True,
        )
        self = config.fill(cls)
        if (stages := config.get("num_encoder_blocks", 4)) not in (2, 3, 4):
            raise config.error(f"num_encoder_blocks must be 2 to 4, not {stages}.")
        for name, value in vars(self).items():
            if isinstance(value, tuple) and len(value) != stages:
                raise config.error(f"{name} needs a value for each of {stages} stages: {value}.")
        if any(map(int.__mod__, self.hidden_sizes, self.num_attention_heads, strict=True)):
            raise config.error("each of hidden_sizes must divide among its num_attention_heads.")
        return self

    @property
    def min_side(self) -> int:
        """The shortest input side that leaves every stage's attention a key."""
        side, stride = 1, 1
        for step, ratio in zip(self.strides, self.sr_ratios, strict=True):
            stride *= step
            side = max(side, stride * ratio)
        return side


def _kept(x: Array) -> Array:
    """Stores a value for the backward pass. Unmarked values are cheap or large, so recomputed."""
    return checkpoint_name(x, "kept")


class PatchEmbedding(nnx.Module):
    def __init__(self, weights: Weights, inputs: int, outputs: int, size: int, stride: int) -> None:
        self.proj = Conv.load(weights / "proj", inputs, outputs, size, stride)
        self.layer_norm = LayerNorm(weights / "layer_norm", outputs)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return self.layer_norm(self.proj(x))


class _Reduction(nnx.Module):
    """A convolution whose stride is its size: one product over whole, disjoint patches."""

    def __init__(self, weights: Weights, width: int, ratio: int) -> None:
        self.sr = Conv.load(weights / "sr", width, width, ratio, ratio)
        self.layer_norm = LayerNorm(weights / "layer_norm", width)

    def __call__(self, x: FeatureMap) -> Float[Array, "keys width"]:
        ratio, width = self.sr.stride, x.shape[-1]
        rows, columns = x.shape[0] // ratio, x.shape[1] // ratio
        patches = x[: rows * ratio, : columns * ratio].reshape(rows, ratio, columns, -1)
        patches = patches.swapaxes(1, 2).reshape(rows * columns, -1)
        kernel = self.sr.kernel[...].reshape(-1, width)
        return self.layer_norm(_kept(project(patches, kernel) + self.sr.bias[...]))


class _Attention(nnx.Module):
    """Self-attention over keys and values of a lower resolution."""

    def __init__(self, weights: Weights, width: int, heads: int, ratio: int) -> None:
        self.query, self.key, self.value, self.output = (
            Linear(weights / name, width, width) for name in BERT_PROJECTIONS
        )
        self.reduction = _Reduction(weights / "self", width, ratio) if ratio > 1 else None
        self.heads = heads

    def __call__(self, x: FeatureMap) -> FeatureMap:
        tokens = x.reshape(-1, x.shape[-1])
        context = tokens if self.reduction is None else self.reduction(x)
        query, key, value = (
            _kept(y).reshape(len(y), self.heads, -1)
            for y in (self.query(tokens), self.key(context), self.value(context))
        )
        return self.output(_kept(attend(query, key, value).reshape(tokens.shape))).reshape(x.shape)


class _MixFeedForward(nnx.Module):
    def __init__(self, weights: Weights, width: int, hidden: int) -> None:
        self.dense1 = Linear(weights / "dense1", width, hidden)
        self.dwconv = Conv.load(weights / "dwconv.dwconv", 1, hidden, 3)
        self.dense2 = Linear(weights / "dense2", hidden, width)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        mixed = depthwise(self.dense1(x), self.dwconv.kernel[:, :, 0], self.dwconv.bias[...])
        return self.dense2(gelu(_kept(mixed)))


class Block(nnx.Module):
    def __init__(self, weights: Weights, config: SegformerConfig, stage: int) -> None:
        width, heads = config.hidden_sizes[stage], config.num_attention_heads[stage]
        self.layer_norm_1 = LayerNorm(weights / "layer_norm_1", width)
        self.attention = _Attention(weights / "attention", width, heads, config.sr_ratios[stage])
        self.layer_norm_2 = LayerNorm(weights / "layer_norm_2", width)
        self.mlp = _MixFeedForward(weights / "mlp", width, width * config.mlp_ratios[stage])

    @functools.partial(
        jax.checkpoint,
        prevent_cse=False,  # Inside a scan, XLA cannot undo the recomputation anyway.
        policy=jax.checkpoint_policies.save_only_these_names("kept"),
    )
    def __call__(self, x: FeatureMap) -> FeatureMap:
        x = _kept(x + self.attention(self.layer_norm_1(x)))
        return x + self.mlp(self.layer_norm_2(x))


class Hook(nnx.Module):
    """The two places where a visual prompt may act. This base class changes nothing.

    Each call returns a context, of any type, which the next call receives.
    """

    def enter(self, image: FeatureMap, context: Any) -> tuple[FeatureMap, Any]:
        """Returns the image that the network is to see."""
        return image, context

    def run_stage(
        self, stage: int, blocks: Block, tokens: FeatureMap, context: Any
    ) -> tuple[FeatureMap, Any]:
        """Takes a stage's tokens through its stacked `blocks`."""
        return scan_layers(Block.__call__, blocks, tokens), context


class Encoder(nnx.Module):
    """Each stage's blocks are stacked and scanned, so B5 compiles as fast as B0."""

    def __init__(self, weights: Weights, config: SegformerConfig) -> None:
        self.patch_embeddings: nnx.List[PatchEmbedding] = nnx.List()
        self.block: nnx.List[Block] = nnx.List()
        self.layer_norm: nnx.List[LayerNorm] = nnx.List()
        inputs = 3
        for stage, width in enumerate(config.hidden_sizes):
            patch = config.patch_sizes[stage], config.strides[stage]
            embedding = PatchEmbedding(weights / "patch_embeddings" / stage, inputs, width, *patch)
            blocks = (weights / "block" / stage / index for index in range(config.depths[stage]))
            self.patch_embeddings.append(embedding)
            self.block.append(stack(Block(block, config, stage) for block in blocks))
            self.layer_norm.append(LayerNorm(weights / "layer_norm" / stage, width))
            inputs = width

    def __call__(self, image: FeatureMap, hook: Hook, context: Any = None) -> list[FeatureMap]:
        x, context = hook.enter(image, context)
        outputs = []
        for stage, blocks in enumerate(self.block):
            x, context = hook.run_stage(stage, blocks, self.patch_embeddings[stage](x), context)
            x = self.layer_norm[stage](x)
            outputs.append(x)
        return outputs


class Moments(NamedTuple):
    """What BatchNorm normalises with."""

    mean: Float[Array, " channels"]
    variance: Float[Array, " channels"]

    def normalise(self, features: Features) -> Features:
        return (features - self.mean) * jax.lax.rsqrt(self.variance + EPSILON)

    def mix(self, other: Moments, own_weight: Array) -> Moments:
        return jax.tree.map(lambda a, b: own_weight * a + (1 - own_weight) * b, self, other)


class _BatchNorm(nnx.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        self.scale = nnx.Param(weights.take("weight", width))
        self.bias = nnx.Param(weights.take("bias", width))
        self.running_mean = nnx.BatchStat(weights.take("running_mean", width))
        self.running_var = nnx.BatchStat(weights.take("running_var", width))
        weights.skip("num_batches_tracked")


class _Pointwise(nnx.Module):
    def __init__(self, weights: Weights, inputs: int, outputs: int) -> None:
        self.kernel = nnx.Param(weights.take("weight", outputs, inputs, 1, 1).transpose(2, 3, 1, 0))


class Head(nnx.Module):
    def __init__(self, weights: Weights, config: SegformerConfig, num_outputs: int) -> None:
        width = config.decoder_hidden_size
        self.linear_c = nnx.List(
            Linear(weights / "linear_c" / stage / "proj", inputs, width)
            for stage, inputs in enumerate(config.hidden_sizes)
        )
        joined = len(self.linear_c) * width
        self.linear_fuse = _Pointwise(weights / "linear_fuse", joined, width)
        self.batch_norm = _BatchNorm(weights / "batch_norm", width)
        self.classifier = Conv.load(weights / "classifier", width, num_outputs, 1)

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
