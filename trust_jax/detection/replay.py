"""Runs a method over a recording, under `lax.scan` in chunks of one fixed length."""

import functools
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Int

from trust_jax.data.recording.read import Recording
from trust_jax.devices import on_host
from trust_jax.iterators import prefetch
from trust_jax.types import Adapter, Detections, DetectorSpec, FrameOutputs, split_time

_MAX_CHUNK_FRAMES = 64
_MAX_CHUNK_VALUES = 2**22


def run(adapter: Adapter, recording: Recording, state: Any = None) -> tuple[Any, Detections]:
    """Replays `recording` through `adapter`, as calling `adapter.step` on each frame would.

    Args:
        adapter: The method.
        recording: The detector's outputs.
        state: Carries on from an earlier run. By default the method starts afresh.

    Returns:
        The last state, and detections as NumPy arrays with a leading time axis.
    """
    state = adapter.init(recording.spec) if state is None else state
    first = recording[0] if len(recording) else skipped_frame(recording.spec)
    row = jax.eval_shape(adapter.step, state, first)[1]
    result = jax.tree.map(lambda leaf: np.empty((len(recording), *leaf.shape), leaf.dtype), row)
    done = 0
    for reached, _, detections in replay(adapter, recording, state):
        state, count = reached, len(detections.valid)
        for field, values in zip(*map(jax.tree.leaves, (result, detections)), strict=True):
            field[done : done + count] = values
        done += count
    return state, result


def replay(
    adapter: Adapter, recording: Recording, state: Any
) -> Iterator[tuple[Any, FrameOutputs, Detections]]:
    """Yields, for each chunk, the state after it, itself and its answer."""
    length = chunk_length(recording.spec)
    chunks = recording.chunks(length, keep_half=True)
    for chunk, padded in prefetch((chunk, pad_chunk(chunk, length)) for chunk in chunks):
        count = len(chunk.time)
        with on_host():
            state, detections = scan_chunk(adapter.step, state, padded, count)
        yield state, chunk, jax.tree.map(itemgetter(slice(count)), jax.device_get(detections))


@functools.partial(jax.jit, static_argnums=0)
def scan_chunk(
    step: Callable[[Any, FrameOutputs], tuple[Any, Detections]],
    state: Any,
    frames: FrameOutputs,
    count: Int[ArrayLike, ""],
) -> tuple[Any, Detections]:
    """Scans `step` over the first `count` of `frames`; it compiles once for any `count`.

    The frames after those are padding. They leave the state untouched, have no valid detection
    and cost nothing, unless `count` itself is mapped over by `vmap`.
    """

    def skip(state: Any, frame: FrameOutputs) -> tuple[Any, Detections]:
        return state, jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, frame)[1])

    def advance(state: Any, inputs: tuple[jax.Array, FrameOutputs]) -> tuple[Any, Detections]:
        live, frame = inputs
        frame = frame._replace(features=frame.features.astype(jnp.float32))
        return jax.lax.cond(live, step, skip, state, frame)

    return jax.lax.scan(advance, state, (jnp.arange(len(frames.time)) < count, frames))


def pad_chunk(frames: FrameOutputs, length: int) -> FrameOutputs:
    """Extends a chunk of NumPy arrays to `length` frames with zeros."""
    count = len(frames.time)
    if count == length:
        return frames

    def pad(field: np.ndarray) -> np.ndarray:
        padded = np.zeros((length, *field.shape[1:]), field.dtype)
        padded[:count] = field
        return padded

    return jax.tree.map(pad, frames)


def chunk_length(spec: DetectorSpec) -> int:
    """Returns how many frames to scan at once: enough to hide dispatch, in bounded memory."""
    frame_values = sum(field.size for field in jax.tree.leaves(skipped_frame(spec)))
    return min(max(_MAX_CHUNK_VALUES // frame_values, 1), _MAX_CHUNK_FRAMES)


def skipped_frame(
    spec: DetectorSpec, image_size: tuple[int, int] = (1, 1), time: float = 0.0
) -> FrameOutputs:
    """Returns what stands for a frame that the detector did not see."""
    queries, classes, dim = spec.num_queries, spec.num_classes, spec.feature_dim
    shapes = (queries, 4), (queries,), (queries, classes), (queries, dim), (classes, dim)
    fields: list[Any] = [np.zeros(shape, np.float32) for shape in shapes]
    seconds, remainder = split_time(time)
    fields += [np.array(image_size, np.float32), seconds, np.False_, remainder]
    return FrameOutputs(*fields)
