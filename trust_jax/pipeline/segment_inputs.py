"""The pictures and labels that `segment` runs on, checked before anything is written."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trust_jax.data.images import IMAGE_SUFFIXES
from trust_jax.data.masks import LabelScheme, Mask, label_files, list_samples, read_mask
from trust_jax.data.video import open_video
from trust_jax.errors import InputError
from trust_jax.models.segmenter import SegmenterSpec
from trust_jax.pipeline.progress import progress
from trust_jax.types import Image

logger = logging.getLogger(__name__)


class Picture(NamedTuple):
    """`time` is in seconds, and 0 for stills."""

    name: str
    time: float
    image: Image
    labels: Mask | None


def label_scheme(spec: SegmenterSpec) -> LabelScheme:
    return LabelScheme(len(spec.class_names), spec.void_id, spec.zero_is_void)


def open_pictures(path: Path, labels: Path | None, limit: int | None) -> "Stills | Frames":
    """Lists at most `limit` pictures of a folder, an image or a video."""
    is_still = path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES
    return (Stills if is_still else Frames)(path, labels, limit)


class Stills:
    """Pictures named after their files."""

    fps = None

    def __init__(self, path: Path, labels: Path | None, limit: int | None) -> None:
        self._samples = list_samples(path, labels)[:limit]
        self.total = len(self._samples)
        missing = [sample.image for sample in self._samples if not sample.labels]
        if labels and len(missing) == self.total:
            raise InputError(f"None of the first {self.total} images has labels in {labels}.")
        if labels and missing:
            message = "%d of %d images have no labels and will not be scored, such as %s."
            logger.warning(message, len(missing), self.total, missing[0])

    def check(self, scheme: LabelScheme) -> None:
        for _ in progress(self.read(scheme), self.total, "Checking", unit="image"):
            pass

    def read(self, scheme: LabelScheme) -> Iterator[Picture]:
        return (Picture(sample.name, 0.0, *sample.read(scheme)) for sample in self._samples)


class Frames:
    """A video's pictures, named by their number from 0. So are their label files."""

    def __init__(self, path: Path, labels: Path | None, limit: int | None) -> None:
        video = open_video(path)
        first = next(video.frames)
        self._shape = first[1].shape[:2]
        self._frames = itertools.islice(itertools.chain([first], video.frames), limit)
        self.fps = video.fps
        self.total = min(filter(None, (video.num_frames, limit)), default=None)
        self._labels: dict[int, Path] = {}
        for stem, file in (label_files(labels) if labels else {}).items():
            if stem.isdecimal() and self._labels.setdefault(int(stem), file) != file:
                raise InputError(f"{file} and {self._labels[int(stem)]} label the same frame.")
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

    def read(self, scheme: LabelScheme) -> Iterator[Picture]:
        for index, (time, image) in enumerate(self._frames):
            file = self._labels.get(index)
            labels = read_mask(file, scheme, image.shape[:2]) if file else None
            yield Picture(f"{index:06d}", time, image, labels)
