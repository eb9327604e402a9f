"""An `.npy` file of records that grows at its end, and is read a block at a time."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from trust_jax.data.storage import sync
from trust_jax.errors import InputError

_BLOCK_BYTES = 2**21


class GrowingArray:
    """Appends records. Those that `commit` has seen survive a crash."""

    def __init__(self, path: Path, dtype: np.dtype, keep: int = 0) -> None:
        """Keeps the first `keep` records that the file holds, and drops the rest."""
        self.dtype, self._count = dtype, keep
        self._file = path.open("r+b" if keep else "wb")
        self._write_header()
        self._file.seek(keep * dtype.itemsize, os.SEEK_CUR)
        self._file.truncate()

    def append(self, records: np.ndarray) -> None:
        self._file.write(records.tobytes())
        self._count += len(records)

    def commit(self) -> None:
        sync(self._file)  # The records first, so that the header never counts missing ones.
        self._write_header()
        self._file.seek(0, os.SEEK_END)

    def close(self) -> None:
        self._file.close()

    def _write_header(self) -> None:
        """NumPy leaves room in a header for the first axis to grow, so it is rewritten in place."""
        self._file.seek(0)
        descr = npy.dtype_to_descr(self.dtype)
        header = {"descr": descr, "fortran_order": False, "shape": (self._count,)}
        npy.write_array_header_1_0(self._file, header)
        sync(self._file)


def open_records(path: Path, dtype: np.dtype | None = None) -> np.memmap:
    """Maps the records into memory, without reading them."""
    try:
        records = npy.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    if (dtype is not None and records.dtype != dtype) or records.ndim != 1:
        raise InputError(f"{path} was not written by trust-jax.")
    return records


def read_blocks(path: Path, dtype: np.dtype, count: int) -> Iterator[np.ndarray]:
    """Yields the first `count` records. Unlike a mapped file's, they leave memory once used."""
    with path.open("rb") as file:
        file.seek(open_records(path, dtype).offset)
        length = max(_BLOCK_BYTES // dtype.itemsize, 1)
        for first in range(0, count, length):
            yield np.fromfile(file, dtype, min(length, count - first))
