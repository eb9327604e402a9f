"""Query selection, and the decoder that refines each query's box layer by layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from trust_jax.filters.arrays import stack
from trust_jax.models.checkpoint import Weights
from trust_jax.models.grounding_dino.config import ATTENTION_PROJECTIONS, GroundingDinoConfig
from trust_jax.models.grounding_dino.deformable import DeformableAttention, Pyramid
from trust_jax.models.layers import (
    MLP,
    Attention,
    LayerNorm,
    Linear,
    Tokens,
    feed_forward,
    prediction_head,
    scan_layers,
    sine_embedding,
)

CentredBoxes = Float[Array, "queries 4"]
"""Centre x, centre y, width and height, as shares of the image."""

# Queries, their boxes, and the boxes one layer earlier.
_Refinement = tuple[Tokens, CentredBoxes, CentredBoxes]


class Memory(NamedTuple):
    """What the encoder makes of an image and a prompt."""

    image: Tokens
    text: Tokens
    padding_bias: Float[Array, " text_tokens"]
    pyramid: Pyramid


class Proposals(nnx.Module):
    """Every image token proposes a box, starting from an anchor at its cell."""

    def __init__(self, weights: Weights, config: GroundingDinoConfig) -> None:
        width = config.d_model
        self.projection = Linear(weights / "enc_output", width, width)
        self.norm = LayerNorm(weights / "enc_output_norm", width, config.layer_norm_eps)
        self.box_head = _box_head(weights / "encoder_output_bbox_embed", width)
        weights.skip(r"encoder_output_class_embed\.bias")  # A constant cannot change the ranking.

    def scores(self, memory: Memory) -> Float[Array, " tokens"]:
        """How well each image token matches its best text token."""
        _, usable = _anchors(memory.pyramid)
        tokens = jnp.pad(memory.image, ((0, memory.pyramid.padding_cells), (0, 0)))
        logits = self._features(tokens, usable) @ memory.text.T
        return (logits + memory.padding_bias).max(-1)

    def boxes(self, memory: Memory, chosen: Int[Array, " queries"]) -> CentredBoxes:
        anchors, usable = (array[chosen] for array in _anchors(memory.pyramid))
        offsets = self.box_head(self._features(memory.image[chosen], usable))
        return jnp.where(usable, _refine(anchors, offsets), 1)

    def _features(self, image: Tokens, usable: Bool[Array, "tokens 1"]) -> Tokens:
        return self.norm(self.projection(jnp.where(usable, image, 0)))


def _anchors(pyramid: Pyramid) -> tuple[Float[Array, "tokens 4"], Bool[Array, "tokens 1"]]:
    """Boxes that double in size with each level. Those at the image's very edge are unusable.

    So are those of the padding, which come last. As in transformers, they can still be chosen.
    """
    sides = np.repeat(0.05 * 2.0 ** np.arange(len(pyramid.shapes)), pyramid.cells)
    anchors = np.column_stack([pyramid.centres(), sides, sides]).astype(np.float32)
    anchors = np.pad(anchors, ((0, pyramid.padding_cells), (0, 0)))
    usable = ((anchors > 0.01) & (anchors < 0.99)).all(-1, keepdims=True)
    return jnp.asarray(anchors), jnp.asarray(usable)


def _refine(boxes: CentredBoxes, offsets: Float[Array, "queries 4"]) -> CentredBoxes:
    boxes = jnp.clip(boxes, 1e-5, 1 - 1e-5)
    return jax.nn.sigmoid(jnp.log(boxes / (1 - boxes)) + offsets)


def _box_head(weights: Weights, width: int) -> MLP:
    return prediction_head(weights, width, width, width, 4)


def layer_head(root: Weights, name: str, layer: int, shared: bool, *, final: bool) -> Weights:
    """Finds a decoder layer's head, of which a checkpoint may store any of several copies.

    transformers keeps one list of heads for refinement and one for the final output. It ties the
    two, and all layers too if they are `shared`, and saves one name for each set of tied tensors.
    """
    lists = [name, f"model.decoder.{name}"] if final else [f"model.decoder.{name}", name]
    indices = [layer, 0] if shared else [layer]
    return root.first_of(*(f"{heads}.{index}" for index in indices for heads in lists))


class DecoderLayer(nnx.Module):
    def __init__(self, root: Weights, config: GroundingDinoConfig, index: int) -> None:
        weights = root / "model.decoder.layers" / index
        width, heads, epsilon = (
            config.d_model,
            config.decoder_attention_heads,
            config.layer_norm_eps,
        )
        self.attention = Attention(weights / "self_attn", ATTENTION_PROJECTIONS, width, heads)
        self.attention_norm = LayerNorm(weights / "self_attn_layer_norm", width, epsilon)
        self.text_attention = Attention(
            weights / "encoder_attn_text", ATTENTION_PROJECTIONS, width, heads
        )
        self.text_norm = LayerNorm(weights / "encoder_attn_text_layer_norm", width, epsilon)
        self.image_attention = DeformableAttention(
            weights / "encoder_attn",
            width,
            heads,
            config.num_feature_levels,
            config.decoder_n_points,
        )
        self.image_norm = LayerNorm(weights / "encoder_attn_layer_norm", width, epsilon)
        self.mlp = feed_forward(weights, width, config.decoder_ffn_dim)
        self.mlp_norm = LayerNorm(weights / "final_layer_norm", width, epsilon)
        head = layer_head(root, "bbox_embed", index, config.decoder_bbox_embed_share, final=False)
        self.box_head = _box_head(head, width)

    def __call__(self, x: Tokens, positions: Tokens, boxes: CentredBoxes, memory: Memory) -> Tokens:
        x = self.attention_norm(x + self.attention(x + positions, x + positions, x))
        read = self.text_attention(x + positions, memory.text, memory.text, memory.padding_bias)
        x = self.text_norm(x + read)
        attention = self.image_attention
        centres, units = boxes[:, :2], boxes[:, None, 2:] / (2 * attention.points)
        values = attention.values(memory.image)
        x = self.image_norm(x + attention(x + positions, values, memory.pyramid, centres, units))
        return self.mlp_norm(x + self.mlp(x))


class Decoder(nnx.Module):
    """Turns proposed boxes into query features and final boxes."""

    def __init__(self, root: Weights, config: GroundingDinoConfig) -> None:
        weights, width, depth = root / "model.decoder", config.d_model, config.decoder_layers
        self.queries = nnx.Param(
            root.take("model.query_position_embeddings.weight", config.num_queries, width)
        )
        self.box_encoder = prediction_head(
            weights / "reference_points_head", 2 * width, width, width
        )
        self.layers = stack(DecoderLayer(root, config, index) for index in range(depth))
        self.norm = LayerNorm(weights / "layer_norm", width, config.layer_norm_eps)
        head = layer_head(
            root, "bbox_embed", depth - 1, config.decoder_bbox_embed_share, final=True
        )
        self.box_head = _box_head(head, width)
        if root.has("bbox_embed") and weights.has("bbox_embed"):  # Untied, some serve only losses.
            root.skip(r"bbox_embed\..*")

    def __call__(self, boxes: CentredBoxes, memory: Memory) -> tuple[Tokens, CentredBoxes]:
        def apply(layer: DecoderLayer, carry: _Refinement) -> _Refinement:
            x, boxes, _ = carry
            in_padded = boxes * jnp.tile(jnp.float32(memory.pyramid.valid_share), 2)
            embedded = sine_embedding(in_padded[:, [1, 0, 2, 3]], x.shape[-1] // 2)  # y is first.
            x = layer(x, self.box_encoder(embedded.reshape(len(x), -1)), boxes, memory)
            return x, _refine(boxes, layer.box_head(x)), boxes

        x, _, last_boxes = scan_layers(apply, self.layers, (self.queries[...], boxes, boxes))
        # The output repeats the last refinement, this time from normalised features.
        features = self.norm(x)
        return features, _refine(last_boxes, self.box_head(features))
