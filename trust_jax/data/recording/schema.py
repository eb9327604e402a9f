"""The arrays of a recording, their shapes and their limits."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trust_jax.data import npz
from trust_jax.data.class_names import MAX_CLASSES, MAX_NAME_LENGTH
from trust_jax.data.growing_array import open_records, read_blocks
from trust_jax.data.npz import AnyArray
from trust_jax.errors import InputError
from trust_jax.types import DetectorSpec, FrameOutputs, PixelMotion

VERSION = 1

LIMITS = {"frames": 20_000_000, "queries": 100_000, "classes": MAX_CLASSES, "dim": 16_384}
MAX_FRAME_VALUES = 2**26
"""The most numbers that one frame may hold."""

SPOOL_HEADER, SPOOL_FRAMES = "header.npz", "frames.npy"
"""The files of an unfinished recording's spool: what is fixed, and a record for each frame."""

MOTION = tuple(f"motion_{name}" for name in PixelMotion._fields)
VIEW = "detector_view"
"""The arrays of `FrameOutputs.motion` and `view`, which only a recording made from images has."""

_UNKNOWN_MOTION = dict(zip(MOTION, PixelMotion.unknown(), strict=True))
_ONE_FRAME_FPS = 25.0
_REQUIRED = ("boxes", "scores", "class_probs", "class_names", "image_size", "fps")
_TEXT_NOTES = ("detector", "dtype", "edits", "revision", "source", "source_fingerprint")
_TEXT = ("class_names", "file_name", *_TEXT_NOTES)
_SINGLE = ("fps", "size", "exposure", "views", "tile_size", "complete", *_TEXT_NOTES)
# Each array's accepted shapes. An axis is a fixed length, or a name that arrays must agree on.
_SHAPES: dict[str, list[tuple[str | int, ...]]] = {
    "boxes": [("frames", "queries", 4)],
    "scores": [("frames", "queries")],
    "class_names": [("classes",), ()],
    "class_probs": [("frames", "queries", "classes")],
    "features": [("frames", "queries", "dim")],
    "class_embeddings": [("classes", "dim")],
    "image_size": [(2,), ("frames", 2)],
    "time": [("frames",)],
    "file_name": [("frames",)],
    "observed": [("frames",)],
    **{name: [("frames", *field.shape)] for name, field in _UNKNOWN_MOTION.items()},
    VIEW: [("frames",)],
    "score_scale": [(4,)],
    **{name: [(), (1,)] for name in _SINGLE},
}


def is_complete(arrays: Mapping[str, AnyArray]) -> bool:
    """Returns whether the recording was not interrupted."""
    return "complete" not in arrays or bool(npz.whole(arrays["complete"]).all())


def spool_of(path: Path) -> Path:
    """Returns the folder in which the frames of a recording wait until it is finished."""
    return path.with_name(f"{path.name}.partial")


def frame_dtype(spec: DetectorSpec, like: FrameOutputs) -> np.dtype:
    """Returns the record that a spool has for each frame, with the optional fields of `like`."""
    motion = [(name, field.dtype, field.shape) for name, field in _UNKNOWN_MOTION.items()]
    return np.dtype(
        [
            ("time", "<f8"),
            ("observed", "?"),
            ("image_size", "<i4", 2),
            ("boxes", "<f4", (spec.num_queries, 4)),
            ("scores", "<f4", (spec.num_queries,)),
            ("class_probs", "<f4", (spec.num_queries, spec.num_classes)),
            ("features", "<f2", (spec.num_queries, spec.feature_dim)),
            *(motion if like.motion else []),
            *([] if like.view is None else [(VIEW, "i1")]),
        ]
    )


def read_spool(spool: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of the recording so far. The large ones are mapped, not read."""
    arrays = {name: array.read() for name, array in npz.open_npz(spool / SPOOL_HEADER).items()}
    records = open_records(spool / SPOOL_FRAMES)
    arrays |= {name: records[name] for name in records.dtype.names or ()}
    small = np.dtype([(name, records.dtype[name]) for name in ("time", "observed", "image_size")])
    blocks = read_blocks(spool / SPOOL_FRAMES, records.dtype, len(records))
    frames = np.concatenate(
        [np.empty(0, small), *(b[list(small.names or ())].astype(small) for b in blocks)]
    )
    times, sizes = frames["time"], frames["image_size"]
    duration = np.ptp(times) if len(times) else 0
    if "file_name" in arrays:
        arrays["file_name"] = arrays["file_name"][: len(times)]
    return arrays | {
        "time": times,
        "observed": frames["observed"],
        "image_size": sizes[0] if len(np.unique(sizes, axis=0)) == 1 else sizes,
        "fps": np.array(round((len(times) - 1) / duration, 6) if duration else _ONE_FRAME_FPS),
        "complete": np.array(False),
    }


def check_layout(arrays: Mapping[str, AnyArray], source: str) -> None:
    """Checks names, types, shapes and limits from the headers alone, before any data is read."""
    has_motion = any(name in arrays for name in MOTION)
    if missing := [x for x in _REQUIRED + MOTION * has_motion if x not in arrays]:
        raise InputError(f"{source} is not a recording: it lacks {', '.join(missing)}.")
    sizes = {} if arrays["class_names"].shape else {"classes": 1}
    for name, shapes in _SHAPES.items():
        if name in arrays:
            _check_type(name, arrays[name].dtype, source)
            sizes |= _match_shape(name, arrays[name].shape, shapes, sizes, source)
    check_sizes(sizes, source)


def check_sizes(sizes: Mapping[str, int], source: str) -> None:
    """Refuses lengths of the axes named in `LIMITS` that no recording may have."""
    for axis, size in sizes.items():
        if size > LIMITS[axis]:
            raise InputError(f"{source} has {size:,} {axis}; the limit is {LIMITS[axis]:,}.")
    queries, classes, dim = sizes["queries"], sizes["classes"], sizes.get("dim", 0)
    if (values := queries * (classes + dim) + classes * dim) > MAX_FRAME_VALUES:
        raise InputError(
            f"{source} has {values:,} numbers in a frame; the limit is {MAX_FRAME_VALUES:,}."
        )


def check_range(name: str, values: np.ndarray, source: str) -> None:
    """Refuses logits and percentages. NaN and infinity pass: methods mask those rows."""
    outside = np.isfinite(values) & ((values < 0) | (values > 1.001))
    if outside.any():
        raise InputError(
            f"{source}: {name} must lie between 0 and 1, but one is {values[outside][0]:g}."
        )


def check_positive(name: str, values: np.ndarray, source: str) -> None:
    """Refuses anything but finite numbers above 0."""
    wrong = ~((values > 0) & (values < math.inf))
    if wrong.any():
        raise InputError(f"{source}: {name} must be positive, not {values[wrong][0]:g}.")


def _check_type(name: str, dtype: np.dtype, source: str) -> None:
    kinds, wanted = ("US", "text") if name in _TEXT else ("fiub", "numbers")
    if dtype.kind not in kinds:
        raise InputError(f"{source}: {name} must hold {wanted}, not {dtype}.")
    if dtype.itemsize > 4 * MAX_NAME_LENGTH:
        raise InputError(f"{source}: {name} has text over {MAX_NAME_LENGTH} characters long.")


def _match_shape(
    name: str,
    shape: tuple[int, ...],
    accepted: list[tuple[str | int, ...]],
    sizes: Mapping[str, int],
    source: str,
) -> dict[str, int]:
    """Returns the lengths that `shape` gives to named axes."""
    known = [[sizes.get(str(axis), axis) for axis in axes] for axes in accepted]
    for axes in known:
        pairs = list(zip(axes, shape, strict=False))
        if len(axes) == len(shape) and all(isinstance(a, str) or a == n for a, n in pairs):
            return {axis: length for axis, length in pairs if isinstance(axis, str)}
    expected = ", ".join(map(str, known[0]))
    raise InputError(f"{source}: {name} has shape {list(shape)}; expected [{expected}].")
