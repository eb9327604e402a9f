"""Keeps a frame's small work on the host's CPU, beside the accelerator that runs the network.

A step has loops of unknown length, and on an accelerator each of their rounds waits for the host.
"""

import contextlib
from collections.abc import Iterator

import jax


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def computes_on_cpu() -> bool:
    """Whether there is no accelerator, or this thread has left it."""
    chosen = jax.default_device.value
    return not has_accelerator() or getattr(chosen, "platform", chosen) == "cpu"


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Makes the CPU this thread's default device, unless `JAX_PLATFORMS` leaves it out.

    It also decorates a function. A generator must not yield within it.
    """
    can_move = has_accelerator() and "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    with contextlib.ExitStack() as stack:
        if can_move:
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        yield


def fetched[Tree](tree: Tree) -> Tree:
    """Copies arrays from an accelerator, with one wait for all. On a CPU it does not wait."""
    return jax.device_get(tree) if has_accelerator() else tree
