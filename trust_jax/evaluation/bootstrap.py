"""Confidence intervals for the difference between two methods."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 10_000


class Interval(NamedTuple):
    """A mean difference and its 95% interval, which is NaN with fewer than two clips."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        bounds = "" if np.isnan(self.low) else f" [{self.low:+.2f}, {self.high:+.2f}]"
        return f"{self.mean:+.2f}{bounds}"


def paired_interval(differences: ArrayLike, clips: Sequence[str], seed: int = 0) -> Interval:
    """Returns the mean of per-video `differences`, with a percentile bootstrap interval.

    Args:
        differences: One method's score minus another's, on each video. NaN marks a video with
            nothing to score.
        clips: Each video's clip. Drifted copies of a clip are drawn together, as one sample.
        seed: Fixes the draws.
    """
    differences = np.asarray(differences, float)
    scored = ~np.isnan(differences)
    _, clip_index = np.unique(np.asarray(clips)[scored], return_inverse=True)
    sums, sizes = np.bincount(clip_index, differences[scored]), np.bincount(clip_index)
    mean = float(differences[scored].mean()) if scored.any() else np.nan
    if len(sums) < 2:
        return Interval(mean, np.nan, np.nan)
    draws = np.random.default_rng(seed).integers(len(sums), size=(_RESAMPLES, len(sums)))
    low, high = np.quantile(sums[draws].sum(axis=1) / sizes[draws].sum(axis=1), [0.025, 0.975])
    return Interval(mean, float(low), float(high))
