"""The whole network, specialised to a vocabulary."""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from trust_jax.detection.boxes import from_centres
from trust_jax.errors import InputError
from trust_jax.filters.arrays import stack
from trust_jax.models.bert import BertConfig, encode_texts, read_bert_config
from trust_jax.models.checkpoint import ModelCheckpoint, Weights
from trust_jax.models.grounding_dino.config import GroundingDinoConfig
from trust_jax.models.grounding_dino.decoder import Decoder, Memory, Proposals, layer_head
from trust_jax.models.grounding_dino.deformable import Pyramid
from trust_jax.models.grounding_dino.encoder import EncoderLayer
from trust_jax.models.grounding_dino.prompt import Prompt, build_prompts, load_tokenizer
from trust_jax.models.layers import (
    Conv,
    FeatureMap,
    GroupNorm,
    Linear,
    Tokens,
    crop_padding,
    grid_embedding,
    pad,
    scan_layers,
    sine_embedding,
)
from trust_jax.models.queries import QueryOutputs, merge_prompts
from trust_jax.models.swin import Swin, SwinConfig, read_swin_config
from trust_jax.types import MODERATE, DetectorSpec

_VERSION_5_NAMES = {  # All are Swin's.
    ".swin.": ".",
    ".attention.q_proj.": ".attention.self.query.",
    ".attention.k_proj.": ".attention.self.key.",
    ".attention.v_proj.": ".attention.self.value.",
    ".attention.o_proj.": ".attention.output.dense.",
    ".attention.relative_position_bias.": ".attention.self.",
    ".mlp.fc1.": ".intermediate.dense.",
    ".mlp.fc2.": ".output.dense.",
}


class Neck(nnx.Module):
    """Brings the backbone's maps to one width, and adds coarser levels by strided convolution."""

    def __init__(self, weights: Weights, config: GroundingDinoConfig, channels: list[int]) -> None:
        width = config.d_model
        self.convs, self.norms = nnx.List[Conv](), nnx.List[GroupNorm]()
        for level in range(config.num_feature_levels):
            if level < len(channels):
                conv = Conv.load(weights / level / 0, channels[level], width, size=1)
            else:
                inputs = channels[-1] if level == len(channels) else width
                conv = Conv.load(weights / level / 0, inputs, width, size=3, stride=2)
            self.convs.append(conv)
            self.norms.append(GroupNorm(weights / level / 1, width))

    def __call__(self, maps: list[FeatureMap]) -> list[FeatureMap]:
        sources, levels = [*maps, maps[-1]], list[FeatureMap]()
        for level, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            levels.append(norm(conv(sources[level] if level < len(sources) else levels[-1])))
        return levels


class ImageTokens(NamedTuple):
    """What the backbone makes of an image. No prompt has a part in it."""

    features: Tokens
    positions: Tokens
    pyramid: Pyramid


class GroundingDino(nnx.Module):
    """Grounding DINO. BERT runs once, here, and only its encoding of the prompts is kept."""

    def __init__(
        self,
        weights: Weights,
        config: GroundingDinoConfig,
        swin: SwinConfig,
        bert: BertConfig,
        classes: tuple[str, ...],
        prompts: Prompt,
    ) -> None:
        model, width = weights / "model", config.d_model
        self.spec = DetectorSpec(classes, config.num_queries, width, MODERATE)
        self.temperature = config.positional_embedding_temperature
        self.prompts = nnx.data(prompts)
        self.class_slots = nnx.Variable(np.flatnonzero(prompts.spans.any(-1)))
        self.texts = nnx.Variable(encode_texts(model / "text_backbone", bert, prompts.text))
        self.text_projection = Linear(model / "text_projection", bert.hidden_size, width)
        self.backbone = Swin(model / "backbone.conv_encoder.model", swin)
        self.neck = Neck(
            model / "input_proj_vision", config, list(map(swin.width, swin.out_indices))
        )
        self.level_embedding = nnx.Param(
            model.take("level_embed", config.num_feature_levels, width)
        )
        self.encoder = stack(
            EncoderLayer(model / "encoder.layers" / i, config) for i in range(config.encoder_layers)
        )
        self.proposals = Proposals(model, config)
        self.decoder = Decoder(weights, config)
        self.logit_scale, self.logit_bias = _logit_calibration(weights, config)

    def __call__(self, image: FeatureMap, pad_size: tuple[int, int] = (0, 0)) -> QueryOutputs:
        tokens = self.tokenise(image, pad_size)

        def answer(prompt: Array | int) -> QueryOutputs:
            return self.answer(self.encode(tokens, prompt), prompt)

        if (count := len(self.prompts.spans)) == 1:
            return answer(0)
        return merge_prompts(lax.map(answer, jnp.arange(count)), self.class_slots[...])

    def tokenise(self, image: FeatureMap, pad_size: tuple[int, int] = (0, 0)) -> ImageTokens:
        padded = self.neck(self.backbone(pad(image, pad_size)))
        levels = [crop_padding(level, image, pad_size) for level in padded]
        whole, valid = (
            Pyramid(tuple((x.shape[0], x.shape[1]) for x in maps)) for maps in (padded, levels)
        )
        share = tuple(valid.sizes[0] / whole.sizes[0])
        pyramid = Pyramid(valid.shapes, sum(whole.cells) - sum(valid.cells), share)
        if sum(whole.cells) < self.spec.num_queries:
            raise InputError(
                f"At {image.shape[1]}x{image.shape[0]} the image has {sum(whole.cells)} cells, "
                f"fewer than the model's {self.spec.num_queries} queries. Use a larger size."
            )
        features = jnp.concatenate([level.reshape(-1, level.shape[-1]) for level in levels])
        positions = jnp.concatenate(
            [
                grid_embedding(level, self.temperature) + embedding
                for level, embedding in zip(levels, self.level_embedding[...], strict=True)
            ]
        )
        return ImageTokens(features, positions, pyramid)

    def encode(self, image: ImageTokens, prompt: Array | int) -> Memory:
        """Lets the image and the prompt of this index inform each other."""
        text = self.text_projection(self.texts[prompt])
        (_, phrase_positions, phrase_bias), padding_bias, _ = jax.tree.map(
            operator.itemgetter(prompt), self.prompts
        )
        text_positions = sine_embedding(phrase_positions, text.shape[-1])

        def apply(layer: EncoderLayer, carry: tuple[Tokens, Tokens]) -> tuple[Tokens, Tokens]:
            tokens, text = layer.fusion(*carry, padding_bias)
            return (
                layer.image_layer(tokens, image.positions, image.pyramid),
                layer.text_layer(text, text_positions, phrase_bias),
            )

        enhanced = scan_layers(apply, self.encoder, (image.features, text))
        return Memory(*enhanced, padding_bias, image.pyramid)

    def answer(self, memory: Memory, prompt: Array | int) -> QueryOutputs:
        """Decodes the best proposals."""
        _, chosen = lax.top_k(self.proposals.scores(memory), self.spec.num_queries)
        return self.decode(memory, chosen, prompt)

    def decode(
        self, memory: Memory, chosen: Int[Array, " queries"], prompt: Array | int
    ) -> QueryOutputs:
        """Decodes the chosen proposals. A class takes its best token's logit (TRUST, B.2)."""
        features, boxes = self.decoder(self.proposals.boxes(memory, chosen), memory)
        spans = self.prompts.spans[prompt]
        token_logits = self.token_logits(features, memory.text)
        class_logits = jnp.where(spans, token_logits[:, None], -jnp.inf).max(-1)
        return QueryOutputs(
            boxes=from_centres(boxes[:, :2], boxes[:, 2:]),
            scores=jax.nn.sigmoid(class_logits.max(-1)),
            class_logits=class_logits,
            features=features,
            class_embeddings=spans @ memory.text / jnp.maximum(spans.sum(-1, keepdims=True), 1),
        )

    def token_logits(self, features: Tokens, text: Tokens) -> Float[Array, "queries tokens"]:
        return features @ text.T * self.logit_scale + self.logit_bias


def _logit_calibration(weights: Weights, config: GroundingDinoConfig) -> tuple[float, float]:
    """MM-Grounding-DINO scales its logits and adds a bias; the original does neither."""
    if config.model_type != "mm-grounding-dino":
        return 1.0, 0.0
    last, shared = config.decoder_layers - 1, config.decoder_cls_embed_share
    bias = layer_head(weights, "class_embed", last, shared, final=True).take("bias")
    weights.skip(r"(model\.decoder\.)?class_embed\.\d+\.bias")  # Earlier layers serve only losses.
    return config.d_model**-0.5, float(bias)


def load_grounding_dino(
    checkpoint: ModelCheckpoint, classes: tuple[str, ...] | None, dtype: DTypeLike
) -> GroundingDino:
    """Loads Grounding DINO or MM-Grounding-DINO, prompted with the class names."""
    if classes is None:
        raise InputError("Grounding DINO needs the classes to look for, such as car and person.")
    config = checkpoint.config
    config.require(
        activation_function="relu",
        position_embedding_type="sine",
        two_stage=True,
        two_stage_bbox_embed_share=False,
        embedding_init_target=True,
        query_dim=4,
        backbone=None,
    )
    sizes = config.fill(GroundingDinoConfig)
    swin = read_swin_config(config.section("backbone_config"))
    bert = read_bert_config(config.section("text_config"))
    if sizes.num_feature_levels < len(swin.out_indices):
        raise config.error("num_feature_levels is less than the number of backbone outputs.")
    prompts = build_prompts(load_tokenizer(checkpoint.folder), classes, sizes.max_text_len)
    with checkpoint.weights(dtype, _VERSION_5_NAMES) as weights:
        network = GroundingDino(weights, sizes, swin, bert, classes, prompts)
    if not np.isfinite(np.asarray(network.texts[...])).all():
        raise InputError(f"{checkpoint.folder}: the class names' embeddings are not finite.")
    return network
