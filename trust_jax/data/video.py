"""Frames from a video, a camera, a folder of pictures or one picture."""

import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import IO, NamedTuple

import av

from trust_jax.data import decoding
from trust_jax.data.images import IMAGE_SUFFIXES, check_frame_size, list_files, read_image
from trust_jax.data.streams import Stream, keeping_up, parse_input, timed_by_arrival
from trust_jax.errors import InputError
from trust_jax.types import Image

DEFAULT_FPS = 25.0
"""For input that carries no times, as in FFmpeg."""

VIDEO_SUFFIXES = frozenset(
    {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
"""What counts as a video inside a folder. A file given by name may have any suffix."""

_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")  # FFmpeg would play a text file as a video.

Source = str | os.PathLike | Stream | IO[bytes]


class Video(NamedTuple):
    """An open source whose first frame has been decoded without error.

    Attributes:
        frames: Seconds from the first frame, and the picture.
        fps: The mean frame rate.
        num_frames: As the file declares it, so fit for a progress bar only; None when unknown.
    """

    frames: Iterator[tuple[float, Image]]
    fps: float
    num_frames: int | None


def read_video(
    source: Source, *, fps: float | None = None, every_frame: bool = False
) -> Iterator[tuple[float, Image]]:
    """Yields the time in seconds and the upright RGB picture of each frame.

    A damaged video gives the frames that can be decoded, and logs where the damage is. From a
    camera or another live stream, each frame yielded is the newest there is.

    Args:
        source: The path of a video, a folder of frames or an image; an open video file; or a
            URL, a pipe, a camera such as /dev/video0 or avfoundation:0, or "-" for standard input.
        fps: Spaces the frames evenly at this rate. By default a video keeps its own timestamps,
            and pictures come at `DEFAULT_FPS`.
        every_frame: Makes a live source wait, so that no frame is dropped.
    """
    if isinstance(source, str | os.PathLike):
        source = parse_input(source, every_frame)
    return open_video(source, fps=fps).frames


def open_video(source: Source, *, fps: float | None = None) -> Video:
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
            raise InputError(f"{path} holds no frames ({' '.join(sorted(IMAGE_SUFFIXES))}).")
    elif not path.exists():
        raise InputError(f"{path} does not exist.")
    elif path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        files = [path]
    else:  # An absolute path, or FFmpeg would take the "12" of 12:30.mp4 for a protocol.
        return _open_container(str(path.absolute()), str(path), fps)
    rate = fps or DEFAULT_FPS
    return Video(((i / rate, read_image(file)) for i, file in enumerate(files)), rate, len(files))


def _open_container(source: str | Stream | IO[bytes], name: str, fps: float | None) -> Video:
    started = monotonic()
    arguments = source.av_arguments() if isinstance(source, Stream) else {"file": source}
    try:
        container = av.open(mode="r", metadata_errors="replace", **arguments)
    except (av.FFmpegError, ValueError) as error:
        # Not chained, because PyAV's error quotes the address with its password.
        reason = getattr(error, "strerror", error)
        raise InputError(f"{name} cannot be read as a video: {reason}.") from None
    stream = _video_stream(container, name)
    # A bare stream has no timestamps to take a mean of, but its header may state the rate.
    mean_rate = None if stream.start_time is None else stream.average_rate
    own_fps = float(mean_rate or stream.guessed_rate or DEFAULT_FPS)
    if stream.duration and stream.time_base:
        duration = float(stream.duration * stream.time_base)
    else:
        duration = (container.duration or 0) / av.time_base

    packets = decoding.demux(container, stream)
    is_timed = _has_timestamps(container.format)
    may_be_live = isinstance(source, Stream) and not source.every_frame
    if may_be_live and isinstance(source, Stream) and source.is_pipe:
        is_file, packets = decoding.outruns_a_camera(packets, is_timed)
        may_be_live = not is_file
    decoded = decoding.decode(stream, packets, name, duration, own_fps)
    frames: Iterator[tuple[float, av.VideoFrame]]
    if fps is not None:
        frames = ((index / fps, frame) for index, frame in enumerate(decoded))
    elif may_be_live and duration <= 0 and not is_timed:
        frames = timed_by_arrival(decoded)  # FFmpeg would make up 25 frames a second.
    else:
        frames = decoding.timed(decoded, own_fps)
    if may_be_live:
        declared = (duration + decoding.LENGTH_TOLERANCE) * own_fps / (fps or own_fps)
        frames = keeping_up(frames, name, started, declared if duration > 0 else -1)
    length = stream.frames or round(duration * own_fps)
    return Video(decoding.pictures(frames, name), fps or own_fps, length if length > 0 else None)


def _has_timestamps(form: av.ContainerFormat) -> bool:
    """Pictures sent one after another, as in "jpeg_pipe", have none, but lack the flag."""
    is_flagged = av.format.Flags.no_timestamps in av.format.Flags(form.flags)
    return not (is_flagged or form.name.endswith("_pipe"))


def _video_stream(container: av.container.InputContainer, name: str) -> av.VideoStream:
    for stream in container.streams.video:
        is_cover = stream.disposition & av.stream.Disposition.attached_pic
        if stream.codec_context and stream.codec_context.name not in _TEXT_CODECS and not is_cover:
            check_frame_size(name, stream.width, stream.height)
            return stream
    raise InputError(f"{name} holds no video.")
