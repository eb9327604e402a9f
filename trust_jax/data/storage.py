"""What every stored format shares: a version, and writes that survive a crash."""

import contextlib
import errno
import os
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import IO, Any

import orjson

from trust_jax.data.text import parse_json, read_text
from trust_jax.errors import InputError


def check_version(source: object, version: object, supported: int) -> None:
    """Refuses a stored format that this release cannot read."""
    if not isinstance(version, int | float):
        raise InputError(f"{source}: the version must be a number, not {version!r}.")
    if version not in range(1, supported + 1):
        raise InputError(
            f"{source} has format version {version!r}, and this release reads up to "
            f"{supported}. If a newer release wrote it, upgrade trust-jax."
        )


def check_writable(folder: Path) -> None:
    """Refuses, without creating it, a folder that could not be written in."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, so results cannot be written in it.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not writable.")


def check_out_file(path: Path, overwrite: bool) -> None:
    """Refuses an --out that `atomic_write` could not write, or would replace unasked."""
    check_writable(path.parent)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name.")
    # /dev/stdout leads to a regular file when it is redirected, and the link would be replaced.
    if path.exists() and (not path.is_file() or path.parent == Path("/dev")):
        raise InputError(f"{path} is a device or a pipe. Give --out a file name.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Use --overwrite to replace it, or another --out.")


def read_json_object(path: Path) -> dict[str, Any]:
    """Reads a small JSON file that must hold one object, with no key given twice."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"{key!r} is given {count} times")
        return dict(pairs)

    content = parse_json(read_text(path), path, object_pairs_hook=unique)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def peek_json_object(path: Path) -> dict[str, Any]:
    """Returns the file's object, or an empty one if it holds none, to tell whose file it is."""
    try:
        return read_json_object(path) if path.is_file() else {}
    except InputError:
        return {}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes `content` in one step, with null for NaN and an object for a named tuple."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(orjson.dumps(content, lambda value: value._asdict(), options))


def printable(name: object) -> str:
    """Returns a file's name as text that UTF-8 can hold, whatever its bytes are."""
    return str(name).encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def atomic_write(path: Path, folder: Path | None = None) -> Iterator[IO[bytes]]:
    """Opens a hidden file, beside `path` or in `folder`, that takes its place once on disk."""
    partial = (folder or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as file:
            yield file
            sync(file)
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def resumable(path: Path, command: str | None) -> Iterator[None]:
    """Says how to go on when the writing of `path` stops: by `command`, if there is one."""
    try:
        yield
    except KeyboardInterrupt as error:
        if command:
            error.add_note(f"{command.capitalize()} carries on.")
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS, errno.EIO):
            raise
        advice = f"Once there is room, {command} carries on" if command else "Choose another --out"
        raise InputError(f"Cannot write {path}: {os.strerror(error.errno)}. {advice}.") from error


def locked(folder: Path) -> contextlib.AbstractContextManager:
    """Creates the folder and keeps other writers out of it. The lock ends with the process."""
    import filelock  # Late: it imports asyncio, which --help need not wait for.

    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {folder}.") from None


def partial_files(folder: Path) -> list[Path]:
    """Returns what `atomic_write` left in `folder` when its process was killed."""
    return list(folder.glob(f".{'[0-9a-f]' * 32}.partial"))


def path_inside(folder: Path, name: str) -> Path:
    """A name may come from a label file or an archive, so it must not lead out of `folder`."""
    if PurePath(name).anchor or ".." in PurePath(name).parts:
        raise InputError(f"The name {name!r} cannot be used as a file name in {folder}.")
    return folder / name


def sync(file: IO[bytes]) -> None:
    """Waits until what was written to `file` would survive a power cut."""
    file.flush()
    os.fsync(file.fileno())
