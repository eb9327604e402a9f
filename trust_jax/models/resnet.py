"""The bottleneck ResNet (He et al., 2016), with its frozen BatchNorm folded into the kernels."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Float

from trust_jax.models.checkpoint import Weights
from trust_jax.models.config import Config
from trust_jax.models.layers import Conv, FeatureMap
from trust_jax.models.winograd import WinogradConv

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
    if config.get("out_indices", (len(resnet.depths),))[-1] != len(resnet.depths):
        raise config.error("out_indices must end with the last stage.")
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


def _fold_norm(
    weights: Weights, names: tuple[str, str], inputs: int, outputs: int, size: int
) -> tuple[Float[np.ndarray, "outputs inputs size size"], Float[np.ndarray, " outputs"]]:
    """Returns the kernel and bias that equal a convolution followed by its BatchNorm."""
    conv, norm = (weights / name for name in names)
    scale, bias, mean, variance = (
        norm.take(name, outputs) for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain = scale / np.sqrt(variance + 1e-5)
    kernel = conv.take("weight", outputs, inputs, size, size)
    return kernel * gain[:, None, None, None], bias - mean * gain


class Bottleneck(nnx.Module):
    """A residual block. If its shortcut is a projection, that is one product with the expansion."""

    def __init__(
        self, weights: Weights, names: _Names, inputs: int, outputs: int, stride: int
    ) -> None:
        width, dtype = outputs // 4, weights.dtype
        self.reduce = Conv(*_fold_norm(weights, names.branch[0], inputs, width, 1), dtype)
        kernel, bias = _fold_norm(weights, names.branch[1], width, width, 3)
        # Accelerators choose their own algorithm, and bfloat16 is too coarse for Winograd's.
        use_winograd = stride == 1 and dtype == np.float32 and jax.default_backend() == "cpu"
        self.mix = WinogradConv(kernel, bias) if use_winograd else Conv(kernel, bias, dtype, stride)
        self.stride = stride
        kernel, bias = _fold_norm(weights, names.branch[2], width, outputs, 1)
        self.projects = inputs != outputs or stride != 1
        if self.projects:
            shortcut_kernel, shortcut_bias = _fold_norm(weights, names.shortcut, inputs, outputs, 1)
            kernel, bias = np.concatenate([kernel, shortcut_kernel], 1), bias + shortcut_bias
        self.expand = Conv(kernel, bias, dtype)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        branch = jax.nn.relu(self.mix(jax.nn.relu(self.reduce(x))))
        if self.projects:
            skipped = x[:: self.stride, :: self.stride]
            return jax.nn.relu(self.expand(jnp.concatenate([branch, skipped], -1)))
        return jax.nn.relu(self.expand(branch) + x)


class ResNet(nnx.Module):
    """Maps an image to the last stage's features."""

    def __init__(self, weights: Weights, config: ResNetConfig) -> None:
        names = _TIMM if weights.has("conv1") else _TRANSFORMERS
        weights.skip(r".*\.num_batches_tracked")
        inputs = config.embedding_size
        self.stem = Conv(*_fold_norm(weights, names.stem, 3, inputs, 7), weights.dtype, stride=2)
        self.blocks = nnx.List[Bottleneck]()
        for stage, outputs in enumerate(config.hidden_sizes):
            for index in range(config.depths[stage]):
                block = weights / names.block.format(names.first_stage + stage, index)
                stride = 2 if stage > 0 and index == 0 else 1
                self.blocks.append(Bottleneck(block, names, inputs, outputs, stride))
                inputs = outputs

    def __call__(self, image: FeatureMap) -> FeatureMap:
        x = self.embed(image)
        for block in self.blocks:
            x = block(x)
        return x

    def embed(self, image: FeatureMap) -> FeatureMap:
        # Max pooling commutes with the bias and the ReLU, and leaves them a quarter of the cells.
        x = self.stem.without_bias(image)
        x = lax.reduce_window(x, -jnp.inf, lax.max, (3, 3, 1), (2, 2, 1), [(1, 1), (1, 1), (0, 0)])
        return jax.nn.relu(x + self.stem.bias[...])
