"""Lets Ctrl-C end a stream as the end of a file would."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import TypeVar

Frame = TypeVar("Frame")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Stop(BaseException):
    """Breaks off the wait for a frame."""


@contextlib.contextmanager
def until_interrupted(frames: Iterator[Frame]) -> Iterator[Iterator[Frame]]:
    """Gives `frames` that end, between two frames, at Ctrl-C or SIGTERM. A second one raises.

    They must be taken in this thread. Only the main thread receives signals.
    """
    interrupted = waiting = False

    def on_signal(*_: object) -> None:
        nonlocal interrupted
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True
        if waiting:
            raise _Stop

    def taken() -> Iterator[Frame]:
        nonlocal waiting
        with contextlib.suppress(_Stop):
            while not interrupted:
                waiting = True
                frame = next(frames, None)
                waiting = False
                if frame is None:
                    return
                yield frame

    with contextlib.ExitStack() as stack:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, on_signal))
        yield taken()
