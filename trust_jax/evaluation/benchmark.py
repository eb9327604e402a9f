"""Scores methods and settings on labelled recordings, over every device and host."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from trust_jax.data.dataset import LabelledRecording
from trust_jax.data.recording import Recording
from trust_jax.errors import InputError
from trust_jax.evaluation import hosts
from trust_jax.evaluation.batched import replay_many
from trust_jax.evaluation.precision import Matches, Scorer
from trust_jax.evaluation.predictions import Alignment, Predictions
from trust_jax.evaluation.report import VideoResult
from trust_jax.types import Adapter, DetectorSpec

METRICS = ("map50", "map")
"""The last axis of what `Benchmark.sweep` returns."""

_MAX_BATCH = 16
_KEPT_BYTES = 2**29


class Benchmark:
    """Labelled recordings, checked and prepared once for any number of replays.

    In a `jax.distributed` job every process makes the same calls, replays its share of the
    videos, and gets all the results.

    Attributes:
        videos: As given.
        specs: Each video's detector.
    """

    def __init__(
        self,
        videos: Sequence[LabelledRecording],
        class_map: Mapping[str, str] | None = None,
        *,
        lanes_per_device: int | None = None,
    ) -> None:
        self.videos = list(videos)
        self.specs: list[DetectorSpec] = []
        self._lanes_per_device = lanes_per_device
        self._scorers: list[Scorer] = []
        self._kept: dict[int, Recording] = {}  # So that small sets are decompressed only once.
        room = _KEPT_BYTES
        for index, video in enumerate(videos):
            recording = video.load()
            try:
                alignment = Alignment(
                    video.labels, recording.spec.class_names, len(recording), class_map
                )
            except InputError as error:
                raise InputError(f"{video.path}: {error}") from None
            self.specs.append(recording.spec)
            self._scorers.append(Scorer(alignment))
            if (size := sum(rows.nbytes for rows in recording.rows.values())) <= room:
                self._kept[index], room = recording, room - size

    def score(self, adapter: Adapter) -> list[VideoResult]:
        """Returns how one method's boxes fared in each video, ready to be pooled."""
        arrays = hosts.gather(
            {
                f"{index}/{position}/{field}": column
                for index, (predictions,) in self._replay([adapter])
                for position, matches in enumerate(
                    self._scorers[index].matches(predictions).values()
                )
                for field, column in matches._asdict().items()
            }
        )
        results = []
        for index, (video, scorer) in enumerate(zip(self.videos, self._scorers, strict=True)):
            matches = {
                name: Matches(*(arrays[f"{index}/{position}/{field}"] for field in Matches._fields))
                for position, name in enumerate(scorer.class_names)
            }
            results.append(VideoResult(video.name, video.clip, scorer.alignment.labels, matches))
        return results

    def sweep(self, adapters: Sequence[Adapter]) -> Float[np.ndarray, "settings videos metrics"]:
        """Returns `METRICS` for settings of one method that differ only in their numbers.

        The settings run in equal batches, so the sweep compiles once.
        """
        num_batches = -(-len(adapters) // _MAX_BATCH)
        size = -(-len(adapters) // num_batches)
        padded = [*adapters, *[adapters[-1]] * (num_batches * size - len(adapters))]
        batches = [self._sweep_batch(padded[i : i + size]) for i in range(0, len(padded), size)]
        return np.concatenate(batches)[: len(adapters)]

    def _sweep_batch(self, adapters: Sequence[Adapter]) -> np.ndarray:
        scores = hosts.gather(
            {
                str(index): np.array([self._scorers[index].precision(run)[:2] for run in runs])
                for index, runs in self._replay(adapters)
            }
        )
        return np.stack([scores[str(index)] for index in range(len(self.videos))], axis=1)

    def _replay(self, adapters: Sequence[Adapter]) -> Iterator[tuple[int, list[Predictions]]]:
        share = hosts.own_share(len(self.videos))
        recordings = (self._kept.get(index) or self.videos[index].load() for index in share)
        runs = replay_many(adapters, recordings, lanes_per_device=self._lanes_per_device)
        return ((share[position], predictions) for position, predictions in runs)
