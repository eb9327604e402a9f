"""The images and labels that `segment` runs on, checked before anything is written."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trust_jax.data.images import IMAGE_SUFFIXES, ToneMap, read_image
from trust_jax.data.inputs import Fingerprint
from trust_jax.data.masks import LabelScheme, Mask, label_files, list_samples, read_mask
from trust_jax.data.video.read import open_video
from trust_jax.errors import InputError
from trust_jax.iterators import progress
from trust_jax.types import Image

logger = logging.getLogger(__name__)


class LabelledImage(NamedTuple):
    """`time` is in seconds, and 0 for stills."""

    name: str
    time: float
    image: Image
    labels: Mask | None


def open_images(path: Path, labels: Path | None, limit: int | None) -> Stills | VideoFrames:
    """Lists at most `limit` images of a folder, an image or a video."""
    is_still = path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES
    return (Stills if is_still else VideoFrames)(path, labels, limit)


class Stills:
    """Images that are named after their files."""

    fps = None

    def __init__(self, path: Path, labels: Path | None, limit: int | None) -> None:
        samples = list_samples(path, labels)
        self._samples = samples[:limit]
        self.total, self.names = len(self._samples), [sample.name for sample in self._samples]
        self.label_files = [sample.labels for sample in samples if sample.labels]
        self.fingerprint = Fingerprint([sample.image for sample in samples], is_sequence=True)
        missing = [sample.image for sample in self._samples if not sample.labels]
        if labels and len(missing) == self.total:
            raise InputError(f"None of the first {self.total} images has labels in {labels}.")
        if labels and missing:
            message = "%d of %d images have no labels and will not be scored, such as %s."
            logger.warning(message, len(missing), self.total, missing[0])

    def check(self, scheme: LabelScheme) -> None:
        for _ in progress(self.read(scheme), self.total, "Checking", unit="image"):
            pass

    def read(self, scheme: LabelScheme, start: int = 0) -> Iterator[LabelledImage]:
        tone_map = ToneMap()  # It follows the sequence, so it sees the images before `start` too.
        for sample in self._samples[:start]:
            read_image(sample.image, tone_map)
        for sample in self._samples[start:]:
            yield LabelledImage(sample.name, 0.0, *sample.read(scheme, tone_map))


class VideoFrames:
    """A video's images, named by their number from 0. So are their label files."""

    def __init__(self, path: Path, labels: Path | None, limit: int | None) -> None:
        video = open_video(path)
        self._path, self._limit, self._shape = path, limit, next(video.frames)[1].shape[:2]
        self.fps, self.fingerprint = video.fps, Fingerprint.of(path)
        self.total = min(filter(None, (video.num_frames, limit)), default=None)
        self.names = [f"{index:06d}" for index in range(self.total or 1)]
        self._labels: dict[int, Path] = {}
        for stem, file in (label_files(labels) if labels else {}).items():
            if stem.isdecimal() and self._labels.setdefault(int(stem), file) != file:
                raise InputError(f"{file} and {self._labels[int(stem)]} label the same frame.")
        self.label_files = list(self._labels.values())
        if video.num_frames in self._labels and 0 not in self._labels:
            raise InputError(
                f"{self._labels[video.num_frames]} is past the last frame: frames count from 0."
            )
        if labels and not any(limit is None or frame < limit for frame in self._labels):
            raise InputError(
                f"No frame has labels in {labels}: expected frame numbers, such as 000000.png."
            )

    def check(self, scheme: LabelScheme) -> None:
        for file in self._labels.values():
            read_mask(file, scheme, self._shape)

    def read(self, scheme: LabelScheme, start: int = 0) -> Iterator[LabelledImage]:
        frames = enumerate(open_video(self._path).frames)
        for index, (time, image) in itertools.islice(frames, start, self._limit):
            file = self._labels.get(index)
            labels = read_mask(file, scheme, image.shape[:2]) if file else None
            yield LabelledImage(f"{index:06d}", time, image, labels)
