"""The options of a SegFormer checkpoint."""

import dataclasses
from typing import Self

from trust_jax.models.config import Config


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
        if any(map(int.__mod__, self.hidden_sizes, self.num_attention_heads)):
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
