"""Harder versions of a labelled recording: other scores, fewer frames, a shaky camera."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from experiments.mimic import RESCALINGS, mimic_grounding_dino
from experiments.plus.trials import Trial
from trust_jax.data import npz
from trust_jax.data.dataset import LabelledRecording

_JOLTS_PER_SECOND = 1.0
_JOLT, _SHAKE = 0.08, 0.01  # Ranges, as shares of the picture's width.


def mimicked(videos: Sequence[LabelledRecording]) -> Iterator[Trial]:
    """Yields each video with Grounding DINO-like outputs, taking the rescalings in turn."""
    for video, rescaling in zip(videos, itertools.cycle(RESCALINGS)):
        yield Trial.of(video, mimic_grounding_dino(video.load(), rescaling))


def thinned(video: LabelledRecording, stride: int) -> Trial:
    """Keeps frames 0, `stride`, ... only, as a slower camera would."""
    recording = video.load()
    recording = dataclasses.replace(
        recording,
        fps=recording.fps / stride,
        times=recording.times[::stride],
        observed=recording.observed[::stride],
        image_sizes=recording.image_sizes[::stride],
        rows={name: npz.whole(rows)[::stride] for name, rows in recording.rows.items()},
    )
    kept = video.labels.select(video.labels.frames % stride == 0)
    labels = dataclasses.replace(kept, frames=kept.frames // stride, frame=kept.frame // stride)
    return Trial.of(video, recording, labels)


def jolted(video: LabelledRecording, seed: int) -> Trial:
    """Moves boxes and labels alike: a shake in every frame, and now and then a lasting jump.

    The picture grows by the largest shift, so that nothing is pushed out of it.
    """
    recording, rng = video.load(), np.random.default_rng(seed)
    count, width = len(recording), recording.image_sizes[0, 0]
    jumps = np.cumsum(rng.random(count) < _JOLTS_PER_SECOND / recording.fps)
    shifts = rng.uniform(0, _JOLT, (count + 1, 2))[jumps] + rng.uniform(0, _SHAKE, (count, 2))
    shifts = np.tile(width * shifts, 2).astype(np.float32)
    recording = dataclasses.replace(
        recording,
        image_sizes=recording.image_sizes + shifts[:, :2].max(axis=0),
        rows={**recording.rows, "boxes": npz.whole(recording.rows["boxes"]) + shifts[:, None]},
    )
    kept = video.labels.select(video.labels.frames < count)
    return Trial.of(video, recording, dataclasses.replace(kept, box=kept.box + shifts[kept.frame]))
