"""Frames from a video, a camera, a folder of images or one image."""

import itertools
import logging
import math
import os
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from trust_jax.data.images import (
    IMAGE_SUFFIXES,
    ToneMap,
    list_files,
    note_unread_images,
    read_image,
)
from trust_jax.data.video import decoding
from trust_jax.data.video.connection import LENGTH_TOLERANCE, Connection
from trust_jax.data.video.streams import (
    DEFAULT_FPS,
    Stream,
    keeping_up,
    parse_input,
    timed_by_arrival,
)
from trust_jax.errors import CutShort, InputError

if TYPE_CHECKING:  # It imports JAX, which `render` and `export` need not wait for.
    from trust_jax.types import Images

VideoSource = str | os.PathLike | Stream | IO[bytes]

logger = logging.getLogger(__name__)


class Video(NamedTuple):
    """An open source whose first frame has been decoded without error.

    Attributes:
        frames: Seconds from the first frame, and the image. After the last frame of a stream
            that ended early, it raises `CutShort`.
        fps: The mean frame rate.
        num_frames: As the file declares it, so fit for a progress bar only; None when unknown.
        is_live: Whether it comes at its own pace, and drops the frames that are not taken in time.
    """

    frames: Images
    fps: float
    num_frames: int | None
    is_live: bool = False


def read_video(
    source: VideoSource, *, fps: float | None = None, every_frame: bool = False, live: bool = False
) -> "Images":
    """Yields the time in seconds and the upright RGB image of each frame.

    A damaged file gives the frames that can be decoded, and logs where the damage is. From a
    camera or another live stream, each frame yielded is the newest there is.

    Args:
        source: The path of a video, a folder of frames or an image; an open video file; or a
            URL, a pipe, a camera such as /dev/video0 or avfoundation:0, or "-" for standard input.
        fps: Spaces the frames evenly at this rate. By default a video keeps its own timestamps,
            and images come at `DEFAULT_FPS`.
        every_frame: Makes a live source wait, so that no frame is dropped.
        live: Takes a pipe, a video over HTTP or any URL with a length for a camera. By default
            those are read whole.

    Raises:
        CutShort: After the last frame of a URL, a pipe or a camera that ended early.
    """
    if isinstance(source, str | os.PathLike):
        source = parse_input(source, every_frame, live)
    return open_video(source, fps=fps).frames


def open_video(source: VideoSource, *, fps: float | None = None) -> Video:
    """Like `read_video`, with the frame rate and length."""
    if fps is not None and not 0 < fps < math.inf:
        raise InputError(f"fps must be positive, not {fps}.")
    if isinstance(source, str | os.PathLike):
        source = parse_input(source)
    name = str(source if isinstance(source, Path | Stream) else getattr(source, "name", "The file"))
    if isinstance(source, Path):
        video = _open_path(source, fps)
    else:
        video = _open_container(source, name, fps)
    first = next(video.frames, None)
    if first is None:
        raise InputError(f"{name} has no frame that can be decoded.")
    return video._replace(frames=itertools.chain([first], video.frames))


def _open_path(path: Path, fps: float | None) -> Video:
    if path.is_dir():
        files = list_files(path, IMAGE_SUFFIXES)
        if not files:
            kinds = " ".join(sorted(IMAGE_SUFFIXES))
            raise InputError(f"{path} holds no frames ({kinds}). Give any videos in it by name.")
        note_unread_images(path)
    elif not path.exists():
        raise InputError(f"{path} does not exist.")
    elif path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        files = [path]
    else:  # An absolute path, or FFmpeg would take the "12" of 12:30.mp4 for a protocol.
        return _open_container(str(path.absolute()), str(path), fps)
    rate, tone_map = fps or DEFAULT_FPS, ToneMap()
    frames = ((index / rate, read_image(file, tone_map)) for index, file in enumerate(files))
    return Video(frames, rate, len(files))


def _open_container(source: str | Stream | IO[bytes], name: str, fps: float | None) -> Video:
    connection = Connection(source, name)
    duration, rate = connection.duration, fps or connection.fps
    is_live = connection.is_live
    if isinstance(source, Stream):
        is_live = (is_live or source.live) and not source.every_frame
        duration = 0 if source.live else duration

    frames = decoding.timed(decoding.decode(connection), rate, evenly=fps is not None)
    if is_live:
        if fps is None and duration <= 0 and not connection.is_timed:
            frames = timed_by_arrival(frame for _, frame in frames)  # FFmpeg makes up 25 a second.
        declared = (duration + LENGTH_TOLERANCE) * connection.fps / rate if duration > 0 else -1
        frames = keeping_up(frames, name, connection.opened, declared)
    length = connection.num_frames or round(duration * connection.fps)
    images = decoding.images(frames, name)
    if not isinstance(source, Stream):
        images = _logging_an_early_end(images)
    return Video(images, rate, length if length > 0 else None, is_live and duration <= 0)


def _logging_an_early_end(frames: Images) -> Images:
    try:
        yield from frames
    except CutShort as error:
        logger.warning("%s", error)
