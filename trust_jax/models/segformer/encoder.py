"""The Mix Transformer, and the hook through which prompts reach into it."""

import functools
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from trust_jax.filters.arrays import stack
from trust_jax.models.checkpoint import Weights
from trust_jax.models.convolution import Conv
from trust_jax.models.layers import (
    BERT_PROJECTIONS,
    FeatureMap,
    LayerNorm,
    Linear,
    gelu,
    project,
)
from trust_jax.models.loops import scan_layers
from trust_jax.models.segformer.config import SegformerConfig
from trust_jax.models.segformer.operations import attend, depthwise


def _kept(x: Array) -> Array:
    """Marks a value that the backward pass keeps. It recomputes the others, which costs less than
    storing them: they are cheap, or as large as the attention weights."""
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


class _Depthwise(nnx.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        self.kernel = nnx.Param(weights.take("weight", width, 1, 3, 3).transpose(2, 3, 1, 0))
        self.bias = nnx.Param(weights.take("bias", width))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return depthwise(x, self.kernel[:, :, 0], self.bias[...])


class _MixFeedForward(nnx.Module):
    def __init__(self, weights: Weights, width: int, hidden: int) -> None:
        self.dense1 = Linear(weights / "dense1", width, hidden)
        self.dwconv = _Depthwise(weights / "dwconv.dwconv", hidden)
        self.dense2 = Linear(weights / "dense2", hidden, width)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return self.dense2(gelu(_kept(self.dwconv(self.dense1(x)))))


class Block(nnx.Module):
    def __init__(self, weights: Weights, config: SegformerConfig, stage: int) -> None:
        width, heads = config.hidden_sizes[stage], config.num_attention_heads[stage]
        self.layer_norm_1 = LayerNorm(weights / "layer_norm_1", width)
        self.attention = _Attention(weights / "attention", width, heads, config.sr_ratios[stage])
        self.layer_norm_2 = LayerNorm(weights / "layer_norm_2", width)
        self.mlp = _MixFeedForward(weights / "mlp", width, width * config.mlp_ratios[stage])

    @functools.partial(
        jax.checkpoint,
        prevent_cse=False,  # The scan already does.
        policy=jax.checkpoint_policies.save_only_these_names("kept"),
    )
    def __call__(self, x: FeatureMap) -> FeatureMap:
        x = _kept(x + self.attention(self.layer_norm_1(x)))
        return x + self.mlp(self.layer_norm_2(x))


class Hook(nnx.Module):
    """The two places where a prompt may act. This one changes nothing.

    A context of the hook's own choosing passes from each call to the next.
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
