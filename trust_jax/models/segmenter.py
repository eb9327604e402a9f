"""Loading and saving a segmentation model."""

import dataclasses
import json
import numbers
import os
import re
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from jaxtyping import Array

from trust_jax.data.masks import LabelScheme
from trust_jax.errors import InputError
from trust_jax.models.checkpoint import ModelCheckpoint, Weights
from trust_jax.models.config import Config, reading
from trust_jax.models.preprocessing import Preprocessor
from trust_jax.models.segformer.network import Segformer, SegformerConfig
from trust_jax.models.segformer.operations import FILTERS

DEFAULT_MODEL = "nvidia/segformer-b0-finetuned-cityscapes-1024-1024"
# Its main branch holds only pickled weights. This commit has them as safetensors.
_DEFAULT_REVISION = "a8df754056355c08d3d8c9c4f5b5988e4bd2f676"
MAX_CLASSES = 255
"""So that masks fit 8 bits, with a value to spare for void."""
MAX_NETWORK_SIDE = 2048
"""The longest side that the network is run at."""

PROMPTS_FILE = "model_prompts.safetensors"
_PROMPTS_VERSION = "1"
_CONFIG_FILES = ("config.json", "preprocessor_config.json")
_CHECKPOINT_NAMES = {
    r"^encoder": "segformer.encoder",
    r"^head": "decode_head",
    r"\.(kernel|scale)$": ".weight",
    r"attention\.(query|key|value)": r"attention.self.\1",
    r"attention\.output": "attention.output.dense",
    r"attention\.reduction": "attention.self",
    r"dwconv": "dwconv.dwconv",
    r"linear_c\.\d": r"\g<0>.proj",
}
_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}

Parameters = dict[str, Array]
"""By attribute path, as in "encoder.block.2.attention.query.kernel". Any subset is a pytree."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """A module without its values."""

    names: tuple[str, ...]
    structure: Any

    @classmethod
    def split(cls, module: nnx.Module) -> tuple[Self, Parameters]:
        leaves, structure = jax.tree.flatten_with_path(module)
        values = {
            jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
            for path, leaf in leaves
        }
        return cls(tuple(values), structure), values

    def build(self, parameters: Parameters) -> Any:
        return jax.tree.unflatten(self.structure, [parameters[name] for name in self.names])


@dataclasses.dataclass(frozen=True)
class FreshWeights(Weights):
    """Stands in for a checkpoint, and draws each tensor as SegFormer's authors initialise it."""

    _random: np.random.Generator = dataclasses.field(kw_only=True)

    @classmethod
    def seeded(cls, seed: int) -> Self:
        return cls(np.float32, Path(), {}, set(), _random=np.random.default_rng(seed))

    def take(self, name: str, *shape: int) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, name in ("weight", "running_var"), np.float32)
        deviation = 0.02
        if len(shape) == 4 and shape[-1] > 1:
            is_depthwise = shape[1] == 1
            deviation = (2 / (1 if is_depthwise else shape[0])) ** 0.5 / shape[-1]
        return deviation * self._random.standard_normal(shape, np.float32)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SegmenterSpec:
    """Everything about a model but its values.

    Attributes:
        class_names: By class id.
        void_id: What marks unlabelled pixels in this model's label files, besides 255.
        zero_is_void: Whether those files count classes from 1, as ADE20K's do.
        shape: The height and width that the network sees.
        files: The text of the two configuration files, to be saved with adapted weights.
        prompt: The kind of prompt that was trained with the weights, or "none".
    """

    class_names: tuple[str, ...]
    void_id: int
    zero_is_void: bool
    shape: tuple[int, int]
    config: SegformerConfig
    preprocessor: Preprocessor
    files: tuple[str, str]
    layout: Layout = dataclasses.field(default_factory=lambda: Layout((), None))
    prompt: str = "none"

    @property
    def label_scheme(self) -> LabelScheme:
        return LabelScheme(len(self.class_names), self.void_id, self.zero_is_void)


class Segmenter(NamedTuple):
    """A SegFormer, as a pytree. Give it to a segmentation adapter's `init`."""

    spec: SegmenterSpec
    weights: Parameters
    prompts: Parameters

    @property
    def network(self) -> Segformer:
        """The Flax module, without prompts."""
        return self.spec.layout.build(self.weights)


def load_segmenter(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    size: tuple[int, int] | None = None,
    revision: str | None = None,
) -> Segmenter:
    """Loads a SegFormer for semantic segmentation, with any prompts that were saved beside it.

    Args:
        model: A Hugging Face id, or a folder written by `save_pretrained`.
        size: The width and height that images are resized to. By default, the model's own.
        revision: A commit or branch on the hub, such as the `refs/pr/N` that adds safetensors.

    Raises:
        InputError: If `size` is invalid, or the model cannot be fetched or is unsupported.
    """
    return SegmenterFiles(model, size, revision).load()


class SegmenterFiles:
    """A checkpoint whose configuration has been checked, and whose weights are not yet fetched.

    Attributes:
        spec: Complete but for its `layout` and `prompt`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        size: tuple[int, int] | None = None,
        revision: str | None = None,
    ) -> None:
        pinned = _DEFAULT_REVISION if model == DEFAULT_MODEL else None
        self.checkpoint = ModelCheckpoint(model, revision or pinned, ["segformer"])
        self.spec = _read_spec(self.checkpoint, size)

    def load(self) -> Segmenter:
        with self.checkpoint.weights(np.float32) as weights:
            segmenter = self._build(weights)
        if not (path := self.checkpoint.folder / PROMPTS_FILE).exists():
            return segmenter
        kind, prompts = _read_prompts(path)
        spec = dataclasses.replace(segmenter.spec, prompt=kind)
        return Segmenter(spec, segmenter.weights, prompts)

    def untrained(self) -> Segmenter:
        """Returns the network with random weights."""
        return self._build(FreshWeights.seeded(0))

    def _build(self, weights: Weights) -> Segmenter:
        network = Segformer(weights, self.spec.config, len(_id2label(self.checkpoint.config)))
        layout, values = Layout.split(network)
        return Segmenter(dataclasses.replace(self.spec, layout=layout), jax.device_put(values), {})


def save_segmenter(segmenter: Segmenter, folder: Path) -> None:
    """Writes a folder that both transformers and `load_segmenter` load."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in zip(_CONFIG_FILES, segmenter.spec.files, strict=True):
        (folder / name).write_text(text, encoding="utf-8")
    tensors = checkpoint_tensors(segmenter.weights)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / PROMPTS_FILE).unlink(missing_ok=True)
    if segmenter.prompts:
        prompts = {name: np.ascontiguousarray(value) for name, value in segmenter.prompts.items()}
        metadata = {"version": _PROMPTS_VERSION, "prompt": segmenter.spec.prompt}
        safetensors.numpy.save_file(prompts, folder / PROMPTS_FILE, metadata)


def checkpoint_tensors(parameters: Parameters) -> dict[str, np.ndarray]:
    """Returns a network's parameters under transformers' names and in its layouts."""
    tensors = {"decode_head.batch_norm.num_batches_tracked": np.zeros((), np.int64)}
    for name, value in parameters.items():
        for pattern, replacement in _CHECKPOINT_NAMES.items():
            name = re.sub(pattern, replacement, name)
        parts = {name: np.asarray(value)}
        if stacked := re.fullmatch(r"(.*\.block\.\d)(\..*)", name):
            parts = {f"{stacked[1]}.{i}{stacked[2]}": part for i, part in enumerate(parts[name])}
        for key, part in parts.items():
            tensors[key] = np.ascontiguousarray(part.transpose(_TORCH_AXES[part.ndim]))
    return tensors


def _read_spec(checkpoint: ModelCheckpoint, size: tuple[int, int] | None) -> SegmenterSpec:
    config = SegformerConfig.read(checkpoint.config)
    images = checkpoint.image_processor_config()
    width, height = _checked_size(_own_size(images) if size is None else size, config.min_side)
    resized = {"do_resize": True, "size": {"height": height, "width": width}}
    images = Config(images.values | resized, images.source)
    preprocessor = Preprocessor.from_config(images)
    if preprocessor.resample not in FILTERS:
        raise images.error("resample must be 2 (bilinear) or 3 (bicubic).")
    void_id = checkpoint.config.values.get("semantic_loss_ignore_index", 255)
    if type(void_id) is not int:
        raise checkpoint.config.error(f"semantic_loss_ignore_index={void_id!r} is not an integer.")
    saved_config = {key: v for key, v in checkpoint.config.values.items() if key != "torch_dtype"}
    zero_is_void = images.get("do_reduce_labels", images.get("reduce_labels", False))
    return SegmenterSpec(
        class_names=_class_names(checkpoint.config, zero_is_void),
        void_id=void_id,
        zero_is_void=zero_is_void,
        shape=(height, width),
        config=config,
        preprocessor=preprocessor,
        files=(
            json.dumps(saved_config | {"dtype": "float32"}, indent=2),
            json.dumps(images.values, indent=2),
        ),
    )


def _id2label(config: Config) -> dict[str, str]:
    """Has one entry for each output of the network."""
    count = min(config.get("num_labels", 2), MAX_CLASSES + 1)
    return config.get("id2label", {str(index): f"LABEL_{index}" for index in range(count)})


def _class_names(config: Config, zero_is_void: bool) -> tuple[str, ...]:
    names = _id2label(config)
    # The names may keep the ids of the label files, which count from 1 in these two cases.
    first = int("0" not in names and (zero_is_void or len(names) == 1))
    ids = [str(first + index) for index in range(len(names))]
    if not 1 <= len(names) <= MAX_CLASSES or names.keys() != set(ids):
        raise config.error(f"id2label must number 1 to {MAX_CLASSES} classes from 0, with no gap.")
    named = tuple(str(names[index]) for index in ids)
    if len(named) == 1:  # One sigmoid output tells its class from everything else.
        return ("other" if named[0] == "background" else "background", *named)
    return named


def _own_size(images: Config) -> tuple[int, int]:
    """Returns the width and height. One side means a square, as in transformers' fine-tuning."""
    if not images.get("do_resize", True):
        raise images.error("the model has no size of its own. Give the images' size as --size.")
    if isinstance(images.values.get("size"), list):
        return images.get("size", (512, 512))[::-1]
    if not isinstance(images.values.get("size"), dict):
        return (images.get("size", 512),) * 2
    size = images.section("size")
    if "shortest_edge" in size:
        return (size.get("shortest_edge", 512),) * 2
    if "width" not in size or "height" not in size:
        raise size.error("expected a height and a width. Give the size to run at as --size.")
    return size.get("width", 512), size.get("height", 512)


def _checked_size(size: tuple[int, int], least: int) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else ()
    if len(sides) != 2 or not all(
        isinstance(side, numbers.Integral) and least <= side <= MAX_NETWORK_SIDE for side in sides
    ):
        raise InputError(
            f"size must be a width and a height of {least} to {MAX_NETWORK_SIDE} pixels, "
            f"not {size!r}."
        )
    return int(size[0]), int(size[1])


def _read_prompts(path: Path) -> tuple[str, Parameters]:
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        prompts = {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
    if metadata.get("version") != _PROMPTS_VERSION or "prompt" not in metadata:
        raise InputError(
            f"{path} is not a prompt file of version {_PROMPTS_VERSION}. "
            "If a newer release wrote it, upgrade trust-jax."
        )
    if not all(np.isfinite(tensor).all() for tensor in prompts.values()):
        raise InputError(f"{path} holds NaN or infinity.")
    return metadata["prompt"], jax.device_put(prompts)
