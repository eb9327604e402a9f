"""Tells inputs apart: by kind, by name and by content."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from trust_jax.data.images import IMAGE_SUFFIXES, list_files
from trust_jax.data.streams import Input, Stream
from trust_jax.data.video import DEFAULT_FPS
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


def note_missing_times(path: Input, fps: float | None) -> None:
    """Warns that a folder's frame rate is a guess: motion and lifetimes are in seconds."""
    if fps is None and isinstance(path, Path) and path.is_dir():
        logger.warning("%s has no frame rate; assuming %g. Set it with --fps.", path, DEFAULT_FPS)


def fingerprint(path: Input) -> str | None:
    """Hashes sizes and samples of the content, so that it is quick and survives a move."""
    if isinstance(path, Stream):
        return None
    if not (path.is_file() or path.is_dir()):
        raise InputError(
            f"{path} {'is not a regular file' if path.exists() else 'does not exist'}."
        )
    files = list_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]
    digest = hashlib.sha256(str([file.stat().st_size for file in files]).encode())
    for file in files[:: len(files) // _SAMPLES + 1]:
        size = file.stat().st_size
        with file.open("rb") as content:
            # From the end, where an archive keeps its checksums.
            for end in range(size, 0, -max(size * len(files) // _SAMPLES, _SAMPLE_BYTES)):
                content.seek(max(end - _SAMPLE_BYTES, 0))
                digest.update(content.read(_SAMPLE_BYTES))
    return digest.hexdigest()
