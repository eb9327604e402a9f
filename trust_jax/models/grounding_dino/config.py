"""Grounding DINO's sizes."""

import dataclasses

ATTENTION_PROJECTIONS = ("query", "key", "value", "out_proj")
"""What the checkpoints call the parts of `Attention`."""


@dataclasses.dataclass(frozen=True)
class GroundingDinoConfig:
    """Options of config.json, under transformers' names and with its defaults."""

    model_type: str = "grounding-dino"
    d_model: int = 256
    num_queries: int = 900
    num_feature_levels: int = 4
    max_text_len: int = 256
    encoder_layers: int = 6
    encoder_attention_heads: int = 8
    encoder_ffn_dim: int = 2048
    encoder_n_points: int = 4
    decoder_layers: int = 6
    decoder_attention_heads: int = 8
    decoder_ffn_dim: int = 2048
    decoder_n_points: int = 4
    decoder_bbox_embed_share: bool = True
    decoder_cls_embed_share: bool = True
    positional_embedding_temperature: float = 20.0
    layer_norm_eps: float = 1e-5

    @property
    def text_heads(self) -> int:
        """Heads in the encoder's fusion and text layers."""
        return self.encoder_attention_heads // 2

    @property
    def text_ffn_dim(self) -> int:
        """Inner width of the encoder's fusion and text layers."""
        return self.encoder_ffn_dim // 2
