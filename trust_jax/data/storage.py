"""What every stored format shares: a version, and writes that survive a crash."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trust_jax.errors import InputError


def check_version(source: object, version: object, supported: int) -> None:
    """Refuses a stored format that this release cannot read."""
    if version != supported:
        raise InputError(
            f"{source} has format version {version!r}, and this release reads version "
            f"{supported}. If a newer release wrote it, upgrade trust-jax."
        )


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Opens a hidden file that takes the place of `path` once it is written and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            sync(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(file: IO[bytes]) -> None:
    """Waits until what was written to `file` would survive a power cut."""
    file.flush()
    os.fsync(file.fileno())
