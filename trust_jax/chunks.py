"""Working on a few rows at a time, so that they stay in a CPU's cache. It changes no result."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from trust_jax.devices import computes_on_cpu


def map_chunks(
    function: Callable[..., Array], *arrays: Array | np.ndarray, chunk_size: int
) -> Array:
    """Returns `function(*arrays)` for a function that treats the rows of its arrays independently.

    A CPU takes about `chunk_size` rows at a time, so that intermediate results never leave its
    cache. An accelerator is fastest with all rows at once.
    """
    rows = len(arrays[0])
    if not computes_on_cpu() or rows <= chunk_size:
        return function(*arrays)
    count = math.ceil(rows / chunk_size)
    size = math.ceil(rows / count)
    function = jax.jit(function)  # Traced once, for its shape and for the loop.

    def chunk_at(start: Array | int) -> Array:
        return function(*(lax.dynamic_slice_in_dim(array, start, size) for array in arrays))

    def write_chunk(index: Array, result: Array) -> Array:
        # Both slices clamp their start, so the last chunk overlaps its neighbour and needs no pad.
        return lax.dynamic_update_slice_in_dim(result, chunk_at(index * size), index * size, 0)

    chunk = jax.eval_shape(chunk_at, 0)
    return lax.fori_loop(0, count, write_chunk, jnp.empty((rows, *chunk.shape[1:]), chunk.dtype))
