"""Scores methods and settings on labelled recordings, over every device and host."""

import collections
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Float

from trust_jax import hosts
from trust_jax.data.dataset import LabelledRecording, video_info_of
from trust_jax.data.recording.read import Recording
from trust_jax.detection.settings import settings_of
from trust_jax.errors import InputError
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Matches, Scorer
from trust_jax.evaluation.batched import replay_many
from trust_jax.evaluation.report import VideoResult
from trust_jax.evaluation.tracking import ShownCounts, count_shown, count_tracks, pooled_tracking
from trust_jax.runs.results import BoxTable
from trust_jax.types import Adapter, DetectorSpec, Origin

METRICS = ("map50", "map")
"""The last axis of what `Benchmark.sweep` returns by default. It can also give "f1" and "hota"."""

_MAX_BATCH = 16
_KEPT_BYTES = 2**29


class Benchmark:
    """Labelled recordings, checked and prepared once for any number of replays.

    In a `jax.distributed` job every process makes the same calls, replays its share of the
    videos, and gets all the results.

    Attributes:
        videos: As given.
        specs, origins: Each video's detector, and how it was run.
    """

    def __init__(
        self,
        videos: Sequence[LabelledRecording],
        class_map: Mapping[str, str] | None = None,
        *,
        lanes_per_device: int | None = None,
    ) -> None:
        if not videos:
            raise InputError("A benchmark needs at least one labelled recording.")
        self.videos = list(videos)
        self.specs: list[DetectorSpec] = []
        self.origins: list[Origin] = []
        self._lanes_per_device = lanes_per_device
        self._scorers: list[Scorer] = []
        self._kept: dict[int, Recording] = {}  # So that small sets are decompressed only once.
        room = _KEPT_BYTES
        for index, video in enumerate(videos):
            recording = video.load()
            try:
                alignment = Alignment(
                    video.labels,
                    recording.spec.class_names,
                    video_info_of(recording, video.path),
                    class_map,
                )
            except InputError as error:
                raise InputError(f"{video.path}: {error}") from None
            self.specs.append(recording.spec)
            self.origins.append(recording.origin)
            self._scorers.append(Scorer(alignment))
            if (size := sum(rows.nbytes for rows in recording.rows.values())) <= room:
                self._kept[index], room = recording, room - size

    def score(self, adapter: Adapter, threshold: float | None = None) -> list[VideoResult]:
        """Returns how one method's boxes fared in each video, ready to be pooled.

        Args:
            adapter: One of `make_adapter`'s, or your own.
            threshold: The score from which a box counts as shown. By default it is `detect`'s.
        """
        own: dict[str, np.ndarray] = {}
        for index, (predictions,) in self._replay([adapter]):
            scorer = self._scorers[index]
            lowest = _shown_from(adapter, self.specs[index]) if threshold is None else threshold
            shown = count_shown(scorer.alignment, predictions, lowest)
            for position, (name, matches) in enumerate(scorer.matches(predictions).items()):
                columns = {**matches._asdict(), "shown": np.array(shown[name], float)}
                own |= {f"{index}/{position}/{key}": column for key, column in columns.items()}
        arrays = hosts.gather(own)

        results = []
        for index, (video, scorer) in enumerate(zip(self.videos, self._scorers, strict=True)):
            keys = {name: f"{index}/{position}" for position, name in enumerate(scorer.class_names)}
            found = {
                name: Matches(*(arrays[f"{key}/{field}"] for field in Matches._fields))
                for name, key in keys.items()
            }
            shown = {name: ShownCounts(*arrays[f"{key}/shown"]) for name, key in keys.items()}
            labels = scorer.alignment.labels
            results.append(VideoResult(video.name, video.clip, labels, found, shown=shown))
        return results

    def sweep(
        self, adapters: Sequence[Adapter], metrics: Sequence[str] = METRICS
    ) -> Float[np.ndarray, "adapters videos metrics"]:
        """Returns `metrics` for any methods and settings, each at its own default threshold.

        Those that differ only in their numbers run in equal batches, and so compile once.
        """
        alike = collections.defaultdict(list)
        for position, adapter in enumerate(adapters):
            alike[_program(adapter, self.specs[0])].append(position)
        scores = np.empty((len(adapters), len(self.videos), len(metrics)))
        for positions in alike.values():
            num_batches = -(-len(positions) // _MAX_BATCH)
            padded = np.pad(positions, (0, -len(positions) % num_batches), mode="edge")
            for batch in np.split(padded, num_batches):
                chosen = [adapters[position] for position in batch.tolist()]
                scores[batch] = self._sweep_batch(chosen, metrics)
        return scores

    def _sweep_batch(self, adapters: Sequence[Adapter], metrics: Sequence[str]) -> np.ndarray:
        own = {}
        for index, runs in self._replay(adapters):
            thresholds = (_shown_from(adapter, self.specs[index]) for adapter in adapters)
            measure = functools.partial(_measured, self._scorers[index], metrics)
            own[str(index)] = np.array(list(map(measure, runs, thresholds, strict=True)))
        scores = hosts.gather(own)
        return np.stack([scores[str(index)] for index in range(len(self.videos))], axis=1)

    def _replay(self, adapters: Sequence[Adapter]) -> Iterator[tuple[int, list[BoxTable]]]:
        share = hosts.own_share(len(self.videos))
        recordings = (self._kept.get(index) or self.videos[index].load() for index in share)
        runs = replay_many(adapters, recordings, lanes_per_device=self._lanes_per_device)
        return ((share[position], predictions) for position, predictions in runs)


def _measured(
    scorer: Scorer, metrics: Sequence[str], run: BoxTable, threshold: float
) -> list[float]:
    """Computes only what is asked for, since scoring takes longer than replaying."""
    values = scorer.precision(run)._asdict() if set(metrics) & set(METRICS) else {}
    if "f1" in metrics:
        counts = count_shown(scorer.alignment, run, threshold).values()
        total = sum(each.boxes + each.true_boxes for each in counts)
        values["f1"] = 200 * sum(each.hits for each in counts) / total if total else np.nan
    if "hota" in metrics:
        if not scorer.alignment.labels.has_tracks:
            raise InputError("HOTA needs labels with track ids. Choose another metric, such as f1.")
        values["hota"] = pooled_tracking([count_tracks(scorer.alignment, run, threshold)]).hota
    return [values[name] for name in metrics]


def _program(adapter: Adapter, spec: DetectorSpec) -> Hashable:
    """Returns a key that adapters share when one compiled step serves them all."""
    leaves, structure = jax.tree.flatten(adapter.init(spec))
    return adapter.step, structure, tuple(map(jax.typeof, leaves))


def _shown_from(adapter: Adapter, spec: DetectorSpec) -> float:
    return settings_of(adapter.init(spec)).get("confident_score", spec.score_scale.confident)
