"""BERT (Devlin et al., 2019), for text that is encoded once."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from trust_jax.errors import InputError
from trust_jax.models.checkpoint import Weights
from trust_jax.models.config import Config
from trust_jax.models.layers import (
    BERT_PROJECTIONS,
    Attention,
    LayerNorm,
    Tokens,
    bert_feed_forward,
)


@dataclasses.dataclass(frozen=True)
class BertConfig:
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12


def read_bert_config(config: Config) -> BertConfig:
    config.require(
        model_type="bert", hidden_act="gelu", position_embedding_type="absolute", is_decoder=False
    )
    return config.fill(BertConfig)


class Text(NamedTuple):
    """BERT's input. The bias is minus infinity where a token may not attend, and otherwise 0."""

    token_ids: Int[np.ndarray, "*texts tokens"]
    positions: Int[np.ndarray, "*texts tokens"]
    attention_bias: Float[np.ndarray, "*texts tokens tokens"]


class BertLayer(nnx.Module):
    def __init__(self, weights: Weights, config: BertConfig) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        epsilon = config.layer_norm_eps
        self.attention = Attention(weights / "attention", BERT_PROJECTIONS, width, heads)
        self.attention_norm = LayerNorm(weights / "attention.output.LayerNorm", width, epsilon)
        self.mlp = bert_feed_forward(weights, width, config.intermediate_size)
        self.mlp_norm = LayerNorm(weights / "output.LayerNorm", width, epsilon)

    def __call__(self, x: Tokens, bias: Float[Array, "tokens tokens"]) -> Tokens:
        x = self.attention_norm(x + self.attention(x, x, x, bias))
        return self.mlp_norm(x + self.mlp(x))


def encode_texts(weights: Weights, config: BertConfig, texts: Text) -> Tokens:
    """Runs BERT straight from its checkpoint, on one layer and one text at a time."""
    embeddings, width = weights / "embeddings", config.hidden_size
    embeddings.skip("position_ids")

    def look_up(kind: str, rows: int, ids: np.ndarray) -> np.ndarray:
        if ids.max() >= rows:
            raise InputError(f"The text needs {kind} {ids.max()}, but the model has only {rows}.")
        return embeddings.take(f"{kind}_embeddings.weight", rows, width)[ids]

    x = (
        look_up("word", config.vocab_size, texts.token_ids)
        + look_up("token_type", config.type_vocab_size, np.zeros_like(texts.token_ids))
        + look_up("position", config.max_position_embeddings, texts.positions)
    )
    tokens = _map(LayerNorm(embeddings / "LayerNorm", width, config.layer_norm_eps), x)
    for index in range(config.num_hidden_layers):
        layer = BertLayer(weights / "encoder.layer" / index, config)
        tokens = _map(layer, tokens, texts.attention_bias)
    return tokens


@jax.jit
def _map(layer: BertLayer | LayerNorm, *inputs: Array) -> Tokens:
    return jax.lax.map(lambda text: layer(*text), inputs)
