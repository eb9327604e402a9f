"""From packets to upright, timed images, through any damage."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from trust_jax.data.images import ToneMap, check_frame_size
from trust_jax.data.video.connection import LENGTH_TOLERANCE, Connection, Outage, read_packets
from trust_jax.data.video.streams import Stream
from trust_jax.errors import CutShort, InputError

if TYPE_CHECKING:
    from trust_jax.types import Image, Images

_CLOCK_PERIOD = 2**32  # In ticks. The 33 bits of an MPEG clock wrap at a multiple of it.
# Colour matrices, as H.273 numbers them.
_UNTAGGED, _BT2020_CONSTANT_LUMINANCE = (2, 3), 10

logger = logging.getLogger(__name__)


def decode(connection: Connection) -> Iterator[av.VideoFrame | Outage]:
    """Yields the frames that can be decoded, and logs those that cannot.

    Raises:
        CutShort: After the last frame, if there should have been more.
    """
    decoder, count, fault = _Decoder(connection), 0, None
    first_damage, failures = None, 0
    try:
        for packet in read_packets(connection):
            if isinstance(packet, Outage):
                frames = decoder.flush(is_cut=True)
                yield from frames
                yield packet
                decoder = _Decoder(packet.connection)
            else:
                try:
                    frames, failures = decoder.decode(packet), 0
                except av.FFmpegError:
                    frames, failures = [], failures + 1
                    first_damage = count if first_damage is None else first_damage
                yield from frames
            count += len(frames)
    except CutShort as cause:
        fault = str(cause)
    if failures > max(LENGTH_TOLERANCE * connection.fps, 1):  # A download's unfilled space.
        fault = fault or "it is truncated or damaged"
    frames = decoder.flush(is_cut=bool(fault))
    yield from frames
    count += len(frames)
    if fault and not count and "mp4" in connection.format and isinstance(connection.source, Stream):
        raise InputError(
            f"{connection.name} gave no frame. An MP4 with its index at the end cannot be read "
            "from a pipe, or from a server without range requests. Save it to a file first."
        )
    if count and fault:
        advice = "Get a whole copy." if connection.is_file else "Check its source."
        raise CutShort(f"{connection.name} stopped after {count} frames: {fault}. {advice}")
    if count and first_damage is not None:
        message = "%s is damaged from frame %d; frames that cannot be decoded are left out."
        logger.warning(message, connection.name, first_damage)


class _Decoder:
    """Decodes packets into frames whose timestamps are in the order in which they are shown."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._codec = connection, connection.decoder
        # Those of the frames that the codec holds; None once the stream has reordered its own.
        self._stamps: deque[int] | None = deque()
        self._last_sent: int | None = None
        self._last_shown: float | None = None

    def decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        frames = self._codec.decode(packet)
        if packet is not None and self._stamps is not None:
            if packet.pts is None or (self._last_sent is not None and packet.pts < self._last_sent):
                self._stamps = None
            elif not packet.is_discard:
                self._stamps.append(packet.pts)
                if len(self._stamps) > self._codec.reorder_depth + 1:  # A frame was lost.
                    self._stamps.popleft()
            self._last_sent = packet.pts
        for frame in frames:
            frame.time_base = self._connection.time_base
            if self._connection.format == "avi":  # It stores decoding times only.
                frame.pts = frame.dts
            elif self._stamps and self._codec.reorder_depth:
                # A bare stream that was copied into a container is stamped in decoding order.
                frame.pts = self._stamps.popleft()
        if frames and packet is not None:
            self._last_shown = frames[-1].time
        return frames

    def flush(self, is_cut: bool) -> list[av.VideoFrame]:
        """Returns the frames that the codec holds. After a cut, some lie beyond a gap."""
        try:
            frames = self.decode(None)
        except av.FFmpegError:
            return []
        if is_cut:
            times = [self._last_shown, *(frame.time for frame in frames)]
            for index, (before, time) in enumerate(itertools.pairwise(times)):
                if before is None or time is None or time - before > 1.5 / self._connection.fps:
                    return frames[:index]
        return frames


def timed(
    frames: Iterator[av.VideoFrame | Outage], fps: float, *, evenly: bool = False
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Gives frames times that start at 0, always rise, and run on through an outage."""
    interval = 1 / Fraction(fps)  # Fractions, so that no error builds up over months.
    time, stamp, outage = -interval, None, 0.0
    for frame in frames:
        if isinstance(frame, Outage):
            stamp, outage = None, outage + frame.seconds * (time >= 0)
            continue
        step = max(interval, Fraction(outage))  # Without timestamps, or if the clock was reset.
        if not evenly and stamp is not None and frame.pts is not None and frame.time_base:
            ticks = frame.pts - stamp
            if ticks < -_CLOCK_PERIOD / 2 and ticks % _CLOCK_PERIOD * frame.time_base < 60:
                ticks %= _CLOCK_PERIOD
            if ticks > 0:
                step = ticks * frame.time_base
        time, stamp, outage = time + step, frame.pts, 0.0
        yield float(time), frame


def images(frames: Iterator[tuple[float, av.VideoFrame]], name: str) -> Images:
    """Converts frames to 8-bit RGB, and turns them upright."""
    matrix, reformatter, tone_map = None, VideoReformatter(), ToneMap()
    for time, frame in frames:
        check_frame_size(name, frame.width, frame.height)  # It may change along the way.
        if matrix is None:
            side_data = frame.side_data.get("DISPLAYMATRIX")
            matrix = np.frombuffer(bytes(side_data), np.int32) if side_data else np.eye(3).ravel()
        try:
            converted = reformatter.reformat(
                frame, format=_pixel_format(frame.format), src_colorspace=_colour_matrix(frame)
            )
        except av.FFmpegError:
            raise InputError(
                f"{name} has colours that FFmpeg cannot convert to RGB ({frame.format.name}, "
                f"colour matrix {frame.colorspace}). Export it with BT.709 colours."
            ) from None
        yield time, _upright(tone_map(np.atleast_3d(converted.to_ndarray())), matrix)


def _pixel_format(source: av.VideoFormat) -> str:
    """Keeps the transparency, and a sensor's counts, for the tone map."""
    bits = source.components[0].bits
    if source.name.startswith("gray") and 12 <= bits <= 16:
        return "gray16le"
    is_deep = source.is_rgb and bits == 16
    if source.has_palette or any(component.is_alpha for component in source.components):
        return "rgba64le" if is_deep else "rgba"
    return "rgb48le" if is_deep else "rgb24"


def _colour_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """Returns the matrix to use in place of the frame's own, if any."""
    if frame.colorspace == _BT2020_CONSTANT_LUMINANCE:  # FFmpeg has only its near relative.
        return Colorspace.BT2020
    if frame.colorspace in _UNTAGGED and not frame.format.is_rgb:
        short, long = sorted((frame.width, frame.height))
        return Colorspace.ITU709 if long >= 1280 or short >= 720 else Colorspace.ITU601
    return None


def _upright(image: np.ndarray, matrix: np.ndarray) -> Image:
    """Applies FFmpeg's display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = matrix[:5]
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return np.ascontiguousarray(image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
