"""Shares videos out between the processes of a `jax.distributed` job, and collects results."""

import io
from collections.abc import Mapping

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather


def own_share(count: int) -> range:
    """Returns which of `count` videos this process works on."""
    return range(jax.process_index(), count, jax.process_count())


def gather(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the union of every process's named arrays. All processes must call it."""
    if jax.process_count() == 1:
        return dict(arrays)
    # Collectives need equal shapes and would narrow float64, so the arrays travel as bytes.
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    own = np.frombuffer(buffer.getbuffer(), np.uint8)
    sizes = process_allgather(np.uint32(len(own)))
    messages = process_allgather(np.pad(own, (0, int(sizes.max()) - len(own))))
    return {
        name: array
        for message, size in zip(messages, sizes, strict=True)
        for name, array in np.load(io.BytesIO(message[:size])).items()
    }
