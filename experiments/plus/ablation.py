"""What each part of the causal trust_plus earns, on the held-out halves.

python -m experiments.plus.ablation --data=DATA
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from experiments.harness import Output
from experiments.plus import trials
from experiments.plus.detection import points
from experiments.plus.trials import Trial
from trust_jax.evaluation.report import markdown
from trust_jax.evaluation.tracking import count_tracks, pooled_tracking

CHANGES: dict[str, dict[str, Any]] = {
    "No camera motion": {"camera_weight": 0},
    "Tracks that live 1 s": {"track_seconds": 1},
    "No score history": {"history_seconds": 1e-3},
    "No penalty for disagreement": {"disagreement_penalty": 0},
    "No coasting": {"coast_seconds": 0},
    "No class history": {"class_seconds": 1e-3},
}


def measure() -> Output:
    sets = {name: [x for x in trials.load(name) if x.held_out] for name in trials.SETS}

    def scores(settings: dict[str, Any]) -> np.ndarray:
        clips = np.mean([points(x, x.boxes(**settings))[:2] for x in sets["Clips"]], axis=0)
        return np.array([*(_hota(sets[name], settings) for name in trials.BENCHMARKS), *clips])

    whole = scores({})
    changes = {name: (scores(settings) - whole).tolist() for name, settings in CHANGES.items()}
    table = markdown(
        ["Change", *(f"{name} HOTA" for name in trials.BENCHMARKS), "Clips mAP@0.5", "Clips F1"],
        [[name, *map("{:+.1f}".format, row)] for name, row in changes.items()],
    )
    return Output(f"# Ablation\n\n{table}", changes, None)


def _hota(videos: Sequence[Trial], settings: dict) -> float:
    counts = [count_tracks(x.alignment, x.boxes(**settings), x.threshold) for x in videos]
    return pooled_tracking(counts).hota


if __name__ == "__main__":
    trials.main("ablation", measure)
