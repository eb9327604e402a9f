"""What each part of trust_plus earns, and whether the paper's global layers would add to it.

python -m experiments.plus.ablation --data=CLIPS
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from experiments import study
from experiments.plus import altered, steadiness, trials
from experiments.plus.trials import Scores, Trial
from trust_jax.detection.chain import chain
from trust_jax.detection.info import Tracks
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.nms import MERGE_DUPLICATES, NMS
from trust_jax.detection.plus.rescoring import PLUS_RESCORING, History
from trust_jax.evaluation.bootstrap import paired_interval
from trust_jax.evaluation.report import markdown
from trust_jax.filters.arrays import select, to_simplex
from trust_jax.filters.running import RunningMean
from trust_jax.runs.results import BoxTable
from trust_jax.types import Adapter, Detections

_WHOLE = "trust_plus"
_FAINT = 1e-4  # The weight of a memory that counts only while a track has no box.


def _replacing(old: Layer, *new: Layer, settings_from: str = _WHOLE) -> Adapter:
    """trust_plus with `new` in place of `old`. Settings that it lacks are `settings_from`'s."""
    layers = tuple(
        layer for own in METHODS[_WHOLE].layers for layer in (new if own == old else (own,))
    )
    return chain(*layers, **{**METHODS[settings_from].settings, **METHODS[_WHOLE].settings})


def _hindered(edit: Callable[[History, Context], tuple[History, Context]]) -> Adapter:
    """trust_plus with `edit` applied to what its last layer is given."""

    def step(history: History, found: Detections, context: Context) -> tuple[Any, ...]:
        history, context = edit(history, context)
        return PLUS_RESCORING.step(history, found, context)

    return _replacing(PLUS_RESCORING, PLUS_RESCORING._replace(step=step))


def _forget_scores(history: History, context: Context) -> tuple[History, Context]:
    weight = jnp.full_like(history.latest_logit, _FAINT)
    return history._replace(logit=RunningMean(weight * history.latest_logit, weight)), context


def _forget_classes(history: History, context: Context) -> tuple[History, Context]:
    return history._replace(votes=_FAINT * to_simplex(history.votes)), context


def _unfilter_boxes(history: History, context: Context) -> tuple[History, Context]:
    tracks = context[Tracks]
    tracks = tracks._replace(boxes=select(tracks.seen, tracks.trace.boxes, tracks.boxes))
    return history, dataclasses.replace(context, infos={**context.infos, Tracks: tracks})


def _behind(method: str) -> Adapter:
    return _replacing(NMS, *METHODS[method].layers, settings_from=method)


VARIANTS = {
    _WHOLE: make_adapter(_WHOLE),
    "No score history": _hindered(_forget_scores),
    "No disagreement penalty": make_adapter(_WHOLE, disagreement_penalty=0),
    "No coasting": make_adapter(_WHOLE, coast_seconds=0),
    "No class belief": _hindered(_forget_classes),
    "No runner-up boxes": make_adapter(_WHOLE, runner_up_weight=0),
    "No duplicate merging": _replacing(MERGE_DUPLICATES),
    "No filtered boxes": _hindered(_unfilter_boxes),
    "No camera motion": make_adapter(_WHOLE, camera_weight=0),
    "Enhanced BCA+ in front": _behind("enhanced_bca_plus"),
    "Global STAD in front": _behind("stad_vmf"),
}


def measure() -> study.Output:
    data = trials.load_data()
    jolted = (altered.jolted(video, seed) for seed, video in enumerate(data.videos))
    changes = {
        **_changes(map(Trial.of, data.videos), VARIANTS, ""),
        **_changes(jolted, ["No camera motion"], ", with jolts"),
        **_changes(
            altered.mimicked(data.videos), ["No duplicate merging"], ", Grounding DINO-like"
        ),
    }
    table = markdown(
        ["Change", "mAP@0.5", "mAP@[.5:.95]", "HOTA", "Label flips"],
        [
            [name, c["gain"].map50, c["gain"].map, c["hota"], f"{c['flips']:+d}"]
            for name, c in changes.items()
        ],
    )
    intro = f"Each row is the change from trust_plus on the same data. {data.describe()}"
    figure = trials.plot_intervals(
        "Ablation", "Change in mAP@0.5", {name: c["gain"].map50 for name, c in changes.items()}
    )
    return study.Output(f"# Ablation\n\n{intro}\n\n{table}", {"changes": changes}, figure)


def _changes(videos: Iterable[Trial], names: Iterable[str], suffix: str) -> dict[str, Any]:
    adapters = {name: VARIANTS[name] for name in (_WHOLE, *names)}
    hota: Mapping[str, list[float]] = collections.defaultdict(list)
    flips: collections.Counter[str] = collections.Counter()

    def runs(video: Trial) -> dict[str, BoxTable]:
        found = {name: video.predict(adapter) for name, adapter in adapters.items()}
        labels = video.scorer.alignment.labels
        for name, predictions in found.items():
            hota[name].append(video.tracking(predictions)[0])
            flips[name] += steadiness.count_flips(labels, predictions, video.threshold).flips
        return found

    scores = Scores.of(videos, runs)
    return {
        name + suffix: {
            "gain": scores.gain(name, _WHOLE),
            "hota": paired_interval(np.subtract(hota[name], hota[_WHOLE]), scores.clips),
            "flips": flips[name] - flips[_WHOLE],
            "per_video": scores.points(name) - scores.points(_WHOLE),
        }
        for name in adapters
        if name != _WHOLE
    }


if __name__ == "__main__":
    study.run("ablation", measure)
