"""Every other detector of transformers, through its Auto classes. It needs the `torch` extra."""

import contextlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from trust_jax.errors import InputError
from trust_jax.models.callables import USUAL_BOXES, CallableDetector
from trust_jax.models.checkpoint import ModelCheckpoint
from trust_jax.models.detr import label_rows
from trust_jax.types import GRADED, SATURATING, Image, Origin, ScoreScale

_LOWEST_SCORE = 0.005
_SIDES = "shortest_edge", "longest_edge", "height", "width", "max_height", "max_width"
_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def load_torch_detector(
    checkpoint: ModelCheckpoint, classes: tuple[str, ...] | None, origin: Origin
) -> CallableDetector:
    """Loads a model with a fixed list of labels, or one that takes `classes` as text."""
    config, kind = checkpoint.config, checkpoint.config.get("model_type", "")
    try:
        import torch
    except ImportError:
        raise config.error(
            f"model_type={kind!r} is not supported without torch. If it is a detector of "
            "transformers, run: pip install 'trust-jax[torch]'"
        ) from None
    import transformers
    from transformers.models.auto import modeling_auto

    takes_text = kind in modeling_auto.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES
    if not (takes_text or kind in modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES):
        raise config.error(f"model_type={kind!r} is not supported: it is no object detector.")
    if origin.tile_size or origin.dtype != "float32":
        raise InputError(f"A {kind} model runs in float32 and without tiles. Leave those options.")
    if takes_text and not classes:
        raise InputError(f"A {kind} model finds what you name. Give classes, such as car,person.")
    rows = {} if takes_text else label_rows(config, classes)
    names: Any = dict(enumerate(classes or ())) if takes_text else {v: k for k, v in rows.items()}

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with _as_input_error(checkpoint):
        model, processor = _load(checkpoint, takes_text)
        model.to(device)
        read = getattr(processor, f"post_process_{'grounded_' * takes_text}object_detection")
        if origin.size:
            _resize(getattr(processor, "image_processor", processor), origin.size)

    @torch.inference_mode()
    def outputs_for(image: Image) -> Any:
        text = {"text": [list(names.values())]} if takes_text else {}
        pixels = transformers.image_transforms.to_pil_image(
            image, input_data_format="channels_last"
        )
        return model(**processor(images=pixels, return_tensors="pt", **text).to(device))

    def detect(image: Image) -> tuple[Any, Any, Any]:
        [found] = read(outputs_for(image), threshold=_LOWEST_SCORE, target_sizes=[image.shape[:2]])
        boxes, scores, labels = (found[x].cpu().numpy() for x in ("boxes", "scores", "labels"))
        wanted = np.flatnonzero(np.isin(labels, list(names)))
        best = wanted[np.argsort(-scores[wanted], kind="stable")[:USUAL_BOXES]]
        return boxes[best], scores[best], labels[best]

    with _as_input_error(checkpoint):  # One pass shows that the size and the names suit the model.
        outputs = outputs_for(np.zeros((480, 640, 3), np.uint8))
        if takes_text:  # These differ widely, so the processor's own default threshold decides.
            confident = inspect.signature(read).parameters["threshold"].default
            scale = ScoreScale(confident / 2, confident, min(confident + 0.4, 1.0), 0.0)
        else:  # Only a softmax has an extra output, for "no object".
            scale = SATURATING if outputs.logits.shape[-1] > model.config.num_labels else GRADED
    return CallableDetector(detect, names, scale, origin._replace(revision=checkpoint.revision))


def _load(checkpoint: ModelCheckpoint, takes_text: bool) -> tuple[Any, Any]:
    """Returns the model and its processor. Nothing in a checkpoint may name code or a pickle."""
    import torch
    import transformers

    checkpoint.config.require(transformers_weights=None, quantization_config=None)
    for path in checkpoint.weight_files():
        if path.suffix != ".safetensors":
            raise InputError(f"{path} is not a safetensors file, and pickles are never read.")
    auto: Any = transformers.AutoModelForObjectDetection, transformers.AutoImageProcessor
    if takes_text:
        auto = transformers.AutoModelForZeroShotObjectDetection, transformers.AutoProcessor
    model, report = auto[0].from_pretrained(
        checkpoint.folder,
        use_safetensors=True,
        attn_implementation="eager",  # A config could name a kernel on the hub.
        dtype=torch.float32,
        output_loading_info=True,
        **_LOCAL,
    )
    if missing := report["missing_keys"]:  # transformers would leave them random.
        raise InputError(f"{checkpoint.name}: tensor {min(missing)} is missing.")
    return model, auto[1].from_pretrained(checkpoint.folder, **_LOCAL)


def _resize(processor: Any, short_side: int) -> None:
    sides = {name: side for name in _SIDES if (side := processor.size.get(name))}
    factor = short_side / min(sides.values())
    processor.size = type(processor.size)(**{k: round(factor * v) for k, v in sides.items()})


@contextlib.contextmanager
def _as_input_error(checkpoint: ModelCheckpoint) -> Iterator[None]:
    """Keeps transformers quiet, and makes one line of whatever it raises."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Its models raise every kind, for a missing package too.
        cause = textwrap.shorten(str(error), 240)
        raise InputError(f"transformers cannot run {checkpoint.name} as asked: {cause}") from error
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
