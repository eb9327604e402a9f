"""Finds a command's inputs, and tells them apart by kind, by name and by content."""

import functools
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from trust_jax.data.images import IMAGE_SUFFIXES, list_files
from trust_jax.data.video.streams import DEFAULT_FPS, VIDEO_SUFFIXES, Input, Stream
from trust_jax.errors import InputError

_SAMPLES, _SAMPLE_BYTES = 64, 2**16

logger = logging.getLogger(__name__)


def files_among(inputs: Sequence[Input]) -> list[Path]:
    """Returns the inputs unless they are one stream. Inputs take turns, and streams cannot wait."""
    for given in inputs:
        if isinstance(given, Stream) and len(inputs) > 1:
            raise InputError(f"{given} is a stream, so it must be the only input.")
    return [given for given in inputs if isinstance(given, Path)]


def name_inputs(paths: Sequence[Path]) -> dict[str, Path]:
    """Names each input by its path from their common folder: a/x.mp4 and b/x.mp4 by a/x and b/x."""
    full = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links keep their names)
    root = os.path.commonpath([path.parent for path in full])
    relative = [path.relative_to(root) for path in full]
    stems = [r if p.is_dir() else r.with_suffix("") for p, r in zip(paths, relative, strict=True)]
    uses = Counter(stems)
    names = [r if uses[stem] > 1 else stem for r, stem in zip(relative, stems, strict=True)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} inputs would both be written as {name}. Give each once.")
    return {name.as_posix(): path for name, path in zip(names, paths, strict=True)}


def find_videos(paths: Sequence[Path]) -> dict[str, Path]:
    """Returns, by name, the videos and the folders of frames that `paths` are or hold."""
    searched = {path: _search(path) for path in paths}
    return (len(paths) == 1 and searched[paths[0]]) or _joined(name_inputs(paths), searched)


def _search(path: Path) -> dict[str, Path] | None:
    """Returns the videos inside `path` by name, or None if it is itself one."""
    if not path.is_dir():
        return None
    files = list_files(path, VIDEO_SUFFIXES)
    searched = {folder: _search(folder) for folder in sorted(path.glob("[!.]*/"))}
    inside = [*files, *(folder for folder in searched if searched[folder] != {})]
    found = _joined(name_inputs(inside), searched) if inside else {}
    if len(list_files(path, IMAGE_SUFFIXES)) <= len(files):  # So few are thumbnails.
        return found
    videos = {name: video for name, video in found.items() if video.is_file()}
    own = path.resolve().name
    return videos | {f"{own}-images" if own in videos else own: path} if videos else None


def _joined(
    named: dict[str, Path], searched: dict[Path, dict[str, Path] | None]
) -> dict[str, Path]:
    """A folder with just one video, as in NAME/img1 or NAME/video.mp4, gives it its own name."""
    found: dict[str, Path] = {}
    for name, path in named.items():
        inside = searched.get(path) or {"": path}
        found |= {f"{name}/{inner}" if len(inside) > 1 else name: v for inner, v in inside.items()}
    return found


def note_missing_times(path: Input, fps: float | None) -> None:
    """Warns that a folder's frame rate is a guess: motion and lifetimes are in seconds."""
    if fps is None and isinstance(path, Path) and path.is_dir():
        logger.warning("%s has no frame rate; assuming %g. Set it with --fps.", path, DEFAULT_FPS)


def frame_names(given: Input | None) -> tuple[str, ...] | None:
    """Returns the file name of each frame, if the input is an image or a folder of them."""
    if isinstance(given, Path) and given.is_dir():
        return tuple(file.name for file in list_files(given, IMAGE_SUFFIXES))
    is_image = isinstance(given, Path) and given.suffix.lower() in IMAGE_SUFFIXES
    return (given.name,) if isinstance(given, Path) and is_image else None


class Fingerprint:
    """Hashes an input's content, so that it is known again after a move.

    A video is only sampled, to be quick. Of a sequence of images it covers those that a run has
    seen, as "COUNT:HASH", so that the later ones may be repaired, removed or added.
    """

    def __init__(self, files: Sequence[Path], is_sequence: bool = False) -> None:
        self.files, self._is_sequence = files, is_sequence
        self._hashes = [""]  # Of the first 0, 1, 2, ... images.

    @classmethod
    def of(cls, given: Input | None) -> Fingerprint:
        """A stream has no files, and so no fingerprint."""
        if not isinstance(given, Path):
            return cls([])
        if given.is_dir():
            return cls(list_files(given, IMAGE_SUFFIXES), is_sequence=True)
        if not given.is_file():
            problem = "is not a regular file" if given.exists() else "does not exist"
            raise InputError(f"{given} {problem}.")
        return cls([given])

    def up_to(self, frames: int) -> str | None:
        """Returns the fingerprint of what the first `frames` frames are read from."""
        if not self._is_sequence:
            return self._sampled if self.files else None
        count = min(frames, len(self.files))
        for file in self.files[len(self._hashes) - 1 : count]:
            content = file.read_bytes() if file.exists() else b""  # A link may lead nowhere.
            self._hashes.append(hashlib.sha256(self._hashes[-1].encode() + content).hexdigest())
        return f"{count}:{self._hashes[count]}"

    def matches(self, stored: str) -> bool:
        """Returns whether this input gave the `stored` fingerprint. 0.2.0 sampled folders too."""
        return stored == (self.up_to(self._count(stored)) if ":" in stored else self._sampled)

    def has_grown(self, stored: str | None, limit: int | None) -> bool:
        """Returns whether images, within `limit`, have been added since `stored` was taken."""
        return self._count(stored) < len(self.files[:limit])

    def _count(self, stored: str | None) -> int:
        count, colon, _ = (stored or "").partition(":")
        return int(count) if colon and count.isdecimal() else len(self.files)

    @functools.cached_property
    def _sampled(self) -> str:
        sizes, count = [file.stat().st_size for file in self.files], len(self.files)
        digest = hashlib.sha256(str(sizes).encode())
        for file, size in list(zip(self.files, sizes, strict=True))[:: count // _SAMPLES + 1]:
            with file.open("rb") as content:
                # From the end, where an archive keeps its checksums.
                for end in range(size, 0, -max(size * count // _SAMPLES, _SAMPLE_BYTES)):
                    content.seek(max(end - _SAMPLE_BYTES, 0))
                    digest.update(content.read(_SAMPLE_BYTES))
        return digest.hexdigest()
