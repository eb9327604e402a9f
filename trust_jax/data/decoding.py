"""From a container's packets to upright, timed pictures, through any damage."""

import logging
import math
from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer

from trust_jax.data.images import check_frame_size
from trust_jax.types import Image

LENGTH_TOLERANCE = 0.5
"""Seconds by which a whole video may differ from its declared length."""

logger = logging.getLogger(__name__)


def decode(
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
    if count and (damaged or 0 < end - start < duration - LENGTH_TOLERANCE):
        message = "%s is truncated or damaged: it stopped after %d frames, at %.2f s."
        logger.warning(message, name, count, max(end - start, 0))
    elif count and first_damage is not None:
        message = "%s is damaged from frame %d; frames that cannot be decoded are left out."
        logger.warning(message, name, first_damage)


def timed(frames: Iterator[av.VideoFrame], fps: float) -> Iterator[tuple[float, av.VideoFrame]]:
    """Gives frames times that start at 0 and always rise."""
    time, offset = -1 / fps, None
    for frame in frames:
        if frame.pts is not None and offset is not None and frame.time + offset > time:
            time = frame.time + offset
        else:  # The first frame, no timestamp, or a clock that jumped back.
            time += 1 / fps
            offset = None if frame.pts is None else time - frame.time
        yield time, frame


def pictures(
    frames: Iterator[tuple[float, av.VideoFrame]], name: str
) -> Iterator[tuple[float, Image]]:
    """Converts frames to RGB, and turns them upright."""
    matrix = None
    reformatter = av.video.reformatter.VideoReformatter()
    for time, frame in frames:
        check_frame_size(name, frame.width, frame.height)  # It may change along the way.
        if matrix is None:
            side_data = frame.side_data.get("DISPLAYMATRIX")
            matrix = np.frombuffer(bytes(side_data), np.int32) if side_data else np.eye(3).ravel()
        image = reformatter.reformat(frame, format="rgb24").to_ndarray()
        yield time, _upright(image, matrix)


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


def _upright(image: np.ndarray, matrix: np.ndarray) -> Image:
    """Applies FFmpeg's display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = matrix[:5]
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return np.ascontiguousarray(image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
