"""Makes the signals that ask a program to stop act as Ctrl-C does, so that its work is saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from trust_jax.errors import Interrupted

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"
_SIGNALS = [number for number in signal.Signals if number.name in _NAMES]  # Windows has fewer.


def _interrupt(number: int) -> NoReturn:
    raise Interrupted(number)


@contextlib.contextmanager
def interruptible(handle: Callable[[int], None] = _interrupt) -> Iterator[None]:
    """Raises `Interrupted` at those signals, except for one that is ignored, as under nohup."""
    with contextlib.ExitStack() as stack:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                earlier = signal.signal(number, lambda received, _: handle(received))
                stack.callback(signal.signal, number, earlier)
        yield


@contextlib.contextmanager
def between_frames[Frame](frames: Iterator[Frame], *, ends: bool) -> Iterator[Iterator[Frame]]:
    """Holds a signal back until the frame in hand is finished. A second one is not held.

    Args:
        frames: They must be taken in this thread. Only the main thread receives signals.
        ends: Whether the signal is the frames' proper end, as it is a camera's. If not, taking
            the next frame raises `Interrupted`.
    """
    received: list[int] = []
    is_waiting = False

    def on_signal(number: int) -> None:
        received.append(number)
        if is_waiting or len(received) > 1:
            raise Interrupted(number)

    def taken() -> Iterator[Frame]:
        nonlocal is_waiting
        with contextlib.suppress(Interrupted):
            while not received:
                is_waiting = True
                frame = next(frames, None)
                is_waiting = False
                if frame is None:
                    return
                yield frame
        is_waiting = False
        if not ends:
            raise Interrupted(received[0])

    with interruptible(on_signal):
        yield taken()
