"""What each part of trust_plus earns, by cross-validation.

python -m experiments.plus.ablation --data=DATA
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from experiments.harness import Output
from experiments.plus import trials
from experiments.plus.constants import Fit
from experiments.plus.detection import points
from experiments.plus.trials import Trial
from trust_jax import run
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

OFFLINE_CHANGES: dict[str, dict[str, Any]] = {
    "Offline, no caution in smoothing": {"offline.caution": 1},
    "Offline, links that ignore scores": {"links.logit_penalty": 0},
    "Offline, links that ignore lengths": {"links.length_power": 0},
    "Offline, no returns": {"links.return_weight": 0},
}


def measure() -> Output:
    sets = {name: trials.load(name) for name in trials.SETS}

    def scores(change: dict[str, Any], offline: bool) -> np.ndarray:
        boxes = functools.partial(_boxes, change=change, offline=offline)
        clips = np.mean([points(x, boxes(x))[:2] for x in sets["Clips"]], axis=0)
        return np.array([*(_hota(sets[name], boxes) for name in trials.BENCHMARKS), *clips])

    changes = {}
    for offline, own in (False, CHANGES), (True, OFFLINE_CHANGES):
        whole = scores({}, offline)
        changes |= {name: (scores(x, offline) - whole).tolist() for name, x in own.items()}
    table = markdown(
        ["Change", *(f"{name} HOTA" for name in trials.BENCHMARKS), "Clips mAP@0.5", "Clips F1"],
        [[name, *map("{:+.1f}".format, row)] for name, row in changes.items()],
    )
    return Output(f"# Ablation\n\n{table}", changes, None)


def _boxes(video: Trial, change: dict[str, Any], offline: bool) -> BoxTable:
    constants = {name: value for name, value in change.items() if "." in name}
    settings = {name: value for name, value in change.items() if "." not in name}
    video = video._replace(fit=(video.fit or Fit()).changed(constants))
    if offline:
        return video.smoothed(run(video.adapter(**settings), video.recording)[1])
    return video.boxes(**settings)


def _hota(videos: Sequence[Trial], boxes: Callable[[Trial], BoxTable]) -> float:
    counts = [count_tracks(x.alignment, boxes(x), x.threshold) for x in videos]
    return pooled_tracking(counts).hota


if __name__ == "__main__":
    trials.main("ablation", measure)
