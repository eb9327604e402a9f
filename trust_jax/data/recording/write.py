"""Writes a recording of any length with one frame in memory. A crash loses at most a second."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Iterable
from pathlib import Path
from time import monotonic

import jax
import numpy as np
from numpy.lib import format as npy

from trust_jax.data import npz
from trust_jax.data.growing_array import GrowingArray, open_records, read_blocks
from trust_jax.data.inputs import Fingerprint, frame_names
from trust_jax.data.recording import schema
from trust_jax.data.recording.read import PIXEL_FIELDS, ROW_FIELDS, Recording
from trust_jax.data.storage import atomic_write, locked, partial_files, resumable
from trust_jax.data.video.streams import Input, Stream
from trust_jax.errors import InputError
from trust_jax.types import DetectorSpec, FrameOutputs, Origin

_COMMIT_SECONDS = 1.0


def write_recording(
    path: Path,
    frames: Iterable[tuple[float, FrameOutputs]],
    spec: DetectorSpec,
    origin: Origin,
    source: Input | None = None,
    earlier: Recording | None = None,
) -> None:
    """Writes (time, outputs) pairs to `path`. If they stop early, it is marked incomplete.

    An archive takes one array after another, so the frames first grow in a spool beside `path`.
    After a crash, `load_recording` finds them there.

    Args:
        path: A complete recording there is replaced only by a complete one, or by a stream's.
        frames: Those that follow `earlier`.
        spec, origin: Describe the detector.
        source: The file, folder or stream that the frames come from, if they come from one.
        earlier: The frames that an interrupted call recorded.
    """
    sizes = {"queries": spec.num_queries, "classes": spec.num_classes, "dim": spec.feature_dim}
    schema.check_sizes(sizes, "The detector")  # Now, rather than after hours of recording.
    spool = schema.spool_of(path)
    fingerprint, names = Fingerprint.of(source), frame_names(source)
    is_stream = isinstance(source, Stream)
    is_replaced = is_stream or not (path.exists() and schema.is_complete(npz.open_npz(path)))
    header = {
        "version": schema.VERSION,
        "class_names": spec.class_names,
        "score_scale": dataclasses.astuple(spec.score_scale),
        **origin._asdict(),
        "source": str(source or ""),
        "source_fingerprint": fingerprint.up_to(len(fingerprint.files)) or "",
        **({"file_name": names} if names else {}),
    }

    def start(first: FrameOutputs) -> GrowingArray:
        dtype = schema.frame_dtype(spec, first)
        is_spooled = earlier is not None and (spool / schema.SPOOL_HEADER).exists()
        if not is_spooled:
            (spool / schema.SPOOL_HEADER).unlink(missing_ok=True)
        kept = len(earlier) if earlier and is_spooled else 0
        records = GrowingArray(spool / schema.SPOOL_FRAMES, dtype, kept)
        if earlier and not is_spooled:
            for time, outputs in zip(earlier.times, earlier, strict=True):
                records.append(_record(time, outputs, dtype))
        records.commit()
        embeddings = {"class_embeddings": first.class_embeddings}
        npz.write_npz(spool / schema.SPOOL_HEADER, header | embeddings)
        return records

    advice = None if is_stream else "the same command"
    with contextlib.ExitStack() as stack:
        stack.enter_context(resumable(path, advice))
        stack.callback(_remove_if_unused, spool)
        stack.enter_context(locked(spool))
        records, due, is_complete = earlier and start(earlier[0]), -1.0, False
        try:
            for time, outputs in frames:
                outputs = jax.device_get(outputs)
                is_first = not records
                records = records or start(outputs)
                records.append(_record(time, outputs, records.dtype))
                if monotonic() >= due:
                    records.commit()
                    due = monotonic() + _COMMIT_SECONDS
                if is_first and is_replaced:
                    _pack(spool, path, fingerprint, is_complete=False)
            is_complete = True
        finally:
            if records:
                with contextlib.closing(records):
                    records.commit()
                if is_complete or is_replaced:
                    _pack(spool, path, fingerprint, is_complete)
                    (spool / schema.SPOOL_HEADER).unlink()
        if not records:
            raise InputError(f"There are no frames to record in {path}.")


def _record(time: float, outputs: FrameOutputs, dtype: np.dtype) -> np.ndarray:
    values = outputs._asdict() | {"time": time, schema.VIEW: outputs.view}
    values |= zip(schema.MOTION, outputs.motion or (), strict=False)
    return np.array([tuple(values[name] for name in dtype.names or ())], dtype)


def _pack(spool: Path, path: Path, fingerprint: Fingerprint, is_complete: bool) -> None:
    """Nothing is compressed: features hardly shrink, and inflating them would dominate a replay."""
    frames = spool / schema.SPOOL_FRAMES
    arrays = schema.read_spool(spool) | {"complete": np.array(is_complete)}
    arrays["source_fingerprint"] = np.array(fingerprint.up_to(len(arrays["time"])) or "")
    with atomic_write(path, spool) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if name not in ROW_FIELDS + PIXEL_FIELDS:
                    npy.write_array(member, array, allow_pickle=False)
                    continue
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                npy.write_array_header_1_0(member, header)
                for block in read_blocks(frames, open_records(frames).dtype, len(array)):
                    member.write(block[name].tobytes())


def _remove_if_unused(spool: Path) -> None:
    with contextlib.suppress(InputError, OSError):  # Another writer has it, or someone's files.
        with locked(spool):
            if (spool / schema.SPOOL_HEADER).exists():
                return
            for path in (spool / schema.SPOOL_FRAMES, *partial_files(spool)):
                path.unlink(missing_ok=True)
        (spool / ".lock").unlink(missing_ok=True)
        spool.rmdir()
