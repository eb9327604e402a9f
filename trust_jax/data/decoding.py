"""From a container's packets to upright, timed pictures, through any damage."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Iterator
from time import monotonic

import av
import numpy as np
from av.container import InputContainer

from trust_jax.data.images import check_frame_size
from trust_jax.types import Image

LENGTH_TOLERANCE = 0.5
"""Seconds by which a whole video may differ from its declared length."""

# A source is no camera if it keeps up this speed until it is this far ahead of the clock.
_FILE_SPEED, _FILE_LEAD_SECONDS = 1.25, 60.0
_SPEED_CHECK_SECONDS = 1.0
_FAST_CAMERA_FPS = 120  # What a source without timestamps may be running at.
_MAX_READ_AHEAD_BYTES = 2**28

Packets = Iterator[av.Packet | None]
"""A final None stands for a part that could not be read."""

logger = logging.getLogger(__name__)


def demux(container: InputContainer, stream: av.VideoStream) -> Packets:
    """Yields the stream's packets that hold data."""
    try:
        yield from (packet for packet in container.demux(stream) if packet.size)
    except av.FFmpegError:
        yield None


def outruns_a_camera(packets: Packets, is_timed: bool) -> tuple[bool, Packets]:
    """Tells a file that is sent down a pipe from a live source, by reading ahead.

    A camera's backlog comes quickly too, but then it slows to real time.

    Returns:
        Whether `packets` came too fast to be live, and all of them again.
    """
    held: deque[av.Packet | None] = deque()
    started = checked = monotonic()
    is_file, size, footage, footage_checked, stamp = True, 0, 0.0, 0.0, None
    for packet in packets:
        held.append(packet)
        if packet is None:
            break
        now, size, earlier = monotonic(), size + packet.size, stamp
        stamp = packet.dts if is_timed else None
        if earlier is None or stamp is None or not packet.time_base:
            footage += 1 / _FAST_CAMERA_FPS
        else:  # Clipped, because a clock may jump.
            footage += min(max(float((stamp - earlier) * packet.time_base), 0), 1)
        if footage > now - started + _FILE_LEAD_SECONDS or size > _MAX_READ_AHEAD_BYTES:
            break
        if now - checked >= _SPEED_CHECK_SECONDS:
            if footage - footage_checked < _FILE_SPEED * (now - checked):
                is_file = False
                break
            checked, footage_checked = now, footage
    return is_file, itertools.chain((held.popleft() for _ in range(len(held))), packets)


def decode(
    stream: av.VideoStream, packets: Packets, name: str, duration: float, fps: float
) -> Iterator[av.VideoFrame]:
    """Yields the frames that can be decoded, and reports those that cannot."""
    count, first_damage, damaged, start, end = 0, None, False, math.inf, -math.inf
    with stream.container as container:
        for frames in _decode_packets(stream, packets):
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
    stream: av.VideoStream, packets: Packets
) -> Iterator[list[av.VideoFrame] | None]:
    """Yields each packet's frames, or None for a packet that cannot be read."""

    def decoded(packet: av.Packet | None) -> list[av.VideoFrame] | None:
        try:
            return stream.decode(packet)
        except av.FFmpegError:
            return None

    frames = None
    for packet, following in itertools.pairwise(itertools.chain(packets, [None])):
        is_cut_short = packet is None or (packet.is_corrupt and following is None)
        frames = None if is_cut_short else decoded(packet)
        yield frames
    if frames is not None:  # After a cut, the frames that the decoder holds lie beyond a gap.
        yield decoded(None)


def _upright(image: np.ndarray, matrix: np.ndarray) -> Image:
    """Applies FFmpeg's display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = matrix[:5]
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return np.ascontiguousarray(image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
