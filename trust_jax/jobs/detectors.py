"""Which detector a job runs."""

import os
from typing import TYPE_CHECKING

from trust_jax.errors import InputError
from trust_jax.options import DetectorOptions

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector


def load_detector(options: DetectorOptions) -> "Detector":
    """Returns the detector that `options` name, or the loaded one that they hold."""
    from trust_jax.models import detector  # Late: a replay needs no flax.

    keywords = {name: getattr(options, name) for name in ("size", "tile_size", "revision")}
    if isinstance(model := options.model or detector.DEFAULT_MODEL, str | os.PathLike):
        return detector.load_detector(model, options.classes, dtype=options.dtype, **keywords)
    if not hasattr(model, "infer"):
        raise InputError(f"model must be a name, a folder or a loaded detector, not {model!r}.")
    if any(keywords.values()) or options.classes not in (None, model.spec.class_names):
        raise InputError("A loaded detector has its classes and sizes. Give them to load_detector.")
    return model
