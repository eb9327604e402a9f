"""Writes a recording of any length with one frame in memory, so that a crash loses a second."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from time import monotonic
from typing import Any

import jax
import numpy as np
from numpy.lib import format as npy

from trust_jax.data import npz
from trust_jax.data import recording_format as layout
from trust_jax.data.growing_array import GrowingArray, open_records, read_blocks
from trust_jax.data.recording import ROW_FIELDS, Origin, Recording
from trust_jax.data.storage import atomic_write, locked, partial_files, resumable
from trust_jax.errors import InputError
from trust_jax.types import DetectorSpec, FrameOutputs

Source = Callable[[int], Mapping[str, Any]]

_COMMIT_SECONDS = 1.0


def write_recording(
    path: Path,
    frames: Iterable[tuple[float, FrameOutputs]],
    spec: DetectorSpec,
    origin: Origin,
    *,
    source: Source = lambda frames: {},
    earlier: Recording | None = None,
    is_stream: bool = False,
) -> None:
    """Writes (time, outputs) pairs to `path`. If they stop early, it is marked incomplete.

    An archive takes one array after another, so the frames first grow in a spool beside `path`.
    After a crash, `load_recording` finds them there.

    Args:
        path: A complete recording there is replaced only by a complete one, or by a stream's.
        frames: Those that follow `earlier`.
        spec, origin: Describe the detector.
        source: Gives the arrays that say where so many frames came from.
        earlier: The frames that an interrupted call recorded.
        is_stream: Whether the frames cannot be had again.
    """
    sizes = {"queries": spec.num_queries, "classes": spec.num_classes, "dim": spec.feature_dim}
    layout.check_sizes(sizes, "The detector")  # Or hours of work would give an unreadable file.
    spool, dtype = layout.spool_of(path), layout.frame_dtype(spec)
    is_replaced = is_stream or not (path.exists() and layout.is_complete(npz.open_npz(path)))
    header = {
        "version": layout.VERSION,
        "class_names": spec.class_names,
        "score_scale": dataclasses.astuple(spec.score_scale),
        **origin._asdict(),
    }

    def start(embeddings: Any) -> GrowingArray:
        is_spooled = earlier is not None and (spool / layout.SPOOL_HEADER).exists()
        if not is_spooled:
            (spool / layout.SPOOL_HEADER).unlink(missing_ok=True)
        kept = len(earlier) if earlier and is_spooled else 0
        records = GrowingArray(spool / layout.SPOOL_FRAMES, dtype, kept)
        for block in _records_of(earlier, dtype) if earlier and not is_spooled else ():
            records.append(block)
        records.commit()
        fixed = header | {"class_embeddings": embeddings, **source(layout.LIMITS["frames"])}
        npz.write_npz(spool / layout.SPOOL_HEADER, fixed)
        return records

    advice = None if is_stream else "the same command"
    with contextlib.ExitStack() as stack:
        stack.enter_context(resumable(path, advice))
        stack.callback(_remove_if_unused, spool)
        stack.enter_context(locked(spool))
        records, due, is_complete = earlier and start(earlier.class_embeddings), -1.0, False
        try:
            for time, outputs in frames:
                outputs = jax.device_get(outputs)
                is_first = not records
                records = records or start(outputs.class_embeddings)
                records.append(_records(time, outputs, dtype))
                if monotonic() >= due:
                    records.commit()
                    due = monotonic() + _COMMIT_SECONDS
                if is_first and is_replaced:
                    _pack(spool, path, source, is_complete=False)
            is_complete = True
        finally:
            if records:
                with contextlib.closing(records):
                    records.commit()
                if is_complete or is_replaced:
                    _pack(spool, path, source, is_complete)
                    (spool / layout.SPOOL_HEADER).unlink()
        if not records:
            raise InputError(f"There are no frames to record in {path}.")


def _records(times: Any, outputs: FrameOutputs, dtype: np.dtype) -> np.ndarray:
    """Lays out one frame, or a chunk of them, for the spool."""
    records = np.empty(np.size(times), dtype)
    for name in (*ROW_FIELDS, "image_size", "observed"):
        records[name] = getattr(outputs, name)
    records["time"] = times
    return records


def _records_of(recording: Recording, dtype: np.dtype) -> Iterator[np.ndarray]:
    for time, chunk in zip(recording.times, recording.chunks(1, keep_half=True), strict=True):
        yield _records(time, chunk, dtype)


def _pack(spool: Path, path: Path, source: Source, is_complete: bool) -> None:
    """Nothing is compressed: features hardly shrink, and inflating them would dominate a replay."""
    frames = spool / layout.SPOOL_FRAMES
    arrays = layout.read_spool(spool) | {"complete": np.array(is_complete)}
    arrays |= {name: np.asarray(value) for name, value in source(len(arrays["time"])).items()}
    with atomic_write(path, spool) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if name not in ROW_FIELDS:
                    npy.write_array(member, array, allow_pickle=False)
                    continue
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                npy.write_array_header_1_0(member, header)
                for block in read_blocks(frames, open_records(frames).dtype, len(array)):
                    member.write(block[name].tobytes())


def _remove_if_unused(spool: Path) -> None:
    with contextlib.suppress(InputError, OSError):  # Another writer has it, or someone's files.
        with locked(spool):
            if (spool / layout.SPOOL_HEADER).exists():
                return
            for path in (spool / layout.SPOOL_FRAMES, *partial_files(spool)):
                path.unlink(missing_ok=True)
        (spool / ".lock").unlink(missing_ok=True)
        spool.rmdir()
