"""Replays many videos under many settings at once.

`lax.scan` runs over frames, `vmap` over settings and videos, and `shard_map` over this host's
devices. Adaptation is sequential within a video and independent between videos, so devices
never communicate.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from trust_jax.data.recording.read import Recording
from trust_jax.detection.chain import ChainState
from trust_jax.detection.health import problems
from trust_jax.detection.replay import chunk_length, pad_chunk, scan_chunk
from trust_jax.iterators import prefetch
from trust_jax.runs.results import BoxTable
from trust_jax.types import Adapter, Detections, DetectorSpec, FrameOutputs

_BY_LANE = PartitionSpec("lanes")
_ACCELERATOR_LANES = 8

logger = logging.getLogger(__name__)


class _Chunk(NamedTuple):
    """A stretch of one video."""

    video: int
    frames: FrameOutputs
    is_first: bool
    is_last: bool


def replay_many(
    adapters: Sequence[Adapter],
    recordings: Iterable[Recording],
    *,
    lanes_per_device: int | None = None,
) -> Iterator[tuple[int, list[BoxTable]]]:
    """Yields each recording's position and its predictions under every adapter, as it finishes.

    Each lane of the batch plays one video and then takes the next, so lengths may differ freely
    and only the recordings being played are held.

    Args:
        adapters: One method, with settings that differ only in their numbers.
        recordings: Neighbours with the same spec and arrays share a batch.
        lanes_per_device: By default 8 on an accelerator, and 1 on a CPU, which batching slows.
    """
    if lanes_per_device is None:
        lanes_per_device = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_LANES
    for (spec, *_), videos in itertools.groupby(enumerate(recordings), lambda x: _layout(x[1])):
        yield from _replay_alike(adapters, spec, videos, lanes_per_device)


def _layout(recording: Recording) -> tuple[DetectorSpec, set[str]]:
    return recording.spec, set(recording.rows)


def _replay_alike(
    adapters: Sequence[Adapter],
    spec: DetectorSpec,
    videos: Iterator[tuple[int, Recording]],
    lanes_per_device: int,
) -> Iterator[tuple[int, list[BoxTable]]]:
    mesh = Mesh(jax.local_devices(), tuple(_BY_LANE))
    num_lanes, length = mesh.size * lanes_per_device, chunk_length(spec)
    by_lane = functools.partial(jax.device_put, device=NamedSharding(mesh, _BY_LANE))
    # Each state is paired with its position, so that one without arrays can be batched too.
    starts = [(np.int32(i), adapter.init(spec)) for i, adapter in enumerate(adapters)]
    fresh = _stack([_stack(starts)] * num_lanes)
    states = fresh = by_lane(fresh)

    lanes = [_play(videos, length) for _ in range(num_lanes)]
    parts: list[list[list[BoxTable]]] = [[] for _ in lanes]
    for chunks in prefetch(itertools.zip_longest(*lanes), depth=1):
        inputs = by_lane(_batch(chunks, length))
        states, detections = _advance(adapters[0].step, mesh, fresh, states, *inputs)
        detections = jax.device_get(detections)
        if isinstance(state := states[1], ChainState):
            for message in problems(state._replace(health=jax.device_get(state.health))).values():
                _warn_once(message)
        for lane, chunk in enumerate(chunks):
            if chunk is None:
                continue
            count = len(chunk.frames.time)
            runs = (
                jax.tree.map(itemgetter((lane, setting, slice(count))), detections)
                for setting in range(len(adapters))
            )
            parts[lane].append([BoxTable.from_detections(run, spec.class_names) for run in runs])
            if chunk.is_last:
                finished, parts[lane] = zip(*parts[lane], strict=True), []
                yield chunk.video, [BoxTable.concatenate(pieces) for pieces in finished]


def _play(queue: Iterator[tuple[int, Recording]], length: int) -> Iterator[_Chunk]:
    """One lane: takes videos from the queue that all lanes share."""
    for video, recording in queue:
        starts = range(0, len(recording), length)
        for start, frames in zip(starts, recording.chunks(length), strict=True):
            yield _Chunk(video, frames, start == 0, start == starts[-1])


def _batch(
    chunks: Sequence[_Chunk | None], length: int
) -> tuple[FrameOutputs, Int[np.ndarray, " lanes"], Bool[np.ndarray, " lanes"]]:
    """Returns every lane's padded frames, how many are real, and whether a video starts."""
    no_frames = jax.tree.map(lambda field: field[:0], next(filter(None, chunks)).frames)
    frames = [chunk.frames if chunk else no_frames for chunk in chunks]
    return (
        _stack([pad_chunk(lane, length) for lane in frames]),
        np.array([len(lane.time) for lane in frames], np.int32),
        np.array([chunk is None or chunk.is_first for chunk in chunks]),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance(step: Callable[..., Any], mesh: Mesh, *arguments: Any) -> tuple[Any, Detections]:
    """Scans one chunk. States and detections have the leading axes [lanes, settings]."""

    def on_device(
        fresh: Any,
        states: Any,
        frames: FrameOutputs,
        counts: Int[Array, " lanes"],
        restarts: Bool[Array, " lanes"],
    ) -> tuple[Any, Detections]:
        # With one count for all lanes, padding after the longest is skipped rather than masked.
        # A shorter lane runs past its video's end, and restarts at the next chunk anyway.
        scan = functools.partial(scan_chunk, step, count=counts.max())

        def setting(position: Array, state: Any, frames: FrameOutputs) -> Any:
            state, detections = scan(state, frames)
            return (position, state), detections

        def lane(fresh: Any, states: Any, frames: FrameOutputs, restart: Array) -> Any:
            states = jax.tree.map(functools.partial(jnp.where, restart), fresh, states)
            return _map(functools.partial(setting, frames=frames), *states)

        return _map(lane, fresh, states, frames, restarts)

    return jax.shard_map(
        on_device, mesh=mesh, in_specs=_BY_LANE, out_specs=_BY_LANE, check_vma=False
    )(*arguments)


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    """`vmap`, except that a batch of one keeps its branches instead of computing both sides."""
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function)(*trees)
    result = function(*jax.tree.map(lambda leaf: leaf[0], trees))
    return jax.tree.map(lambda leaf: leaf[None], result)


def _stack(trees: Sequence[Any]) -> Any:
    def stack(*leaves: Any) -> Any:
        is_key = jnp.issubdtype(getattr(leaves[0], "dtype", float), jax.dtypes.prng_key)
        return jnp.stack(leaves) if is_key else np.stack(leaves)  # NumPy needs no compiling.

    return jax.tree.map(stack, *trees)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
