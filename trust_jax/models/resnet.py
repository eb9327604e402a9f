"""The bottleneck ResNet (He et al., 2016), with its frozen BatchNorm folded into the kernels."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from trust_jax.models.checkpoint import Weights
from trust_jax.models.config import Config
from trust_jax.models.convolution import Conv
from trust_jax.models.layers import FeatureMap

_TIMM_DEPTHS = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}


@dataclasses.dataclass(frozen=True)
class ResNetConfig:
    embedding_size: int = 64
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)
    depths: tuple[int, ...] = (3, 4, 6, 3)


def read_resnet_config(parent: Config) -> ResNetConfig:
    """Reads a model's backbone, which is described in transformers' terms or named in timm's."""
    config = parent.section("backbone_config")
    if config.get("model_type", "timm_backbone") == "timm_backbone":
        config.require(output_stride=32)
        name = config.get("backbone", parent.get("backbone", "resnet50"))
        if name not in _TIMM_DEPTHS:
            raise parent.error(f"backbone={name!r} is not supported, only {list(_TIMM_DEPTHS)}.")
        return ResNetConfig(depths=_TIMM_DEPTHS[name])
    config.require(
        model_type="resnet",
        layer_type="bottleneck",
        hidden_act="relu",
        downsample_in_first_stage=False,
        downsample_in_bottleneck=False,
    )
    resnet = config.fill(ResNetConfig)
    if len(resnet.depths) != len(resnet.hidden_sizes):
        raise config.error("depths and hidden_sizes differ in length.")
    return resnet


class _Names(NamedTuple):
    """Where a library stores things. Pairs name a convolution and its BatchNorm."""

    stem: tuple[str, str]
    block: str
    first_stage: int
    branch: list[tuple[str, str]]
    shortcut: tuple[str, str]


_TIMM = _Names(
    stem=("conv1", "bn1"),
    block="layer{}.{}",
    first_stage=1,
    branch=[(f"conv{i}", f"bn{i}") for i in (1, 2, 3)],
    shortcut=("downsample.0", "downsample.1"),
)
_TRANSFORMERS = _Names(
    stem=("embedder.embedder.convolution", "embedder.embedder.normalization"),
    block="encoder.stages.{}.layers.{}",
    first_stage=0,
    branch=[(f"layer.{i}.convolution", f"layer.{i}.normalization") for i in (0, 1, 2)],
    shortcut=("shortcut.convolution", "shortcut.normalization"),
)


def _normalised_conv(
    weights: Weights, names: tuple[str, str], inputs: int, outputs: int, size: int, stride: int = 1
) -> Conv:
    conv, norm = (weights / name for name in names)
    scale, bias, mean, variance = (
        norm.take(name, outputs) for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain = scale / np.sqrt(variance + 1e-5)
    kernel = conv.take("weight", outputs, inputs, size, size) * gain[:, None, None, None]
    return Conv(kernel, bias - mean * gain, stride, weights.dtype)


class Bottleneck(nnx.Module):
    def __init__(
        self, weights: Weights, names: _Names, inputs: int, outputs: int, stride: int
    ) -> None:
        width = outputs // 4
        self.reduce = _normalised_conv(weights, names.branch[0], inputs, width, 1)
        self.mix = _normalised_conv(weights, names.branch[1], width, width, 3, stride)
        self.expand = _normalised_conv(weights, names.branch[2], width, outputs, 1)
        self.shortcut = (
            _normalised_conv(weights, names.shortcut, inputs, outputs, 1, stride)
            if inputs != outputs or stride != 1
            else None
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        branch = self.expand(jax.nn.relu(self.mix(jax.nn.relu(self.reduce(x)))))
        return jax.nn.relu(branch + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """Maps an image to the last stage's features."""

    def __init__(self, weights: Weights, config: ResNetConfig) -> None:
        names = _TIMM if weights.has("conv1") else _TRANSFORMERS
        weights.skip(r".*\.num_batches_tracked")
        inputs = config.embedding_size
        self.stem = _normalised_conv(weights, names.stem, 3, inputs, 7, stride=2)
        self.blocks = nnx.List[Bottleneck]()
        for stage, outputs in enumerate(config.hidden_sizes):
            for index in range(config.depths[stage]):
                block = weights / names.block.format(names.first_stage + stage, index)
                stride = 2 if stage > 0 and index == 0 else 1
                self.blocks.append(Bottleneck(block, names, inputs, outputs, stride))
                inputs = outputs

    def __call__(self, image: FeatureMap) -> FeatureMap:
        x = jax.nn.relu(self.stem(image))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (3, 3, 1), (2, 2, 1), [(1, 1), (1, 1), (0, 0)])
        for block in self.blocks:
            x = block(x)
        return x
