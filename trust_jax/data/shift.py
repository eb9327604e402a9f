"""The SHIFT data set (Sun et al., 2022), in each form that its download and devkit leave."""

import collections
import contextlib
import functools
import io
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

import h5py

from trust_jax.data.formats.registry import read_label_set
from trust_jax.data.images import IMAGE_SUFFIXES, read_image
from trust_jax.data.labels.table import Labels
from trust_jax.data.video.read import Video, read_video
from trust_jax.errors import InputError
from trust_jax.types import Image

CLASS_NAMES = ("pedestrian", "car", "truck", "bus", "motorcycle", "bicycle")
"""The paper's prompt."""

FPS = 10.0
LABELS = "det_2d.json"

_PAPER_SPLIT = Path("continuous/videos/1x/val/front")
_FORMS = [
    f"{stem}{suffix}"
    for stem in ("img", "img_decompressed")
    for suffix in (".tar", "", ".zip", ".hdf5")
]
"""The download comes first, since decompression encodes each frame again."""

_Reader = Callable[[str], bytes]
"""Returns one member of a folder or archive. Several threads may call it."""


class ShiftSequence(NamedTuple):
    """One sequence's labels, numbered as its frames are read, and a function that opens it."""

    labels: Labels
    open: Callable[[], Video]


def find_shift(root: Path) -> Path | None:
    """Returns the folder with det_2d.json: `root`, or the paper's split anywhere on its way."""
    parts = _PAPER_SPLIT.parts
    candidates = (root.joinpath(*parts[depth:]) for depth in reversed(range(len(parts) + 1)))
    return next((folder for folder in candidates if (folder / LABELS).is_file()), None)


def read_shift(folder: Path) -> dict[str, ShiftSequence]:
    """Returns every labelled sequence in `folder`, by name. No image is decoded yet."""
    store = next((folder / form for form in _FORMS if (folder / form).exists()), None)
    if store is None:
        raise InputError(f"{folder} has none of SHIFT's images ({', '.join(_FORMS)}).")
    with _reading(store):
        names, read = _index(store)
    members = collections.defaultdict(list)
    for member in map(PurePosixPath, sorted(names)):
        if member.suffix == ".mp4":
            members[member.stem].append(member)
        elif member.suffix in IMAGE_SUFFIXES and member.name.partition("_")[0].isdecimal():
            members[member.parent.name].append(member)

    sequences = {}
    for name, labels in read_label_set(folder / LABELS).items():
        if name not in members:
            raise InputError(f"{store} lacks sequence {name}. Is the download complete?")
        videos = [member for member in members[name] if member.suffix == ".mp4"][:1]
        if not videos:
            labels = labels.matching_files([member.name for member in members[name]])
        frames = functools.partial(_frames, store, read, videos or members[name])
        sequences[name] = ShiftSequence(
            labels, functools.partial(_open, frames, len(labels.frames))
        )
    return sequences


def _open(frames: Callable[[], Iterator[tuple[float, Image]]], length: int) -> Video:
    return Video(frames(), FPS, length)


def _frames(
    store: Path, read: _Reader, members: list[PurePosixPath]
) -> Iterator[tuple[float, Image]]:
    for member in members:
        with _reading(store):
            file = io.BytesIO(read(str(member)))
        file.name = str(store / member)  # For error messages.
        if member.suffix == ".mp4":
            yield from read_video(file, fps=FPS)
        else:
            yield int(member.name.partition("_")[0]) / FPS, read_image(file)


def _index(store: Path) -> tuple[list[str], _Reader]:
    """Returns the names of the files in a folder or archive, and a way to read them."""
    if store.is_dir():
        files = [*store.glob("*.mp4"), *store.glob("*/*")]
        names = [file.relative_to(store).as_posix() for file in files]
        return names, lambda name: (store / name).read_bytes()
    if store.suffix == ".zip":
        archive = zipfile.ZipFile(store)
        return archive.namelist(), archive.read
    if store.suffix == ".hdf5":
        groups = h5py.File(store, "r")
        names = [f"{sequence}/{name}" for sequence, group in groups.items() for name in group]
        return names, lambda name: groups[name][()].tobytes()

    with tarfile.open(store) as tar:
        entries = {str(PurePosixPath(entry.name)): entry for entry in tar if entry.isfile()}

    def read(name: str) -> bytes:
        with tarfile.open(store) as own_handle:  # A TarFile cannot be shared between threads.
            return cast(IO[bytes], own_handle.extractfile(entries[name])).read()

    return list(entries), read


@contextlib.contextmanager
def _reading(store: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"Cannot read {store} ({reason}). Is the download complete?") from None
