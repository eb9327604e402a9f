"""Tells a detector's `ScoreScale` from its scores: for a file in NumPy, or a stream under `jit`."""

from typing import Any

from jaxtyping import ArrayLike, Float, Int

from trust_jax.types import GRADED, MODERATE, SATURATING

SCALES = {"moderate": MODERATE, "graded": GRADED, "saturating": SATURATING}
"""The built-in scales by name, from the lowest."""

_BEST_SCORES = 0.8, 0.9, 0.95
_LIKELY = 0.25
_ROUNDING = 1e-6


def count_scores(scores: Float[ArrayLike, "frames queries"]) -> Int[ArrayLike, " 6"]:
    """Returns what `guess_scale` needs. The counts of consecutive stretches add up."""
    given: Any = scores
    best = (given > 0, *(given >= score - _ROUNDING for score in _BEST_SCORES))
    frames = [reached.any(axis=-1).sum() for reached in best]
    boxes = [(given >= score).sum() for score in (_LIKELY, SATURATING.confident)]
    return given.__array_namespace__().stack(frames + boxes)


def guess_scale(counts: Any) -> Int[ArrayLike, ""]:
    """Returns an index into `SCALES`, by the upper quartile of the frames' best scores.

    Between 0.9 and 0.95 that could be either kind, and most likely boxes must be high too.
    """
    frames, *reached, likely, high = counts
    from_80, from_90, from_95 = ((count > 0) & (4 * count >= frames) for count in reached)
    return 1 * from_80 + (from_95 | (from_90 & (2 * high >= likely)))
