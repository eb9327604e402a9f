"""DETR (Carion et al., 2020): a ResNet, a post-norm transformer and a fixed set of labels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from trust_jax.data.class_names import plain_name
from trust_jax.detection.boxes import from_centres
from trust_jax.errors import InputError, unknown_name
from trust_jax.filters.arrays import stack
from trust_jax.models.checkpoint import ModelCheckpoint, Weights
from trust_jax.models.config import Config
from trust_jax.models.layers import (
    Attention,
    Conv,
    FeatureMap,
    LayerNorm,
    Linear,
    Tokens,
    crop_padding,
    feed_forward,
    grid_embedding,
    pad,
    prediction_head,
    scan_layers,
)
from trust_jax.models.queries import QueryOutputs
from trust_jax.models.resnet import ResNet, ResNetConfig, read_resnet_config
from trust_jax.types import SATURATING, DetectorSpec

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_UNUSED_LABEL = "N/A"
_VERSION_5_NAMES = {".o_proj.": ".out_proj.", ".mlp.fc": ".fc"}


@dataclasses.dataclass(frozen=True)
class DetrConfig:
    d_model: int = 256
    num_queries: int = 100
    encoder_layers: int = 6
    encoder_attention_heads: int = 8
    encoder_ffn_dim: int = 2048
    decoder_layers: int = 6
    decoder_attention_heads: int = 8
    decoder_ffn_dim: int = 2048
    auxiliary_loss: bool = False


class DetrEncoderLayer(nnx.Module):
    def __init__(self, weights: Weights, config: DetrConfig) -> None:
        width, heads = config.d_model, config.encoder_attention_heads
        self.attention = Attention(weights / "self_attn", _PROJECTIONS, width, heads)
        self.attention_norm = LayerNorm(weights / "self_attn_layer_norm", width)
        self.mlp = feed_forward(weights, width, config.encoder_ffn_dim)
        self.mlp_norm = LayerNorm(weights / "final_layer_norm", width)

    def __call__(self, x: Tokens, positions: Tokens) -> Tokens:
        x = self.attention_norm(x + self.attention(x + positions, x + positions, x))
        return self.mlp_norm(x + self.mlp(x))


class DetrDecoderLayer(nnx.Module):
    def __init__(self, weights: Weights, config: DetrConfig) -> None:
        width, heads = config.d_model, config.decoder_attention_heads
        self.attention = Attention(weights / "self_attn", _PROJECTIONS, width, heads)
        self.attention_norm = LayerNorm(weights / "self_attn_layer_norm", width)
        self.image_attention = Attention(weights / "encoder_attn", _PROJECTIONS, width, heads)
        self.image_norm = LayerNorm(weights / "encoder_attn_layer_norm", width)
        self.mlp = feed_forward(weights, width, config.decoder_ffn_dim)
        self.mlp_norm = LayerNorm(weights / "final_layer_norm", width)

    def __call__(self, x: Tokens, positions: Tokens, keys: Tokens, values: Tokens) -> Tokens:
        x = self.attention_norm(x + self.attention(x + positions, x + positions, x))
        x = self.image_norm(x + self.image_attention(x + positions, keys, values))
        return self.mlp_norm(x + self.mlp(x))


class Detr(nnx.Module):
    """DETR, reporting on `classes`: the requested names, each with its row of the classifier."""

    def __init__(
        self,
        weights: Weights,
        config: DetrConfig,
        backbone: ResNetConfig,
        num_labels: int,
        classes: dict[str, int],
    ) -> None:
        model, width = weights / "model", config.d_model
        self.spec = DetectorSpec(tuple(classes), config.num_queries, width, SATURATING)
        self.class_rows = nnx.Variable(np.array(list(classes.values()), np.int32))
        self.backbone = ResNet(
            model.first_of("backbone.conv_encoder.model", "backbone.model"), backbone
        )
        self.projection = Conv.load(model / "input_projection", backbone.hidden_sizes[-1], width, 1)
        self.encoder = stack(
            DetrEncoderLayer(model / "encoder.layers" / i, config)
            for i in range(config.encoder_layers)
        )
        self.query_positions = nnx.Param(
            model.take("query_position_embeddings.weight", config.num_queries, width)
        )
        self.decoder = stack(
            DetrDecoderLayer(model / "decoder.layers" / i, config)
            for i in range(config.decoder_layers)
        )
        self.decoder_norm = LayerNorm(model / "decoder.layernorm", width)
        self.normalises_each_layer = config.auxiliary_loss  # As transformers does.
        # The extra output means "no object".
        self.classifier = Linear(weights / "class_labels_classifier", width, num_labels + 1)
        self.box_head = prediction_head(weights / "bbox_predictor", width, width, width, 4)

    def __call__(self, image: FeatureMap, pad_size: tuple[int, int] = (0, 0)) -> QueryOutputs:
        feature_map = crop_padding(self.backbone(pad(image, pad_size)), image, pad_size)
        features = self.query_features(self.projection(feature_map))
        logits, rows = self.classifier(features), self.class_rows[...]
        boxes = jax.nn.sigmoid(self.box_head(features))
        return QueryOutputs(
            boxes=from_centres(boxes[:, :2], boxes[:, 2:]),
            scores=jax.nn.softmax(logits)[:, rows].max(-1),
            class_logits=logits[:, rows],
            features=features,
            class_embeddings=self.classifier.kernel[...].T[rows].astype(jnp.float32),
        )

    def query_features(self, feature_map: FeatureMap) -> Float[Array, "queries width"]:
        positions = grid_embedding(feature_map)
        memory = scan_layers(
            lambda layer, x: layer(x, positions), self.encoder, feature_map.reshape(positions.shape)
        )
        keys, query_positions = memory + positions, self.query_positions[...]

        def decode(layer: DetrDecoderLayer, x: Tokens) -> Tokens:
            x = layer(x, query_positions, keys, memory)
            return self.decoder_norm(x) if self.normalises_each_layer else x

        return self.decoder_norm(scan_layers(decode, self.decoder, jnp.zeros_like(query_positions)))


def load_detr(
    checkpoint: ModelCheckpoint, classes: tuple[str, ...] | None, dtype: DTypeLike
) -> Detr:
    """Loads DETR for some of its labels, or for all of them."""
    config = checkpoint.config
    config.require(activation_function="relu", position_embedding_type="sine", dilation=False)
    sizes, backbone, labels = config.fill(DetrConfig), read_resnet_config(config), _labels(config)
    rows = label_rows(config, classes)
    with checkpoint.weights(dtype, _VERSION_5_NAMES) as weights:
        return Detr(weights, sizes, backbone, len(labels), rows)


def label_rows(config: Config, classes: tuple[str, ...] | None) -> dict[str, int]:
    """Returns the classifier's row for each of `classes`, or for every label of the model."""
    labels = _labels(config)
    names = classes or [label for label in labels if label != _UNUSED_LABEL]
    return {name: _row_of(name, labels) for name in names}


def _labels(config: Config) -> list[str]:
    labels = config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
    ids = [str(index) for index in range(len(labels))]
    if set(labels) != set(ids):
        raise config.error("the keys of id2label must count from 0 without a gap.")
    return [str(labels[index]) for index in ids]


def _row_of(name: str, labels: list[str]) -> int:
    wanted = plain_name(name)
    known = {row: label for row, label in enumerate(labels) if label != _UNUSED_LABEL}
    rows = [row for row, label in known.items() if plain_name(label) == wanted]
    if not rows:
        raise unknown_name("class", name, known.values())
    if len(rows) > 1:
        raise InputError(f"The model has {len(rows)} labels called {name!r}; rename them.")
    return rows[0]
