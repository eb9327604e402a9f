"""What each part of trust_plus earns, and whether the paper's global layers would add to it.

python -m experiments.plus.ablation --data=CLIPS
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from experiments import study
from experiments.plus import altered, steadiness, trials
from experiments.plus.trials import Scores, Trial
from trust_jax.detection import compose
from trust_jax.detection.compose import Layer
from trust_jax.detection.duplicates import MERGE_DUPLICATES, NMS
from trust_jax.detection.evidence import EVIDENCE, Evidence
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.scene import Scene
from trust_jax.detection.settings import settings_of
from trust_jax.evaluation.bootstrap import paired_interval
from trust_jax.evaluation.predictions import Predictions
from trust_jax.evaluation.report import markdown
from trust_jax.filters.arrays import select, to_simplex
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.filters.running import RunningMean
from trust_jax.types import Adapter, DetectorSpec

_WHOLE = "trust_plus"
_FAINT = 1e-4  # The weight of a memory that counts only while a track has no box.


def _replacing(old: Layer, *new: Layer, settings_from: str = _WHOLE) -> Adapter:
    """trust_plus with `new` in place of `old`. Settings that it lacks are `settings_from`'s."""
    layers = tuple(
        layer for own in METHODS[_WHOLE].layers for layer in (new if own == old else (own,))
    )

    def init(spec: DetectorSpec) -> compose.MethodState:
        others, own = (settings_of(make_adapter(n).init(spec)) for n in (settings_from, _WHOLE))
        return compose.init(layers, spec, others | own)

    return Adapter(init, compose.chain(layers))


def _hindered(edit: Callable[[Evidence, Scene], tuple[Evidence, Scene]]) -> Adapter:
    """trust_plus with `edit` applied to what its last layer is given."""

    def step(state: Evidence, scene: Scene, *settings: Any) -> tuple[Evidence, Scene]:
        return EVIDENCE.step(*edit(state, scene), *settings)

    return _replacing(EVIDENCE, EVIDENCE._replace(step=step))


def _forget_scores(state: Evidence, scene: Scene) -> tuple[Evidence, Scene]:
    weight = jnp.full_like(state.latest_logit, _FAINT)
    return state._replace(logit=RunningMean(weight * state.latest_logit, weight)), scene


def _forget_classes(state: Evidence, scene: Scene) -> tuple[Evidence, Scene]:
    return state._replace(votes=_FAINT * to_simplex(state.votes)), scene


def _unfilter_boxes(state: Evidence, scene: Scene) -> tuple[Evidence, Scene]:
    assert scene.matches is not None and scene.placement is not None
    seen = scene.matched_queries != UNMATCHED
    boxes = select(seen, scene.matches.trace.boxes, scene.placement.boxes)
    return state, scene._replace(placement=scene.placement._replace(boxes=boxes))


def _behind(method: str) -> Adapter:
    return _replacing(NMS, *METHODS[method].layers, settings_from=method)


VARIANTS = {
    _WHOLE: make_adapter(_WHOLE),
    "No score history": _hindered(_forget_scores),
    "No agreement doubt": make_adapter(_WHOLE, disagreement_penalty=0),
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

    def runs(video: Trial) -> dict[str, Predictions]:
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
