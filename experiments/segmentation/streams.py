"""The streams that the experiments run on: the paper's data sets, or CamVid in their place."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from trust_jax.data.drift import apply_drift
from trust_jax.data.masks import LabelScheme, Mask, Sample, list_dataset, list_samples
from trust_jax.errors import InputError
from trust_jax.evaluation.mask_protocols import shuffled
from trust_jax.types import Image

WEATHER = ("fog", "night", "rain", "snow")
"""In the order of a continual round."""

_LEVEL = 0.5
_REPORTED_DAY_FRAMES = 120  # Of day_test. The scenes after them are kept for choosing settings.


class DriftedSample(NamedTuple):
    """A labelled image, and any synthetic drift with its seed."""

    sample: Sample
    drift: str | None = None
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class LabelledStream:
    """Yields (image, labels), as often as it is iterated."""

    frames: tuple[DriftedSample, ...]
    scheme: LabelScheme

    def __iter__(self) -> Iterator[tuple[Image, Mask]]:
        for sample, drift, seed in self.frames:
            image, labels = sample.read(self.scheme)
            if labels is None:
                raise InputError(f"{sample.image} has no labels.")
            if drift:
                image = apply_drift(image, drift, _LEVEL, np.random.default_rng(seed))
            yield image, labels

    def shortened(self, count: int | None) -> Self:
        """Keeps `count` evenly spaced frames, or all."""
        total = len(self.frames)
        count = min(count or total, total)
        kept = tuple(self.frames[index * total // count] for index in range(count))
        return dataclasses.replace(self, frames=kept)

    def shuffled(self, seed: int) -> Self:
        return dataclasses.replace(self, frames=tuple(shuffled(self.frames, seed)))


class Suite(NamedTuple):
    """Streams by their role.

    Attributes:
        weather: One for each of `WEATHER`: ACDC, or CamVid's daytime under synthetic drift.
        others: Foggy and Rainy Cityscapes, or CamVid's real dusk.
        clear: Cityscapes, or CamVid's daytime.
        tuning: For choosing settings. It shares no image with `weather` or `others`.
    """

    weather: dict[str, LabelledStream]
    others: dict[str, LabelledStream]
    clear: LabelledStream
    tuning: LabelledStream


def open_suite(root: Path, scheme: LabelScheme) -> Suite:
    """`root` holds CamVid's dusk/ and day_test/, or all the archives of the paper's data sets."""

    def stream(samples: list[Sample], *drifts: str) -> LabelledStream:
        """Several drifts take turns in equal blocks."""
        frames = (
            DriftedSample(
                sample, drifts[index * len(drifts) // len(samples)] if drifts else None, index
            )
            for index, sample in enumerate(samples)
        )
        return LabelledStream(tuple(frames), scheme)

    if (root / "dusk").is_dir():
        day, dusk = (
            list_samples(root / part / "images", root / part / "labels")
            for part in ("day_test", "dusk")
        )
        return Suite(
            weather={name: stream(day[:_REPORTED_DAY_FRAMES], name) for name in WEATHER},
            others={"dusk": stream(dusk)},
            clear=stream(day),
            tuning=stream(day[_REPORTED_DAY_FRAMES:], *WEATHER),
        )
    return Suite(
        weather={f"A-{name}": stream(list_dataset(f"acdc_{name}", root)) for name in WEATHER},
        others={
            f"CS-{name}": stream(list_dataset(f"cityscapes_{name}", root)).shuffled(0)
            for name in ("fog", "rain")
        },
        clear=stream(list_dataset("cityscapes", root)),
        tuning=stream([s for name in WEATHER for s in list_dataset(f"acdc_{name}", root, "val")]),
    )
