"""trust_plus's gain over vanilla in mAP, F1 and recall: on other scores and frame rates too.

python -m experiments.plus.detection --data=DATA
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy.special import expit, logit

from experiments.harness import Output
from experiments.mimic import RESCALINGS, mimic_grounding_dino
from experiments.plus import trials
from experiments.plus.trials import Trial
from trust_jax.data.recording.read import Recording
from trust_jax.evaluation.report import markdown
from trust_jax.runs.results import BoxTable


def measure() -> Output:
    videos = trials.load("Clips")
    sets: dict[str, Iterable[Trial]] = {
        "DETR": videos,
        "DETR, the library's constants": [x._replace(fit=None) for x in videos],
        "Grounding DINO-like": mimicked(videos),
        "YOLO-like": map(yolo_like, videos),
        **{f"DETR, {fps} a second": [x.thinned(fps) for x in videos] for fps in (5, 2, 1)},
    }
    rows, details = [], {}
    for name, altered in sets.items():
        per_video = [gains(video) for video in altered]
        details[name] = dict(zip((video.name for video in videos), per_video, strict=True))
        for method in per_video[0]:
            whole = np.array([each[method] for each in per_video])
            figures = *whole[:, :3].mean(axis=0), whole[:, 0].min()
            tracks, objects = whole[:, 3:].sum(axis=0)
            rows.append([name, method, *map("{:+.1f}".format, figures), tracks / objects])
    metrics = "mAP@0.5", "F1", "Recall"
    table = markdown(["Scores", "Method", *metrics, "Worst mAP", "Tracks per object found"], rows)
    return Output(f"# Gain over vanilla\n\n{table}", details, None)


def gains(video: Trial) -> dict[str, list[float]]:
    """For each pass: the gains in mAP@0.5, F1 and recall, then the tracks and objects found."""
    baseline = np.array([*points(video, video.boxes("vanilla"))[:3], 0, 0])
    passes = video.causal_and_offline()
    return {name: (points(video, found) - baseline).tolist() for name, found in passes.items()}


def points(video: Trial, found: BoxTable) -> list[float]:
    shown = video.shown(found)
    f1, recall = 2 * shown.hits / (shown.boxes + shown.true_boxes), shown.hits / shown.true_boxes
    return [video.map50(found), 100 * f1, 100 * recall, shown.found_tracks, shown.found_objects]


def yolo_like(video: Trial) -> Trial:
    """Spreads DETR's scores over 0 to 0.93, in the same order. The scale is left to be guessed."""
    given = video.recording
    frames = next(given.chunks(len(given)))
    recording = Recording.from_arrays(
        boxes=frames.boxes,
        scores=0.93 * expit(0.6 * logit(np.minimum(frames.scores, 1 - 1e-6)) - 1),
        class_probs=frames.class_probs,
        features=frames.features,
        class_embeddings=given.class_embeddings,
        class_names=given.spec.class_names,
        image_size=given.image_sizes[0],
        fps=given.fps,
    )
    return video._replace(recording=recording)


def mimicked(videos: Sequence[Trial]) -> Iterator[Trial]:
    for video, rescaling in zip(videos, itertools.cycle(RESCALINGS)):
        yield video._replace(recording=mimic_grounding_dino(video.recording, rescaling))


if __name__ == "__main__":
    trials.main("detection", measure)
