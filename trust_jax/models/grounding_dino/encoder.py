"""The feature enhancer, in which the image and the prompt inform each other."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from trust_jax.chunks import map_chunks
from trust_jax.models.checkpoint import Weights
from trust_jax.models.grounding_dino.config import ATTENTION_PROJECTIONS, GroundingDinoConfig
from trust_jax.models.grounding_dino.deformable import DeformableAttention, Pyramid
from trust_jax.models.layers import Attention, LayerNorm, Linear, Tokens, feed_forward

_CHUNK_TOKENS = 2048


class Fusion(nnx.Module):
    """Cross-attention in both directions, from one matrix of image-text logits.

    The image has a thousand times more tokens than the prompt. So its three projections are
    applied, by associativity, to the prompt's side of each product: (X W) K' = X (W K').
    """

    def __init__(self, weights: Weights, config: GroundingDinoConfig) -> None:
        width, inner, attention = config.d_model, config.text_ffn_dim, weights / "attn"
        self.image_norm = LayerNorm(weights / "layer_norm_vision", width, config.layer_norm_eps)
        self.text_norm = LayerNorm(weights / "layer_norm_text", width, config.layer_norm_eps)
        self.image_query = Linear(attention / "vision_proj", width, inner)
        self.text_key = Linear(attention / "text_proj", width, inner)
        self.image_value = Linear(attention / "values_vision_proj", width, inner)
        self.text_value = Linear(attention / "values_text_proj", width, inner)
        self.image_output = Linear(attention / "out_vision_proj", inner, width)
        self.text_output = Linear(attention / "out_text_proj", inner, width)
        self.image_gain = nnx.Param(weights.take("vision_param", width))
        self.text_gain = nnx.Param(weights.take("text_param", width))
        self.heads = config.text_heads

    def __call__(
        self, image: Tokens, text: Tokens, padding_bias: Float[Array, " tokens"]
    ) -> tuple[Tokens, Tokens]:
        # Indices: i image token, t text token, h head, d within a head, w across the model's width.
        image, text = self.image_norm(image), self.text_norm(text)
        keys, values = self._split(self.text_key(text)), self._split(self.text_value(text))
        keys *= keys.shape[-1] ** -0.5

        query_kernel, value_kernel = (
            self._split(linear.kernel[...]) for linear in (self.image_query, self.image_value)
        )
        folded_keys = jnp.einsum("thd,whd->htw", keys, query_kernel)
        logit_bias = jnp.einsum("thd,hd->ht", keys, self._split(self.image_query.bias[...]))
        logits = jnp.einsum("htw,iw->hti", folded_keys, image)
        logits += (logit_bias + padding_bias)[..., None]

        output_kernel = self._split(self.image_output.kernel[...].T)
        folded_values = jnp.einsum("thd,whd->htw", values, output_kernel)
        to_image = jnp.einsum("hti,htw->iw", jax.nn.softmax(logits, axis=1), folded_values)
        to_image += self.image_output.bias[...]

        # Attention weights sum to 1, so pooling commutes with the value projection and its bias.
        pooled = jax.nn.softmax(logits, axis=2) @ image
        gathered = jnp.einsum("htw,whd->thd", pooled, value_kernel)
        to_text = self.text_output(gathered.reshape(len(text), -1) + self.image_value.bias[...])

        return image + self.image_gain[...] * to_image, text + self.text_gain[...] * to_text

    def _split(self, x: Float[Array, "... inner"]) -> Float[Array, "... heads dim"]:
        return x.reshape(*x.shape[:-1], self.heads, -1)


class TextLayer(nnx.Module):
    def __init__(self, weights: Weights, config: GroundingDinoConfig) -> None:
        width, heads, epsilon = config.d_model, config.text_heads, config.layer_norm_eps
        self.attention = Attention(weights / "self_attn", ATTENTION_PROJECTIONS, width, heads)
        self.attention_norm = LayerNorm(weights / "layer_norm_before", width, epsilon)
        self.mlp = feed_forward(weights, width, config.text_ffn_dim)
        self.mlp_norm = LayerNorm(weights / "layer_norm_after", width, epsilon)

    def __call__(self, x: Tokens, positions: Tokens, bias: Float[Array, "tokens tokens"]) -> Tokens:
        x = self.attention_norm(x + self.attention(x + positions, x + positions, x, bias))
        return self.mlp_norm(x + self.mlp(x))


class ImageLayer(nnx.Module):
    def __init__(self, weights: Weights, config: GroundingDinoConfig) -> None:
        width, epsilon = config.d_model, config.layer_norm_eps
        self.attention = DeformableAttention(
            weights / "self_attn",
            width,
            config.encoder_attention_heads,
            config.num_feature_levels,
            config.encoder_n_points,
        )
        self.attention_norm = LayerNorm(weights / "self_attn_layer_norm", width, epsilon)
        self.mlp = feed_forward(weights, width, config.encoder_ffn_dim)
        self.mlp_norm = LayerNorm(weights / "final_layer_norm", width, epsilon)

    def __call__(self, image: Tokens, positions: Tokens, pyramid: Pyramid) -> Tokens:
        values, cell_sizes = self.attention.values(image), jnp.asarray(1 / pyramid.sizes[None])

        def update(x: Tokens, positions: Tokens, centres: Float[Array, "tokens 2"]) -> Tokens:
            attended = self.attention(x + positions, values, pyramid, centres, cell_sizes)
            x = self.attention_norm(x + attended)
            return self.mlp_norm(x + self.mlp(x))

        return map_chunks(update, image, positions, pyramid.centres(), chunk_size=_CHUNK_TOKENS)


class EncoderLayer(nnx.Module):
    """Fusion, then self-attention within the prompt's phrases and within the image."""

    def __init__(self, weights: Weights, config: GroundingDinoConfig) -> None:
        self.fusion = Fusion(weights / "fusion_layer", config)
        self.text_layer = TextLayer(weights / "text_enhancer_layer", config)
        self.image_layer = ImageLayer(weights / "deformable_layer", config)
