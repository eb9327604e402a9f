"""What the scripts share: labelled recordings ready to be scored, gains, and held-out choices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from jaxtyping import Bool, Float, Int
from matplotlib.figure import Figure

from experiments import study
from trust_jax.data.dataset import LabelledRecording
from trust_jax.data.labels.table import Labels
from trust_jax.data.recording.read import Recording
from trust_jax.detection import replay
from trust_jax.detection.methods import make_adapter
from trust_jax.detection.offline.window import smooth
from trust_jax.errors import InputError
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Precision, Scorer
from trust_jax.evaluation.bootstrap import Interval, paired_interval
from trust_jax.evaluation.report import markdown
from trust_jax.evaluation.tracking import count_tracks, pooled_tracking
from trust_jax.runs.results import BoxTable
from trust_jax.types import Adapter, Detections

Ranges = Mapping[str, tuple[float, float]]

FITTED: Ranges = {
    "nms_iou": (0.5, 0.7),
    "min_affinity": (0.2, 0.36),
    "strength_sharpness": (0.2, 0.8),
    "history_seconds": (0.25, 0.7),
    "disagreement_penalty": (1.0, 3.0),
}
"""The settings of trust_plus that searches vary."""

NMS_CHOICES = {
    "no NMS": {"duplicate_weight": 1.0},
    **{f"NMS at {iou}": {"nms_iou": iou, "duplicate_weight": 0.0} for iou in (0.5, 0.6, 0.7, 0.8)},
}


class Trial(NamedTuple):
    """A recording, and the scorer of its labels."""

    name: str
    clip: str
    recording: Recording
    scorer: Scorer

    @classmethod
    def of(
        cls,
        video: LabelledRecording,
        recording: Recording | None = None,
        labels: Labels | None = None,
    ) -> "Trial":
        """Prepares `video`, or an altered `recording` and `labels` of it."""
        recording = recording or video.load()
        names = recording.spec.class_names
        alignment = Alignment(labels or video.labels, names, len(recording))
        return cls(video.name, video.clip, recording, Scorer(alignment))

    @property
    def threshold(self) -> float:
        """The score from which boxes are shown by default."""
        return self.recording.spec.score_scale.confident

    def replay(self, adapter: Adapter) -> Detections:
        return replay.run(adapter, self.recording)[1]

    def collect(self, detections: Detections) -> BoxTable:
        return BoxTable.from_detections(detections, self.recording.spec.class_names)

    def predict(self, adapter: Adapter) -> BoxTable:
        return self.collect(self.replay(adapter))

    def causal_and_offline(self) -> dict[str, BoxTable]:
        """Runs trust_plus at its defaults."""
        detections = self.replay(make_adapter("trust_plus"))
        return {
            "trust_plus": self.collect(detections),
            "trust_plus, offline": self.collect(smooth(detections)),
        }

    def raw(self) -> BoxTable:
        """The detector's own boxes."""
        return self.predict(make_adapter("vanilla", **NMS_CHOICES["no NMS"]))

    def tracking(self, found: BoxTable, threshold: float | None = None) -> tuple[float, ...]:
        """HOTA, IDF1 and identity switches."""
        counts = count_tracks(self.scorer.alignment, found, threshold or self.threshold)
        return pooled_tracking([counts])[:3]


class Gain(NamedTuple):
    """Points over a baseline: the mean over recordings, and the recording that gains least."""

    map50: Interval
    map: Interval
    worst: float
    worst_name: str


class Scores(NamedTuple):
    """Each method's precision on each recording of a set."""

    names: list[str]
    clips: list[str]
    methods: dict[str, list[Precision]]

    @classmethod
    def of(
        cls, trials: Iterable[Trial], runs: Callable[[Trial], Mapping[str, BoxTable]]
    ) -> "Scores":
        """Scores the named `runs` of each trial. Only one trial is held at a time."""
        scores = cls([], [], {})
        for trial in trials:
            scores.names.append(trial.name)
            scores.clips.append(trial.clip)
            for method, predictions in runs(trial).items():
                scores.methods.setdefault(method, []).append(trial.scorer.precision(predictions))
        return scores

    def points(self, method: str) -> Float[np.ndarray, "videos metrics"]:
        """mAP@0.5 and mAP@[.5:.95]."""
        return np.array([precision[:2] for precision in self.methods[method]])

    def best(self, methods: Iterable[str]) -> str:
        return max(methods, key=lambda method: self.points(method)[:, 0].mean())

    def gain(self, method: str, baseline: str) -> Gain:
        return self.summarise(self.points(method) - self.points(baseline))

    def summarise(self, differences: Float[np.ndarray, "videos metrics"]) -> Gain:
        map50, strict = (paired_interval(column, self.clips) for column in differences.T)
        worst = differences[:, 0].argmin()
        return Gain(map50, strict, float(differences[worst, 0]), self.names[worst])


def load_data() -> study.Data:
    """Returns the videos of --data, which must be enough for intervals and held-out choices."""
    if flags.FLAGS.class_map:
        raise InputError("--class_map is not supported here. Record with the labels' class names.")
    data = study.load_data()
    if len({video.clip for video in data.videos}) < 2:
        raise InputError("This takes at least two clips. Choose others with --data or --videos.")
    return data


def rows_by_frame(
    found: BoxTable, chosen: Bool[np.ndarray, " boxes"]
) -> list[Int[np.ndarray, " rows"]]:
    rows = np.flatnonzero(chosen)
    return np.split(rows, np.searchsorted(found.frame[rows], np.arange(1, found.num_frames)))


def candidates(ranges: Ranges, count: int) -> list[dict[str, Any]]:
    """The defaults, then seeded uniform draws. A range of integers gives integers."""
    rng = np.random.default_rng(0)

    def draw(low: float, high: float) -> float:
        if isinstance(low, int):
            return int(rng.integers(low, int(high), endpoint=True))
        return round(rng.uniform(low, high), 3)

    draws = [{name: draw(*bounds) for name, bounds in ranges.items()} for _ in range(count - 1)]
    return [{}, *draws]


def held_out_choices(
    scores: Float[np.ndarray, "candidates videos"], clips: Sequence[str]
) -> Int[np.ndarray, " videos"]:
    """For each recording, the candidate with the best mean on the recordings of other clips."""
    return np.array([scores[:, np.array(clips) != clip].mean(axis=1).argmax() for clip in clips])


def gain_table(title: str, gains: Mapping[str, Gain]) -> str:
    return markdown(
        [title, "mAP@0.5", "mAP@[.5:.95]", "Worst recording"],
        [[name, g.map50, g.map, f"{g.worst:+.2f} {g.worst_name}"] for name, g in gains.items()],
    )


def plot_intervals(title: str, unit: str, intervals: Mapping[str, Interval]) -> Figure:
    figure = Figure(figsize=(10, 1.5 + 0.28 * len(intervals)), layout="constrained")
    axes = figure.subplots()
    mean, low, high = np.array(list(intervals.values())).T
    axes.barh(list(intervals), mean, xerr=np.abs([mean - low, high - mean]))
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set(xlabel=f"{unit}, with 95% intervals over clips", ymargin=0.02)
    axes.invert_yaxis()
    figure.suptitle(title)
    return figure
