"""Writes a folder of files all or not at all, and replaces only what it wrote there before."""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trust_jax.data import storage
from trust_jax.data.text import expecting
from trust_jax.errors import InputError

VERSION = 1
LISTING = ".trust-jax-export"
"""JSON lines: the version, and then each file's name and CRC-32."""

Files = Iterable[tuple[str, Iterable[bytes]]]
"""Each file's path in the folder, and its content in pieces."""


def write_folder(out: Path, files: Files, inputs: Sequence[Path], overwrite: bool) -> None:
    """Writes `files` to a hidden folder first, and moves them to `out` once all are there."""
    storage.check_writable(out)
    own = _replaceable(out, inputs, overwrite)
    # On the same disk as `out`, and named after it, so that what a killed export left is found.
    nearest = next(path for path in (out, *out.parents) if path.exists())
    scratch = nearest / f".trust-jax-{zlib.crc32(bytes(out.resolve())):08x}.partial"
    new, old = scratch / "new", scratch / "old"
    with storage.resumable(out, None), storage.locked(scratch):
        try:
            for stale in new, old:
                shutil.rmtree(stale, ignore_errors=True)
            _write(new, _fitting(files, out, own))
            if out.exists():
                _replaceable(out, inputs, overwrite)  # Again: the writing may have taken minutes.
                _swap(out, new, old)
            else:
                out.parent.mkdir(parents=True, exist_ok=True)
                new.rename(out)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _replaceable(out: Path, inputs: Sequence[Path], overwrite: bool) -> set[str]:
    """Checks that an earlier export may go, and returns the top-level names that it has."""
    if os.path.lexists(out / LISTING) and not overwrite:
        raise InputError(f"{out} already holds an export. Use --overwrite, or another --out.")
    root, sources, own = out.resolve(), {path.resolve() for path in inputs}, set()
    for name, checksum in _listed(out):
        path = storage.path_inside(root, name)
        own.add(name.partition("/")[0])
        if sources & {path, path.parent}:
            raise InputError(f"{out / name} is one of the inputs. Choose another --out.")
        # Labels get corrected by hand, and that work is not export's to destroy.
        if os.path.lexists(path) and not _is_intact(path, checksum):
            raise InputError(
                f"{out / name} has changed since export wrote it, so it is never replaced. "
                "Move it, or choose another --out."
            )
    return own


def _is_intact(path: Path, checksum: int) -> bool:
    if not (path.is_file() and path.resolve() == path):
        return False
    found = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            found = zlib.crc32(block, found)
    return found == checksum


def _listed(folder: Path) -> Iterator[tuple[str, int]]:
    if os.path.lexists(path := folder / LISTING):
        with path.open("rb") as lines, expecting("as a list of exported files", path):
            storage.check_version(path, json.loads(lines.readline())["version"], VERSION)
            yield from ((str(name), checksum) for name, checksum in map(json.loads, lines))


def _fitting(files: Files, out: Path, own: set[str]) -> Files:
    """Stops at a file that would replace someone else's, or land in their folder of images."""
    for name, content in files:
        top = out / name.partition("/")[0]
        is_theirs = top.name not in own and os.path.lexists(top)
        if top.is_symlink() or (is_theirs and (not top.is_dir() or any(top.iterdir()))):
            raise _in_the_way(top)
        yield name, content


def _write(folder: Path, files: Files) -> None:
    folder.mkdir()
    with (folder / LISTING).open("w", encoding="ascii") as listing:
        print(json.dumps({"version": VERSION}), file=listing)
        for name, content in files:
            (path := storage.path_inside(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            checksum = 0
            with path.open("xb") as file:
                for piece in content:
                    file.write(piece)
                    checksum = zlib.crc32(piece, checksum)
            print(json.dumps([name, checksum]), file=listing)


def _swap(out: Path, new: Path, old: Path) -> None:
    """Moves the earlier export from `out` to `old`, and `new` in. A failure undoes both."""
    with contextlib.ExitStack() as undo:
        undo.callback(_move, old, out)
        _move(out, old)
        for name, _ in _listed(new):
            if os.path.lexists(out / name):
                raise _in_the_way(out / name)
        undo.callback(_move, out, new)
        _move(new, out)
        undo.pop_all()


def _move(source: Path, target: Path) -> None:
    """Moves an export. Both folders list its files meanwhile, so a crash leaves none unlisted."""
    if not (source / LISTING).exists():
        return
    target.mkdir(exist_ok=True)
    with (source / LISTING).open("rb") as listing, storage.atomic_write(target / LISTING) as copy:
        shutil.copyfileobj(listing, copy)
    for name, _ in _listed(source):
        if (source / name).exists():
            os.renames(source / name, target / name)  # It also removes the folders that it empties.
    (source / LISTING).unlink()


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by export, so it is never replaced. "
        "Move it, or choose another --out."
    )
