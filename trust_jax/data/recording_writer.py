"""Writes a recording of any length with one frame in memory."""

import contextlib
import dataclasses
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from trust_jax.data.recording import ROW_FIELDS, Origin
from trust_jax.data.recording_format import VERSION, check_sizes
from trust_jax.data.storage import atomic_write
from trust_jax.data.video import DEFAULT_FPS
from trust_jax.errors import InputError
from trust_jax.types import DetectorSpec, FrameOutputs

_DTYPES = dict.fromkeys(ROW_FIELDS, "<f4") | {"features": "<f2"}


def write_recording(
    path: Path, frames: Iterable[tuple[float, FrameOutputs]], spec: DetectorSpec, origin: Origin
) -> None:
    """Writes (time, outputs) pairs to `path`, which appears whole or not at all.

    Nothing is compressed: features hardly shrink, and inflating them would dominate a replay.
    """
    sizes = {"queries": spec.num_queries, "classes": spec.num_classes, "dim": spec.feature_dim}
    check_sizes(sizes, "The detector")  # Or hours of work would give a file that cannot be read.
    with contextlib.ExitStack() as stack:
        # An archive takes one array after another, so each waits in a nameless file of its own.
        spools = {
            name: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for name in _DTYPES
        }
        first, times, observed, image_sizes = None, [], [], []
        for time, outputs in frames:
            first = first or outputs
            for name, spool in spools.items():
                spool.write(np.asarray(getattr(outputs, name)).astype(_DTYPES[name]).tobytes())
            times.append(time)
            observed.append(bool(outputs.observed))
            image_sizes.append(tuple(int(side) for side in np.asarray(outputs.image_size)))
        if first is None:
            raise InputError(f"There are no frames to record in {path}.")

        duration = times[-1] - times[0]
        small_arrays = {
            "version": VERSION,
            "class_names": spec.class_names,
            "class_embeddings": first.class_embeddings,
            "score_scale": dataclasses.astuple(spec.score_scale),
            "image_size": image_sizes[0] if len(set(image_sizes)) == 1 else image_sizes,
            "fps": round((len(times) - 1) / duration, 6) if duration > 0 else DEFAULT_FPS,
            "time": times,
            "observed": observed,
            **origin._asdict(),
        }
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(atomic_write(path)), "w"))
        for name, array in small_arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                npy.write_array(member, np.asarray(array), allow_pickle=False)
        for name, spool in spools.items():
            shape = (len(times), *getattr(first, name).shape)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": _DTYPES[name], "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
                spool.seek(0)
                shutil.copyfileobj(spool, member)
