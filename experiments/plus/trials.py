"""What the scripts share: labelled recordings, their fixed split, and altered copies of them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags

from experiments.harness import Output, run_program
from experiments.plus.constants import Fit, fitted_on
from trust_jax import Adapter, make_adapter, run, smooth
from trust_jax.data import npz
from trust_jax.data.dataset import labelled_recordings
from trust_jax.data.labels.table import Labels
from trust_jax.data.recording.read import Recording
from trust_jax.data.storage import check_writable
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Scorer
from trust_jax.evaluation.tracking import ShownCounts, count_shown
from trust_jax.runs.results import BoxTable

SETS = {
    "MOT17": ("benchmarks/mot17", "benchmarks/mot17", 0),
    "DanceTrack": ("benchmarks/dancetrack", "benchmarks/dancetrack", 0),
    "KITTI": ("benchmarks/kitti", "benchmarks/kitti/label_02", 1),
    "Clips": ("recordings", "clips", 0),
}
"""Each set's recordings and labels. By name, every second clip from this one is the first half."""

BENCHMARKS = ("MOT17", "DanceTrack", "KITTI")


class Trial(NamedTuple):
    """A labelled recording.

    Attributes:
        held_out: Whether it is in the second half, on which no constant of the pixels was chosen.
        fit: The constants that trust_plus runs with. By default they are the library's.
    """

    name: str
    held_out: bool
    recording: Recording
    labels: Labels
    fit: Fit | None = None

    @property
    def threshold(self) -> float:
        """The score from which boxes are shown by default."""
        return self.recording.spec.score_scale.confident

    @property
    def alignment(self) -> Alignment:
        return Alignment(self.labels, self.recording.spec.class_names, len(self.recording))

    def adapter(self, method: str = "trust_plus", **settings: Any) -> Adapter:
        if self.fit and method == "trust_plus":
            return self.fit.adapter(**settings)
        return make_adapter(method, **settings)

    def smoothed(self, found: Any) -> BoxTable:
        with (self.fit or Fit()).for_smoothing():
            return self._table(smooth(found))

    def boxes(self, method: str = "trust_plus", **settings: Any) -> BoxTable:
        return self._table(run(self.adapter(method, **settings), self.recording)[1])

    def causal_and_offline(self) -> dict[str, BoxTable]:
        found = run(self.adapter(), self.recording)[1]
        return {"trust_plus": self._table(found), "trust_plus, offline": self.smoothed(found)}

    def _table(self, found: Any) -> BoxTable:
        return BoxTable.from_detections(found, self.recording.spec.class_names)

    def shown(self, found: BoxTable) -> ShownCounts:
        """The counts at the default threshold, summed over classes."""
        counts = count_shown(self.alignment, found, self.threshold)
        return ShownCounts._make(np.sum(list(counts.values()), axis=0))

    def map50(self, found: BoxTable) -> float:
        return Scorer(self.alignment).precision(found).map50

    def thinned(self, fps: float) -> Trial:
        """Drops frames to come near `fps`, as a slower camera would."""
        stride = max(round(self.recording.fps / fps), 1)
        kept = self.labels.select(self.labels.frames % stride == 0)
        labels = dataclasses.replace(kept, frames=kept.frames // stride, frame=kept.frame // stride)
        return self._replace(recording=self.recording[::stride], labels=labels)

    def without_features(self) -> Trial:
        """trust_plus reads none, and they are most of a recording."""
        rows, spec = self.recording.rows, dataclasses.replace(self.recording.spec, feature_dim=0)
        rows = {**rows, "features": np.zeros((len(self.recording), spec.num_queries, 0), "f4")}
        empty = self.recording.class_embeddings[:, :0]
        changed = dataclasses.replace(self.recording, rows=rows, spec=spec, class_embeddings=empty)
        return self._replace(recording=changed)

    def padded(self, queries: int) -> Trial:
        widths = [(0, 0), (0, queries - self.recording.spec.num_queries), (0, 0)]
        rows = {name: npz.whole(each) for name, each in self.recording.rows.items()}
        rows = {name: np.pad(each, widths[: each.ndim]) for name, each in rows.items()}
        spec = dataclasses.replace(self.recording.spec, num_queries=queries)
        return self._replace(recording=dataclasses.replace(self.recording, rows=rows, spec=spec))


def load(name: str) -> list[Trial]:
    """Returns one of `SETS`, each video with the constants that were fitted on the other half.

    Every recording gets as many queries, so that the set compiles once.
    """
    root, (recordings, labels, first) = Path(flags.FLAGS.data).expanduser(), SETS[name]
    videos = labelled_recordings([root / recordings], root / labels)
    first_half = sorted({video.clip for video in videos})[first::2]
    trials = [Trial(x.name, x.clip not in first_half, x.load(), x.labels) for x in videos]
    queries = max(trial.recording.spec.num_queries for trial in trials)
    return [
        trial.padded(queries)._replace(fit=fitted_on("first" if trial.held_out else "second"))
        for trial in trials
    ]


def main(name: str, measure: Callable[[], Output]) -> None:
    flags.DEFINE_string("data", "../shared", "A folder with benchmarks/, clips/ and recordings/.")
    flags.DEFINE_string("out", "out/experiments", "The folder for the table and its JSON.")

    def write() -> None:
        check_writable(Path(flags.FLAGS.out))
        measure().write(Path(flags.FLAGS.out, name))

    run_program(name, write)
