"""Frames from a video, a folder of pictures or one picture."""

import itertools
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from trust_jax.data.images import IMAGE_SUFFIXES, check_frame_size, list_files, read_image
from trust_jax.errors import InputError
from trust_jax.types import Image

DEFAULT_FPS = 25.0
"""For input that carries no times, as in FFmpeg."""

VIDEO_SUFFIXES = frozenset(
    {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
"""What counts as a video inside a folder. A file given by name may have any suffix."""

_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")  # FFmpeg would play a text file as a video.
_END_TOLERANCE = 0.5  # Seconds by which a whole video may fall short of its declared length.

logger = logging.getLogger(__name__)

Source = str | os.PathLike | IO[bytes]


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


def read_video(source: Source, *, fps: float | None = None) -> Iterator[tuple[float, Image]]:
    """Yields the time in seconds and the upright RGB picture of each frame.

    A damaged video gives the frames that can be decoded, and logs where the damage is.

    Args:
        source: The path of a video, a folder of frames or an image; or an open video file.
        fps: Spaces the frames evenly at this rate. By default a video keeps its own timestamps,
            and pictures come at `DEFAULT_FPS`.
    """
    return open_video(source, fps=fps).frames


def open_video(source: Source, *, fps: float | None = None) -> Video:
    """Like `read_video`, with the frame rate and length."""
    if fps is not None and not 0 < fps < math.inf:
        raise InputError(f"fps must be positive, not {fps}.")
    if isinstance(source, str | os.PathLike):
        name = str(source)
        video = _open_path(Path(source), fps)
    else:
        name = str(getattr(source, "name", "The file"))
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
    elif path.is_file() and path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        files = [path]
    else:  # An absolute path, or FFmpeg would take the "12" of 12:30.mp4 for a protocol.
        return _open_container(str(path.absolute()), str(path), fps)
    rate = fps or DEFAULT_FPS
    return Video(((i / rate, read_image(file)) for i, file in enumerate(files)), rate, len(files))


def _open_container(file: str | IO[bytes], name: str, fps: float | None) -> Video:
    try:
        container = av.open(file, "r", metadata_errors="replace")
    except av.FFmpegError as error:
        raise InputError(f"{name} cannot be read as a video: {error.strerror}.") from error
    streams = [
        stream
        for stream in container.streams.video
        if stream.codec_context
        and stream.codec_context.name not in _TEXT_CODECS
        and not stream.disposition & av.stream.Disposition.attached_pic
    ]
    if not streams:
        raise InputError(f"{name} holds no video.")
    stream = streams[0]
    check_frame_size(name, stream.width, stream.height)
    # A bare stream has no timestamps to take a mean of, but its header may state the rate.
    mean_rate = None if stream.start_time is None else stream.average_rate
    own_fps = float(mean_rate or stream.guessed_rate or DEFAULT_FPS)
    if stream.duration and stream.time_base:
        duration = float(stream.duration * stream.time_base)
    else:
        duration = (container.duration or 0) / av.time_base
    frames = _pictures(_decode(container, stream, name, duration, own_fps), own_fps)
    if fps is not None:
        frames = ((index / fps, image) for index, (_, image) in enumerate(frames))
    return Video(frames, fps or own_fps, stream.frames or round(duration * own_fps) or None)


def _decode(
    container: InputContainer, stream: av.VideoStream, name: str, duration: float, fps: float
) -> Iterator[av.VideoFrame]:
    """Yields the frames that can be decoded, and reports those that cannot."""
    count, first_damage, damaged, start, end = 0, None, False, math.inf, -math.inf
    with container:
        for frames in _decode_packets(container, stream):
            damaged = frames is None
            if damaged and first_damage is None:
                first_damage = count
            for frame in frames or ():
                frame.time_base = stream.time_base
                if container.format.name == "avi":  # It stores decoding times only.
                    frame.pts = frame.dts
                if frame.pts is None or not frame.time_base:
                    end += 1 / fps
                else:
                    shown_for = max(float(frame.duration * frame.time_base), 1 / fps)
                    start, end = min(start, frame.time), max(end, frame.time + shown_for)
                count += 1
                yield frame
    if count and (damaged or 0 < end - start < duration - _END_TOLERANCE):
        message = "%s is truncated or damaged: it stopped after %d frames, at %.2f s."
        logger.warning(message, name, count, max(end - start, 0))
    elif count and first_damage is not None:
        message = "%s is damaged from frame %d; frames that cannot be decoded are left out."
        logger.warning(message, name, first_damage)


def _decode_packets(
    container: InputContainer, stream: av.VideoStream
) -> Iterator[list[av.VideoFrame] | None]:
    """Yields each packet's frames, or None for a packet that cannot be read."""
    packets = (packet for packet in container.demux(stream) if packet.size)
    frames = None
    try:
        following = next(packets, None)
        while (packet := following) is not None:
            following = next(packets, None)
            try:
                is_cut_short = packet.is_corrupt and following is None
                frames = None if is_cut_short else stream.decode(packet)
            except av.FFmpegError:
                frames = None
            yield frames
        if frames is not None:  # After a cut, the frames that the decoder holds lie beyond a gap.
            yield stream.decode(None)
    except av.FFmpegError:
        yield None


def _pictures(frames: Iterator[av.VideoFrame], fps: float) -> Iterator[tuple[float, Image]]:
    """Turns frames upright, and gives them times that start at 0 and always rise."""
    time, offset, matrix = -1 / fps, None, None
    reformatter = av.video.reformatter.VideoReformatter()
    for frame in frames:
        if frame.pts is not None and offset is not None and frame.time + offset > time:
            time = frame.time + offset
        else:  # The first frame, no timestamp, or a clock that jumped back.
            time += 1 / fps
            offset = None if frame.pts is None else time - frame.time
        if matrix is None:
            side_data = frame.side_data.get("DISPLAYMATRIX")
            matrix = np.frombuffer(bytes(side_data), np.int32) if side_data else np.eye(3).ravel()
        image = reformatter.reformat(frame, format="rgb24").to_ndarray()
        yield time, _upright(image, matrix)


def _upright(image: np.ndarray, matrix: np.ndarray) -> Image:
    """Applies FFmpeg's display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = matrix[:5]
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return np.ascontiguousarray(image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
