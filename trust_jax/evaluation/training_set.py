"""Turns runs and their footage into a training set: images, and the boxes that lie inside them."""

import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from trust_jax.data.formats.detections import ExportFrame
from trust_jax.data.inputs import find_videos
from trust_jax.data.labels import file_names
from trust_jax.data.storage import printable
from trust_jax.errors import InputError
from trust_jax.evaluation.pairing import Run
from trust_jax.iterators import prefetch, progress
from trust_jax.runs.footage import open_footage

if TYPE_CHECKING:
    from trust_jax.types import Image, Images

_JPEG_QUALITY = 95
_MIN_SIDE = 0.02
"""Pixels. A thinner box could be written with no area, which training code refuses."""
_NOT_IN_FILE_NAMES = re.compile(r'^\.|[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]')
_MAX_NAME_BYTES = 110
"""Of a video's name and of an image's, so that both fit in a file's 255."""


def find_footage(runs: Mapping[str, Run], video: str | None) -> tuple[list[Path], Iterator[Images]]:
    """Checks the footage of all `runs`. Returns its paths, and opens each run's in its turn."""
    given: Mapping[str, str | Path | None] = dict.fromkeys(runs, video)
    if video and len(runs) > 1:
        given = find_videos([Path(video).expanduser()])
        for name in sorted(runs.keys() - given.keys()):
            raise InputError(
                f"{video} holds no video called {name!r}. For several runs, give --video a folder "
                "with the footage of each, named after it."
            )
    first, *others = [functools.partial(open_footage, *runs[name], given[name]) for name in runs]
    path, opened = first()
    paths = [path, *(open_other()[0] for open_other in others)]  # Open decoders are large.
    return paths, itertools.chain([opened.frames], (reopen()[1].frames for reopen in others))


def with_images(
    frames: Iterable[ExportFrame], run: Run, images: Images, every: int
) -> Iterator[ExportFrame]:
    """Gives frames 0, `every`, ... their images, which another thread decodes meanwhile."""
    count = range(0, run.manifest.frames, every)[-1] + 1
    decoded = progress(itertools.islice(images, count), count, "Exporting")
    chosen = prefetch(itertools.islice(decoded, 0, None, every))
    for frame, (_, image) in zip(frames, chosen, strict=True):
        size = image.shape[1], image.shape[0]
        if all(frame.size) and frame.size != size:
            found, wanted = ("{}x{}".format(*each) for each in (size, frame.size))
            raise InputError(
                f"Frame {frame.number} of the footage is {found}, but in {run.folder} it is "
                f"{wanted}. Give --video the footage that the boxes were found in."
            )
        yield frame._replace(size=size, jpeg=_as_jpeg(image))


def clipped(frame: ExportFrame) -> ExportFrame:
    boxes = frame.boxes.copy()
    boxes["box"], is_kept = inside(boxes["box"], frame.size)
    return frame._replace(boxes=boxes[is_kept])


def inside(
    corners: Float[np.ndarray, "boxes 4"], size: ArrayLike
) -> tuple[Float[np.ndarray, "boxes 4"], Bool[np.ndarray, " boxes"]]:
    """Returns the boxes cut at the edges of an image of `size`, and which have anything left."""
    corners = corners.clip(0, np.tile(size, 2)) + 0  # -0 becomes 0.
    return corners, (corners[:, 2:] - corners[:, :2] >= _MIN_SIDE).all(axis=1)


def named(
    frames: Iterable[ExportFrame], video: str, *, is_alone: bool, are_copied: bool
) -> Iterator[ExportFrame]:
    """Names a video's frames VIDEO_NUMBER. A copied image keeps its stem, unless it is taken."""
    stems = FileNames()
    for frame in frames:
        if not frame.file_name:
            yield frame._replace(file_name=f"{video}_{frame.number:06d}.jpg")
        elif are_copied:
            stem = stems.take(file_names.stem(frame.file_name))
            yield frame._replace(file_name=f"{stem}.jpg" if is_alone else f"{video}_{stem}.jpg")
        else:  # The labels go with the original.
            yield frame._replace(file_name=printable(frame.file_name))


class FileNames:
    """Makes users' text into names that are visible and distinct on any file system."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, text: str) -> str:
        safe = _NOT_IN_FILE_NAMES.sub("_", text).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        names = itertools.chain([safe or "_"], (f"{safe}-{n}" for n in itertools.count(2)))
        name = next(name for name in names if name.casefold() not in self._taken)
        self._taken.add(name.casefold())
        return name


def _as_jpeg(image: Image) -> bytes:
    PIL.Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()
