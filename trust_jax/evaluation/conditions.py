"""The groups of frames that results are broken down by."""

import numpy as np
from jaxtyping import Int

from trust_jax.data.labels.table import Labels

SHIFT_WINDOWS = {"source": (0, 20), "target": (180, 220), "return": (380, 400)}
"""First and last frames. A sequence starts unshifted, is furthest at frame 200, and comes back."""

Groups = dict[str, Int[np.ndarray, " frames"]]


def conditions(labels: Labels) -> Groups:
    """Groups frames as the paper does, under names such as "night clear"."""
    pairs = np.strings.add(np.strings.add(_tag(labels, "timeofday"), " "), _tag(labels, "weather"))
    return _by_value(labels, np.strings.strip(pairs))


def shift_types(labels: Labels) -> Groups:
    return _by_value(labels, _tag(labels, "shift_type"))


def shift_windows(labels: Labels) -> Groups:
    """Returns the SHIFT challenge's windows, which only the 1x continuous set has."""
    if not _tag(labels, "shift_type")[0] or _tag(labels, "shift_length")[0] not in ("", "400"):
        return {}
    windows = {
        name: labels.frames[(first <= labels.frames) & (labels.frames <= last)]
        for name, (first, last) in SHIFT_WINDOWS.items()
    }
    return {name: frames for name, frames in windows.items() if len(frames)}


def challenge_windows(labels: Labels) -> Groups:
    """Returns the windows and "all" for the sequences that the challenge scores: clear days."""
    is_clear = _tag(labels, "timeofday")[0] == "daytime" and _tag(labels, "weather")[0] == "clear"
    windows = shift_windows(labels)
    return {"all": labels.frames, **windows} if is_clear and windows else {}


def _tag(labels: Labels, key: str) -> np.ndarray:
    return labels.tags.get(key, np.full(len(labels.frames), ""))


def _by_value(labels: Labels, values: np.ndarray) -> Groups:
    return {str(value): labels.frames[values == value] for value in np.unique(values) if value}
