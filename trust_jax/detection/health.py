"""Counts of the frames in which a method had to leave something out, and warnings for them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int


class Health(NamedTuple):
    """How many frames had each problem."""

    malformed: Int[Array, ""]
    candidates_full: Int[Array, ""]
    tracks_full: Int[Array, ""]


_MESSAGES = {
    "malformed": "Boxes with no area, or with NaN or infinite values, were left out.",
    "candidates_full": (
        "More objects are in view than the setting max_candidates allows. The weakest are output "
        'untracked; raise it, as with --settings and a file that holds {"max_candidates": 500}.'
    ),
    "tracks_full": (
        "More objects are in view than the setting max_tracks allows. The weakest are output "
        'untracked; raise it, as with --settings and a file that holds {"max_tracks": 500}.'
    ),
}


def problems(state: Any) -> dict[str, str]:
    """Returns a one-line warning for each kind of problem that a chain's state has counted."""
    counts = state.health._asdict() if isinstance(getattr(state, "health", None), Health) else {}
    return {kind: _MESSAGES[kind] for kind, count in counts.items() if np.any(count)}
