"""The score from which a run shows a box, class by class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from trust_jax.data.labels.table import plain_name
from trust_jax.errors import InputError, unknown_name


def spelled_as(class_names: Sequence[str], thresholds: Mapping[str, float]) -> dict[str, float]:
    """Returns a user's thresholds under the run's own spelling of each class."""
    spellings = {plain_name(name): name for name in class_names}
    known, spelled = set(class_names), {}
    for given, threshold in thresholds.items():
        name = given if given in known else spellings.get(plain_name(given))
        if name is None:
            raise unknown_name("class in --class_thresholds:", given, class_names)
        if name in spelled:
            raise InputError(f"--class_thresholds names {name!r} twice.")
        spelled[name] = threshold
    return spelled


def thresholds_of(run: Mapping[str, Any]) -> Float[np.ndarray, " classes"]:
    """Returns each class's threshold, given the contents of `run.json`."""
    own = run["class_thresholds"]
    # In the scores' own type, so that a score of exactly the threshold is shown.
    return np.array([own.get(name, run["threshold"]) for name in run["classes"]], np.float32)


def shown(boxes: np.ndarray, thresholds: Float[np.ndarray, " classes"]) -> np.ndarray:
    """Returns the `BOX` records that reach the threshold of their class."""
    return boxes[boxes["score"] >= thresholds[boxes["label"]]]
