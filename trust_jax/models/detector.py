"""Loading a detector, and running it on frames."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from trust_jax.data.class_names import check_encodable, plain_name
from trust_jax.devices import has_accelerator
from trust_jax.errors import InputError
from trust_jax.models.callables import CallableDetector
from trust_jax.models.checkpoint import ModelCheckpoint
from trust_jax.models.detr import load_detr
from trust_jax.models.grounding_dino.model import load_grounding_dino
from trust_jax.models.preprocessing import SHORT_SIDES, Preprocessor, checked_side
from trust_jax.models.queries import QueryOutputs, merge_tiles
from trust_jax.models.tiling import TILE_SIZES, Tiles, cut_tiles
from trust_jax.models.torch_detector import load_torch_detector
from trust_jax.types import DetectorSpec, FrameOutputs, Image, Origin, split_time

DEFAULT_MODEL = "IDEA-Research/grounding-dino-tiny"
MAX_CLASSES = 16_384
_ACCELERATOR_BATCH = 8
# This leaves a batch's products to cuBLAS. Without autotuning, XLA fails to tile some itself.
_BATCH_OPTIONS = {"xla_gpu_enable_triton_gemm": False}

# Left to their default, GPUs and TPUs round the operands of float32 products to 11 or 8 bits.
MATMUL_PRECISION = {"float32": "highest", "bfloat16": "default"}


class Network(Protocol):
    """A pytree of parameters, already specialised to the requested classes."""

    spec: DetectorSpec

    def __call__(
        self, image: Float[Array, "height width 3"], pad_size: tuple[int, int] = (0, 0)
    ) -> QueryOutputs:
        """The backbone sees the image padded to `pad_size`, and the transformer only the image."""


_LOADERS: dict[str, Callable[[ModelCheckpoint, tuple[str, ...] | None, DTypeLike], Network]] = {
    "detr": load_detr,
    "grounding-dino": load_grounding_dino,
    "mm-grounding-dino": load_grounding_dino,
}


class PreparedFrame(NamedTuple):
    """A resized image, with the original's width and height, its time in seconds and any tiles."""

    pixels: Image
    image_size: Float[np.ndarray, " 2"]
    time: Float[np.ndarray, ""]
    time_remainder: Float[np.ndarray, ""]
    tiles: Tiles | None = None


class Detector:
    """A frozen network with its preprocessing. Call it on each frame.

    A call is `infer(prepare(image, time))`. Use the halves to resize the next frame while the
    network runs, or to choose a device. Each new image shape compiles once.

    Attributes:
        spec: What `Adapter.init` takes.
        origin: What a run or a recording notes of it, such as its checkpoint's `revision`.
        batch_size: The most frames that `detect` and `record` run at once: 8 on an accelerator,
            and 1 on a CPU.
    """

    def __init__(self, network: Network, preprocessor: Preprocessor, origin: Origin) -> None:
        self.spec, self.preprocessor, self.origin = network.spec, preprocessor, origin
        self.network = jax.device_put(network)
        self.batch_size = _ACCELERATOR_BATCH if has_accelerator() else 1
        # Flattening a network takes milliseconds, so it is done once and not on every call.
        parameters, structure = jax.tree.flatten(self.network)
        self._parameters_on = functools.cache(functools.partial(jax.device_put, parameters))

        @jax.jit
        def detect(parameters: list[Array], frame: PreparedFrame) -> FrameOutputs:
            def predict(pixels: Any) -> QueryOutputs:
                network = jax.tree.unflatten(structure, parameters)
                with jax.default_matmul_precision(MATMUL_PRECISION[origin.dtype]):
                    return network(preprocessor.normalise(pixels), preprocessor.pad_size)

            predictions = predict(frame.pixels)
            if frame.tiles is not None:  # One at a time, so that activations take no more memory.
                in_tiles = jax.lax.map(predict, frame.tiles.pixels)
                predictions = merge_tiles(predictions, in_tiles, jnp.asarray(frame.tiles.windows))
            return frame_outputs(predictions, frame)

        @functools.partial(jax.jit, compiler_options=_BATCH_OPTIONS)
        def detect_batch(parameters: list[Array], frames: list[PreparedFrame]) -> FrameOutputs:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *frames)
            return jax.vmap(detect, in_axes=(None, 0))(parameters, stacked)

        self._detect, self._detect_batch = detect, detect_batch

    def __call__(self, image: Image, time: float | None = None) -> FrameOutputs:
        return self.infer(self.prepare(image, time))

    def prepare(self, image: Image, time: float | None = None) -> PreparedFrame:
        """Checks and resizes an image on the host. Safe to call from any thread."""
        pixels = self.preprocessor.resize(image)
        height, width, _ = image.shape
        tiles = None
        if self.origin.tile_size:
            scores = self.spec.num_queries * self.spec.num_classes
            tiles = cut_tiles(image, self.origin.tile_size, self.preprocessor, scores)
        return PreparedFrame(
            pixels, np.array([width, height], np.float32), *split_time(time), tiles
        )

    def infer(self, frame: PreparedFrame) -> FrameOutputs:
        """Starts the network on the device that holds `frame`, and returns without waiting."""
        return self._detect(self._parameters_for(frame), frame)

    def infer_batch(self, frames: Sequence[PreparedFrame]) -> FrameOutputs:
        """Like `infer`, for frames of one shape. Every output gets a leading axis over them."""
        return self._detect_batch(self._parameters_for(frames[0]), list(frames))

    def _parameters_for(self, frame: PreparedFrame) -> list[Array]:
        with jax.ensure_compile_time_eval():  # Or a caller's `jit` would leave tracers cached.
            return self._parameters_on(_chosen_device(frame.pixels))


def _chosen_device(array: Any) -> Any:
    """The device that `jax.device_put` was asked to keep an array on, if any."""
    is_on_device = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return array.device if is_on_device and array.committed else None


def frame_outputs(predictions: QueryOutputs, frame: PreparedFrame) -> FrameOutputs:
    """Puts a network's predictions in terms of the original image."""
    return FrameOutputs(
        boxes=predictions.boxes * jnp.tile(frame.image_size, 2),
        scores=predictions.scores,
        class_probs=jax.nn.softmax(predictions.class_logits),
        features=predictions.features,
        class_embeddings=predictions.class_embeddings,
        image_size=jnp.asarray(frame.image_size),
        time=jnp.asarray(frame.time),
        observed=jnp.array(True),
        time_remainder=jnp.asarray(frame.time_remainder),
    )


def load_detector(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    classes: Iterable[str] | None = None,
    *,
    size: int | None = None,
    dtype: str = "float32",
    tile_size: int | None = None,
    revision: str | None = None,
) -> Detector | CallableDetector:
    """Loads Grounding DINO, MM-Grounding-DINO or DETR, or with torch any detector of transformers.

    Args:
        model: A Hugging Face id, or a folder written by `save_pretrained`.
        classes: What to look for. Grounding DINO needs names, and takes any; it runs a list too
            long for one prompt as several. DETR takes some of its labels, in any case, and by
            default reports all of them.
        size: The short side, in pixels, that images are resized to. By default, the model's own.
        dtype: "float32", or "bfloat16" for faster matrix products on a GPU or TPU.
        tile_size: To find small objects, also looks at overlapping tiles with this side, in pixels
            of the given image. Each tile is resized like an image, and costs about as much.
        revision: A commit, branch or tag on the hub. A folder has only one version, and ignores it.

    Raises:
        InputError: If an argument is invalid, or the model cannot be fetched or is unsupported.
    """
    if dtype not in MATMUL_PRECISION:
        raise InputError(f"dtype must be one of {list(MATMUL_PRECISION)}, not {dtype!r}.")
    size = checked_side("size", size, SHORT_SIDES)
    tile_size = checked_side("tile_size", tile_size, TILE_SIZES)
    names = None if classes is None else _checked_names(classes)
    checkpoint = ModelCheckpoint(model, revision, _LOADERS)
    model_type = checkpoint.config.get("model_type", "")
    origin = Origin(checkpoint.name, size or 0, dtype, tile_size=tile_size or 0)
    if model_type not in _LOADERS:
        return load_torch_detector(checkpoint, names, origin)
    preprocessor = Preprocessor.from_config(checkpoint.image_processor_config(), size)
    with jax.default_matmul_precision(MATMUL_PRECISION[dtype]):
        network = _LOADERS[model_type](checkpoint, names, jnp.dtype(dtype))
    return Detector(network, preprocessor, origin._replace(revision=checkpoint.revision))


def _checked_names(classes: Iterable[str]) -> tuple[str, ...]:
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str)
    names = tuple(classes) if is_list else ()
    if not names:
        raise InputError(f"classes must be a list of names such as ['car'], not {classes!r}.")
    if len(names) > MAX_CLASSES:
        raise InputError(f"There are {len(names):,} classes, but the limit is {MAX_CLASSES:,}.")
    seen: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A class name must be text and not blank, but one is {name!r}.")
        if (key := plain_name(name)) in seen:
            raise InputError(f"Classes {seen[key]!r} and {name!r} are the same; remove one.")
        seen[key] = name
    check_encodable(names, "The classes")
    return tuple(map(str, names))
