"""Cameras, pipes and URLs: how they are named, and keeping up with them."""

import dataclasses
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import monotonic, sleep

from trust_jax.errors import InputError

DEFAULT_FPS = 25.0
"""For input that carries no times, as in FFmpeg."""

VIDEO_SUFFIXES = frozenset(
    {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
"""What counts as a video inside a folder. A file given by name may have any suffix."""

_DEVICE_FORMATS = ("avfoundation", "dshow", "lavfi", "v4l2")
_URL = re.compile(r"([a-z][a-z0-9+.-]*://)(.*)", re.IGNORECASE | re.DOTALL)
# The host, provided that no later "@" shows it to be part of a password.
_HOST = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?)(?:[/?#][^@]*)?")
_MAX_SPEED = 1.05  # A little over real time, so that a backlog or a fast clock is caught up with.
_MAX_PAUSE_SECONDS = 1.0

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Stream:
    """An input that can be read only once. As text, it is safe to show and to store.

    Attributes:
        address: A URL, FORMAT:DEVICE, the path of a device or a pipe, or "-" for standard input.
        every_frame: Makes a live source wait for its reader, so that no frame is dropped.
        live: Takes it for a camera even if it is a pipe, comes over HTTP or has a length.
    """

    address: str = dataclasses.field(repr=False)
    every_frame: bool = False
    live: bool = False

    def __str__(self) -> str:
        return "standard input" if self.address == "-" else without_secrets(self.address)

    @property
    def is_pipe(self) -> bool:
        """Whether another program sends it, which may be passing on a file or a camera."""
        return self.address == "-" or (_exists(self.address) and Path(self.address).is_fifo())

    @property
    def scheme(self) -> str:
        """A URL's, such as "rtsp"; otherwise empty."""
        return self.address.partition(":")[0].lower() if _URL.match(self.address) else ""

    def ffmpeg_input(self) -> tuple[str, str | None]:
        """Returns FFmpeg's name for it, and a device's format."""
        kind, _, rest = self.address.partition(":")
        if self.address == "-":  # Unlike "pipe:", it can seek in a file, as a phone's MP4 needs.
            return "fd:", None
        if self.scheme:
            return f"{self.scheme}:{rest}", None
        if kind in _DEVICE_FORMATS:
            return rest, kind
        return str(Path(self.address).absolute()), None


Input = Path | Stream


def parse_input(source: str | os.PathLike, every_frame: bool = False, live: bool = False) -> Input:
    """Tells a stream from a file or a folder, which need not exist."""
    text = os.path.expanduser(source)  # noqa: PTH111 (a Path would lose the // of a URL)
    path = Path(text)
    is_device = text.startswith(tuple(f"{kind}:" for kind in _DEVICE_FORMATS))
    is_address = text == "-" or is_device or _URL.match(text)
    if _exists(text):
        is_address = path.is_fifo() or path.is_char_device()
    return Stream(text, every_frame, live) if is_address else path


def parse_inputs(
    given: str | os.PathLike | Iterable[str | os.PathLike],
    every_frame: bool = False,
    live: bool = False,
) -> list[Input]:
    """Returns the files and streams that one name, or a list of them, stands for."""
    names = [given] if isinstance(given, str | os.PathLike) else list(given)
    found = [parse_input(name, every_frame, live) for name in names]
    if not found:
        raise InputError("Give at least one input.")
    for path in found:
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"{path} does not exist.")
    return found


def _exists(address: str) -> bool:
    """Unlike `Path.exists`, it does not raise for an address too long to be a file's name."""
    return os.path.exists(address)  # noqa: PTH110


def without_secrets(address: str) -> str:
    """Keeps a URL's scheme and host. Cameras put passwords and keys in the path and query too."""
    if not (url := _URL.match(address)):
        return address
    host = _HOST.fullmatch(url[2])
    return url[1] + (host[1] if host else "...")


def timed_by_arrival[Item](frames: Iterator[Item]) -> Iterator[tuple[float, Item]]:
    """Times frames by the clock, from the first, for a format without timestamps."""
    first = None
    for frame in frames:
        now = monotonic()
        first = first or now
        yield now - first, frame


def keeping_up[Item](
    frames: Iterator[tuple[float, Item]], name: str, started: float, declared: float
) -> Iterator[tuple[float, Item]]:
    """Yields every frame of the `declared` seconds, and after those always the newest.

    A file may declare its whole length, and a camera declares none or its first fragment's.

    Args:
        frames: With their times.
        name: For messages.
        started: When the source was opened, by `time.monotonic`.
        declared: Negative if the source declares no length.
    """
    for time, frame in frames:
        if time > declared:
            yield from _newest((time, frame), _in_real_time(frames, started), name)
            return
        yield time, frame


def _in_real_time[Item](
    frames: Iterator[tuple[float, Item]], started: float
) -> Iterator[tuple[float, Item]]:
    """Holds back frames that arrive early, as a player does."""
    for time, frame in frames:
        early = started + time / _MAX_SPEED - monotonic()
        started -= max(early - _MAX_PAUSE_SECONDS, 0)  # The source's clock jumped ahead.
        sleep(min(max(early, 0), _MAX_PAUSE_SECONDS))
        yield time, frame


def _newest[Item](first: Item, frames: Iterator[Item], name: str) -> Iterator[Item]:
    """Yields `first` and then always the newest of `frames`, which a thread keeps reading."""
    changed, unwanted = threading.Condition(), threading.Event()
    latest: list[Item] = []
    dropped, ended, failure = 0, False, None

    def read() -> None:
        nonlocal dropped, ended, failure
        try:
            for frame in frames:
                if unwanted.is_set():
                    break
                with changed:
                    dropped += len(latest)
                    latest[:] = [frame]
                    changed.notify()
        except Exception as error:
            failure = error
        with changed:
            ended = True
            changed.notify()

    def take() -> Item | None:
        with changed:
            changed.wait_for(lambda: latest or ended)
            return latest.pop() if latest else None

    # A daemon, because nothing can interrupt a read from a silent pipe.
    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        yield first
        while (frame := take()) is not None:
            yield frame
        if failure:
            raise failure
    finally:
        unwanted.set()
        reader.join(_MAX_PAUSE_SECONDS)
        if dropped:
            message = "%s is live: %d frames were dropped to keep up. --every_frame drops none."
            logger.warning(message, name, dropped)
