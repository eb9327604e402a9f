"""What each part of the causal trust_plus earns, by cross-validation.

python -m experiments.plus.ablation --data=DATA
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from experiments.harness import Output
from experiments.plus import trials
from experiments.plus.constants import Fit
from experiments.plus.detection import points
from experiments.plus.trials import Trial
from trust_jax.evaluation.report import markdown
from trust_jax.evaluation.tracking import count_tracks, pooled_tracking
from trust_jax.runs.results import BoxTable

CHANGES: dict[str, dict[str, Any]] = {
    "No camera motion": {"camera_weight": 0},
    "Tracks that live 1 s": {"track_seconds": 1},
    "No score history": {"history_seconds": 1e-3},
    "No penalty for disagreement": {"disagreement_penalty": 0},
    "No lift towards the peak": {"causal.lift": 0},
    "No coasting": {"coast_seconds": 0},
    "No class history": {"class_seconds": 1e-3},
}
"""Settings, and constants by their paths."""


def measure() -> Output:
    sets = {name: trials.load(name) for name in trials.SETS}

    def scores(change: dict[str, Any]) -> np.ndarray:
        clips = np.mean([points(x, _boxes(x, change))[:2] for x in sets["Clips"]], axis=0)
        return np.array([*(_hota(sets[name], change) for name in trials.BENCHMARKS), *clips])

    whole = scores({})
    changes = {name: (scores(change) - whole).tolist() for name, change in CHANGES.items()}
    table = markdown(
        ["Change", *(f"{name} HOTA" for name in trials.BENCHMARKS), "Clips mAP@0.5", "Clips F1"],
        [[name, *map("{:+.1f}".format, row)] for name, row in changes.items()],
    )
    return Output(f"# Ablation\n\n{table}", changes, None)


def _boxes(video: Trial, change: dict[str, Any]) -> BoxTable:
    constants = {name: value for name, value in change.items() if "." in name}
    settings = {name: value for name, value in change.items() if "." not in name}
    return video._replace(fit=(video.fit or Fit()).changed(constants)).boxes(**settings)


def _hota(videos: Sequence[Trial], change: dict[str, Any]) -> float:
    counts = [count_tracks(x.alignment, _boxes(x, change), x.threshold) for x in videos]
    return pooled_tracking(counts).hota


if __name__ == "__main__":
    trials.main("ablation", measure)
