"""Fits trust_plus's constants on each half of the videos, for the other half to be scored with.

    python -m experiments.plus.fit --data=DATA
    python -m experiments.plus.fit --data=DATA --videos=all --stage=causal --stage=offline

Each stage fits one group of constants on all sets at once: the links' odds by maximum likelihood,
and the rest by CMA-ES (Hansen, 2016). It starts from the middle of each constant's range, so no
candidate has seen the videos that score it. The first command writes what `folds.json` holds, and
the second refits some of the library's constants. A stage that is not named keeps its constants.
"""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple

import cmaes
import numpy as np
from absl import flags

from experiments.harness import Output
from experiments.plus import detection, links, stages, trials
from experiments.plus.constants import Fit, fitted_on
from experiments.plus.stages import Figures, Measure, Sets
from trust_jax.evaluation.report import markdown

FLAGS = flags.FLAGS
logger = logging.getLogger(__name__)


class Stage(NamedTuple):
    constants: str  # A pattern for their paths.
    prepare: Callable[[Fit, Sets], Measure] | None = None  # None for maximum likelihood.
    generations: int = 0
    population: int = 12


STAGES = {
    "tracker": Stage("tracker", stages.tracker, 50),
    "causal": Stage("causal", stages.causal, 60),
    "links": Stage("links.model"),
    "offline": Stage("offline.(?!caution)", stages.offline_scores, 30),
    "decisions": Stage("links.(?!model)|offline.caution", stages.decisions, 8, 8),
}
RANGES = {  # The first pattern that fits a constant holds. A range above 0 is searched in ratios.
    r"jitter|\.drift": (0.003, 0.1),
    "first_drift": (0.03, 1),
    "freedom|_hits": (2, 50),
    "damping|_seconds": (0.1, 6),
    "min_birth": (0.02, 0.5),
    "match.bias|return_weight": (0, 16),
    "overlap|model.bias|causal_penalty|uncertainty": (0, 8),
    "full_agreement": (0.6, 1),
    "caution": (1, 2),
    "logit_penalty|tracker_bonus|rarity": (0, 1.5),
    "length_power": (0, 0.5),
    "speed_error|vagueness|priority_fading|(dip|long)_weight|lift": (0, 1),
    "": (0, 3),
}
WEIGHTS = {  # Of HOTA, or of mAP@0.5, F1 and recall. DanceTrack's HOTA is the noisiest.
    "MOT17": [1, 0],
    "DanceTrack": [0.5, 0],
    "KITTI": [1, 0],
    "Clips": [1.5, 0.5, 0.3],
    "Grounding DINO-like": [0.3, 0.3, 0],
    "YOLO-like": [0.3, 0.3, 0],
    "2 a second": [0.1, 0.1, 0.03],
}
_HALVES = {"first": [False], "second": [True], "all": [False, True]}
_MAX_TRACKS, _TRACKS_WEIGHT = 1.15, 8  # For each object found.
_FIRST_STEP = 0.15  # As a share of each range.


def value_at(name: str, share: float) -> float:
    low, high = next(ends for pattern, ends in RANGES.items() if re.search(pattern, name))
    return low * (high / low) ** share if low else high * share


def merit(figures: Figures, stage: str) -> float:
    if stage == "decisions":
        return sum(x[0] - _TRACKS_WEIGHT * max(x[1] - _MAX_TRACKS, 0) for x in figures.values())
    return float(sum(np.dot(WEIGHTS[name], values) for name, values in figures.items()))


def constants_of(stage: str) -> list[str]:
    return [name for name in Fit().named() if re.match(STAGES[stage].constants, name)]


def search(stage: str, fit: Fit, sets: Sets) -> Fit:
    """Returns the mean of the last generation's distribution, which follows noise least."""
    (_, prepare, generations, population), names = STAGES[stage], constants_of(stage)
    if prepare is None:
        return links.fitted(fit, sets)

    def candidate(shares: np.ndarray) -> Fit:
        return fit.changed(
            {x: value_at(x, share) for x, share in zip(names, shares.tolist(), strict=True)}
        )

    middle, bounds = np.full(len(names), 0.5), np.tile([0.0, 1.0], (len(names), 1))
    strategy = cmaes.CMA(middle, _FIRST_STEP, bounds, seed=0, population_size=population)
    measure = prepare(fit, sets)
    for generation in range(generations):
        points = [strategy.ask() for _ in range(population)]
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


def part(sets: Sets, half: str) -> Sets:
    return {name: [x for x in each if x.held_out in _HALVES[half]] for name, each in sets.items()}


def measure() -> Output:
    sets, found = load_sets(), {}
    neutral = {name: value_at(name, 0.5) for stage in FLAGS.stage for name in constants_of(stage)}
    for name in FLAGS.videos:
        fit = (Fit() if name == "all" else fitted_on(name)).changed(neutral)
        for stage in FLAGS.stage:
            fit = search(stage, fit, part(sets, name))
        found[name] = {constant: float(f"{x:.4g}") for constant, x in fit.named().items()}
    rows = [
        [x, *(f"{each[x]:.3g}" for each in (Fit().named(), *found.values()))] for x in Fit().named()
    ]
    return Output(markdown(["Constant", "Library", *found], rows), found, None)


if __name__ == "__main__":
    flags.DEFINE_multi_enum("stage", list(STAGES), list(STAGES), "The constants to fit, in order.")
    flags.DEFINE_multi_enum("videos", ["first", "second"], list(_HALVES), "The halves to fit on.")
    trials.main("folds", measure)
