"""Shares videos out between the processes of a `jax.distributed` job, and collects results."""

import contextlib
import io
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils

from trust_jax.errors import InputError, UsageError
from trust_jax.options import HostOptions

_FAILURE = "failure of a process"


class _JobFailedError(InputError):
    """A failure that every process has been told of."""


def join(options: HostOptions) -> None:
    """Joins the job that `options` describe, if any. Call it before using a device."""
    by_hand = options.coordinator, options.num_processes, options.process_id
    if by_hand.count(None) == len(by_hand) and not options.distributed:
        return
    if None in by_hand and not options.distributed:
        raise UsageError("--coordinator, --num_processes and --process_id go together.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(*by_hand)
    except ValueError as error:
        raise InputError(f"Cannot join the other hosts: {error}") from error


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
    # A collective gives up after 30 s, but this barrier waits for as long as the others live.
    with multihost_utils.live_devices(jax.devices()):
        sizes = multihost_utils.process_allgather(np.uint32(len(own)))
        messages = multihost_utils.process_allgather(np.pad(own, (0, int(sizes.max()) - len(own))))
    union = {
        name: array
        for message, size in zip(messages, sizes, strict=True)
        for name, array in np.load(io.BytesIO(message[:size])).items()
    }
    if _FAILURE in union:
        raise _JobFailedError(str(union[_FAILURE]))
    return union


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits at the end for every process. One that fails lets the others finish, and fails all."""
    try:
        yield
    except _JobFailedError:
        raise
    except Exception as error:  # It meets the others' next `gather`, wherever that is.
        gather({_FAILURE: np.array(f"Process {jax.process_index()} failed: {error}")})
        raise
    gather({})
