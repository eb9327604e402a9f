"""How good an exported training set's labels are, beside the detector's own at its best threshold.

python -m experiments.label_quality --data=DATA
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from experiments.harness import Output
from experiments.plus import trials
from experiments.plus.trials import Trial
from trust_jax.evaluation.bootstrap import paired_interval
from trust_jax.evaluation.report import markdown
from trust_jax.evaluation.tracking import count_shown
from trust_jax.evaluation.training_set import inside
from trust_jax.runs.results import BoxTable

THRESHOLDS = [*np.arange(0.05, 0.91, 0.05).round(2).tolist(), 0.93, 0.95, 0.97, 0.99]

Counts = Float[np.ndarray, "*any 3"]
"""Hits, boxes and labelled boxes."""


def measure() -> Output:
    return compare(trials.load("Clips"))


def compare(videos: Sequence[Trial]) -> Output:
    """The detector's threshold is chosen on the very videos that it is scored on."""
    videos = list(map(with_clipped_labels, videos))
    raw = np.array([counts(x, x.boxes("vanilla"), THRESHOLDS) for x in videos])
    ours: dict[str, list[Counts]] = {}
    for video in videos:
        for name, found in video.causal_and_offline().items():
            ours.setdefault(name, []).extend(counts(video, found, [video.threshold]))

    by_threshold = figures(raw)
    best = by_threshold[..., 2].mean(axis=0).argmax()
    baseline = by_threshold[:, best]
    rows = [[f"Detector at {THRESHOLDS[best]}", *baseline.mean(axis=0), ""]]
    clips = [video.name.partition(".")[0] for video in videos]
    hindsight = by_threshold[range(len(videos)), by_threshold[..., 2].argmax(axis=1)]
    others = {name: figures(np.array(each)) for name, each in ours.items()}
    for name, each in {"Detector at each video's best": hindsight, **others}.items():
        gain = paired_interval(each[:, 2] - baseline[:, 2], clips)
        rows.append([name, *each.mean(axis=0), str(gain)])
    table = markdown(["Labels", "Precision", "Recall", "F1", "Gain in F1 [95%]"], rows)
    details = {"videos": [x.name for x in videos], "thresholds": THRESHOLDS, "detector": raw}
    counted = {name: np.array(each) for name, each in ours.items()}
    return Output(f"# Label quality\n\n{table}", details | counted, None)


def with_clipped_labels(video: Trial) -> Trial:
    """Some data sets label an object's whole extent, which a training set cannot hold."""
    box, _ = inside(video.labels.box, video.recording.image_sizes[0])
    return video._replace(labels=dataclasses.replace(video.labels, box=box))


def counts(video: Trial, found: BoxTable, thresholds: Sequence[float]) -> Counts:
    """Scores the boxes that `export` would write, at each threshold."""
    box, is_kept = inside(found.box, video.recording.image_sizes[0])
    exported, alignment = dataclasses.replace(found, box=box).select(is_kept), video.alignment
    by_class = (count_shown(alignment, exported, each).values() for each in thresholds)
    return np.array([np.sum([(x.hits, x.boxes, x.true_boxes) for x in c], 0) for c in by_class])


def figures(counted: Counts) -> Float[np.ndarray, "*any 3"]:
    """Returns precision, recall and F1 in percent."""
    hits, boxes, true_boxes = np.moveaxis(counted, -1, 0)
    shares = hits / np.maximum(boxes, 1), hits / true_boxes, 2 * hits / (boxes + true_boxes)
    return 100 * np.stack(shares, axis=-1)


if __name__ == "__main__":
    trials.main("label_quality", measure)
