"""Fits trust_plus's constants on each half of the videos, for the other half to be scored with.

    python -m experiments.plus.fit --data=DATA
    python -m experiments.plus.fit --data=DATA --library --stage=causal --stage=offline

The search is CMA-ES (Hansen, 2016), over one group of constants at a time and all sets at once. It
starts from the middle of each constant's range, so no candidate has seen the videos that score it.
The first command writes what `folds.json` holds. The second refits some of the library's constants
on all the videos.
"""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple

import cmaes
import numpy as np
from absl import flags

from experiments.harness import Output
from experiments.plus import detection, stages, trials
from experiments.plus.constants import Fit
from experiments.plus.stages import Figures, Measure, Sets
from trust_jax.evaluation.report import markdown

FLAGS = flags.FLAGS
logger = logging.getLogger(__name__)


class Stage(NamedTuple):
    prepare: Callable[[Fit, Sets], Measure]
    generations: int


STAGES = {
    "tracker": Stage(stages.tracker, 50),
    "causal": Stage(stages.causal, 60),
    "links": Stage(stages.links, 80),
    "offline": Stage(stages.offline_scores, 30),
}
RANGES = {  # The first pattern that fits a constant holds. A range above 0 is searched in ratios.
    "jitter|drift$": (0.003, 0.1),
    "first_drift": (0.03, 1),
    "freedom|_hits": (2, 50),
    "damping|_seconds": (0.1, 6),
    "min_birth": (0.02, 0.5),
    "match.bias": (0, 16),
    "overlap|return_weight|causal_penalty|uncertainty": (0, 8),
    "full_agreement": (0.6, 1),
    "speed_error|vagueness|priority_fading|(dip|long)_weight": (0, 1),
    "": (0, 3),
}
WEIGHTS = {  # Of HOTA, or of mAP@0.5, F1 and recall. DanceTrack's HOTA is the noisiest.
    "MOT17": [1, 0],
    "DanceTrack": [0.5, 0],
    "KITTI": [1, 0],
    "Clips' tracks": [0.7, 0],
    "Clips": [1.5, 0.5, 0.3],
    "Grounding DINO-like": [0.3, 0.3, 0],
    "YOLO-like": [0.3, 0.3, 0],
    "2 a second": [0.1, 0.1, 0.03],
}
_MAX_TRACKS, _TRACKS_WEIGHT = 1.15, 8  # For each object found.
_POPULATION, _FIRST_STEP = 12, 0.15  # The step is a share of each range.


def value_at(name: str, share: float) -> float:
    low, high = next(ends for pattern, ends in RANGES.items() if re.search(pattern, name))
    return low * (high / low) ** share if low else high * share


def merit(figures: Figures, stage: str) -> float:
    total = sum(np.dot(WEIGHTS[name], values) for name, values in figures.items())
    if stage == "links":
        total -= _TRACKS_WEIGHT * sum(max(x[1] - _MAX_TRACKS, 0) for x in figures.values())
    return float(total)


def search(stage: str, fit: Fit, sets: Sets) -> Fit:
    """Returns the mean of the last generation's distribution, which follows noise least."""
    names = [name for name in fit.named() if name.startswith(stage)]

    def candidate(shares: np.ndarray) -> Fit:
        return fit.changed(
            {x: value_at(x, share) for x, share in zip(names, shares.tolist(), strict=True)}
        )

    middle, bounds = np.full(len(names), 0.5), np.tile([0.0, 1.0], (len(names), 1))
    strategy = cmaes.CMA(middle, _FIRST_STEP, bounds, seed=0, population_size=_POPULATION)
    measure = STAGES[stage].prepare(fit, sets)
    for generation in range(STAGES[stage].generations):
        points = [strategy.ask() for _ in range(_POPULATION)]
        merits = [merit(figures, stage) for figures in measure(list(map(candidate, points)))]
        strategy.tell([(point, -each) for point, each in zip(points, merits, strict=True)])
        logger.info("%s, generation %d: %.2f", stage, generation, np.median(merits))
    return candidate(strategy.mean)


def load_sets() -> Sets:
    sets = {name: trials.load(name) for name in trials.SETS}
    clips = [video.without_features() for video in sets["Clips"]]
    return sets | {
        "Clips": clips,
        "Grounding DINO-like": list(detection.mimicked(clips)),
        "YOLO-like": list(map(detection.yolo_like, clips)),
        "2 a second": [video.thinned(2) for video in clips],
    }


def half(sets: Sets, is_second: bool) -> Sets:
    return {name: [x for x in videos if x.held_out == is_second] for name, videos in sets.items()}


def neutral() -> Fit:
    return Fit().changed({name: value_at(name, 0.5) for name in Fit().named()})


def measure() -> Output:
    sets = load_sets()
    parts = (
        {"all": sets} if FLAGS.library else {"first": half(sets, False), "second": half(sets, True)}
    )
    found = {}
    for name, part in parts.items():
        fit = Fit() if FLAGS.library else neutral()
        for stage in FLAGS.stage:
            fit = search(stage, fit, part)
        found[name] = {constant: float(f"{x:.4g}") for constant, x in fit.named().items()}
    rows = [
        [x, *(f"{each[x]:.3g}" for each in (Fit().named(), *found.values()))] for x in Fit().named()
    ]
    return Output(markdown(["Constant", "Library", *found], rows), found, None)


if __name__ == "__main__":
    flags.DEFINE_multi_enum("stage", list(STAGES), list(STAGES), "The constants to fit, in order.")
    flags.DEFINE_bool("library", False, "Starts from the library's constants, on all the videos.")
    trials.main("folds", measure)
