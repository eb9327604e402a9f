"""Which detector a job runs."""

import os
from collections.abc import Collection
from typing import Any

from trust_jax.errors import InputError
from trust_jax.models.callables import CallableDetector
from trust_jax.options import DetectorOptions


def load_detector(options: DetectorOptions, classes: Any = None) -> Any:
    """Returns the detector that `options` name, or the loaded one or function that they hold.

    `classes` are as the caller gave them, before parsing dropped the ids that a function uses.
    """
    keywords = {name: getattr(options, name) for name in ("size", "tile_size", "revision")}
    model = options.model
    if model is None or isinstance(model, str | os.PathLike):
        from trust_jax.models import detector  # Late: a replay or a function needs no flax.

        model = model or detector.DEFAULT_MODEL
        return detector.load_detector(model, options.classes, dtype=options.dtype, **keywords)

    if hasattr(model, "infer") and hasattr(model, "spec"):
        if any(keywords.values()) or options.classes not in (None, model.spec.class_names):
            raise InputError(
                "A loaded detector has its classes and sizes. Give them to load_detector."
            )
        return model

    if not callable(model):
        raise InputError(
            f"model must be a name, a folder, a loaded detector or a function, not {model!r}."
        )
    for name in filter(keywords.get, keywords):
        raise InputError(f"{name} does nothing for a function, which sees the whole image.")
    if not options.classes:
        raise InputError("Say what the function's class ids mean, as in classes=['person', 'car'].")
    has_ids = isinstance(classes, Collection) and not isinstance(classes, str)
    return CallableDetector(model, classes if has_ids else options.classes)
