"""Reads and writes `.npz` files a few rows at a time, without pickles."""

import contextlib
import dataclasses
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from trust_jax.data.storage import atomic_write
from trust_jax.errors import InputError

_MAX_DEFLATE_RATIO = 1032  # The most that deflate can expand a byte.
MAX_WHOLE_BYTES = 2**31
"""The largest array that is read in one piece."""

# What zipfile and NumPy's header parser raise for damaged, encrypted or foreign files.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, tokenize.TokenError)


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array still on disk, whose header agrees with the size of its file."""

    path: Path
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    header_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        """Returns the whole array."""
        if self.nbytes > MAX_WHOLE_BYTES:
            raise InputError(
                f"{self.path}: {self.member} is too large to read in one piece "
                f"({self.nbytes:,} bytes; the limit is {MAX_WHOLE_BYTES:,})."
            )
        with _archive(self.path) as archive, archive.open(self.member) as file:
            return npy.read_array(file, allow_pickle=False)


AnyArray = np.ndarray | StoredArray


def whole(array: AnyArray) -> np.ndarray:
    """Returns `array` in memory."""
    return array.read() if isinstance(array, StoredArray) else array


def blocks(array: AnyArray, length: int, start: int, stop: int) -> Iterator[np.ndarray]:
    """Yields rows `start` to `stop` of an array on disk or in memory, `length` at a time."""
    spans = ((first, min(first + length, stop)) for first in range(start, stop, length))
    if not isinstance(array, StoredArray) or array.fortran_order:  # Fortran order scatters rows.
        values = whole(array)
        yield from (values[first:end] for first, end in spans)
        return
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    with _archive(array.path) as archive, archive.open(array.member) as file:
        file.seek(array.header_bytes + start * row_bytes)
        for first, end in spans:
            block = np.frombuffer(file.read((end - first) * row_bytes), array.dtype)
            yield block.reshape(end - first, *array.shape[1:])


def open_npz(path: Path) -> dict[str, StoredArray]:
    """Reads the headers of an `.npz` file, and none of its data."""
    with _archive(path) as archive:
        return {
            member.filename.removesuffix(".npy"): _read_header(path, archive, member)
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }


def write_npz(path: Path, arrays: Mapping[str, ArrayLike]) -> None:
    """Writes `arrays` to exactly `path`, which appears whole or not at all."""
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or not an .npz file: {error}.") from error


def _read_header(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    with archive.open(member) as file:
        first_version = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
        array = StoredArray(path, member.filename, shape, dtype, fortran_order, file.tell())
    if dtype.hasobject:
        raise InputError(
            f"{path}: {member.filename} holds pickled Python objects, which are never loaded. "
            "Save a regular array of numbers or strings."
        )
    possible_bytes = min(member.file_size, path.stat().st_size * _MAX_DEFLATE_RATIO)
    if min(shape, default=0) < 0 or array.header_bytes + array.nbytes > possible_bytes:
        raise InputError(
            f"{path} is damaged: {member.filename} claims shape {shape}, more than it holds."
        )
    return array
