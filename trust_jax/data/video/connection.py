"""From a file or a stream to its video's packets: where it really ends, and reconnecting."""

import collections
import contextlib
import errno
import logging
import math
import re
import zlib
from collections.abc import Generator, Iterator
from time import monotonic, sleep
from typing import IO, Any, NamedTuple, cast
from urllib.error import HTTPError, URLError

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from trust_jax.data.images import check_frame_size
from trust_jax.data.video.http_body import HttpBody, request
from trust_jax.data.video.streams import DEFAULT_FPS, Stream
from trust_jax.errors import CutShort, InputError

LENGTH_TOLERANCE = 0.5
"""Seconds by which a whole video may differ from its declared length."""

_SILENCE_SECONDS = 30.0
_RECONNECT_SECONDS = 60.0
_RETRY_SECONDS = 1.0
_REMEMBERED_PACKETS = 2**16  # Of a stream that has no length.

_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")  # FFmpeg would play a text file as a video.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the transparency.
_PLAYLISTS = ("dash", "hls")
_HUNG_UP = "the connection was closed"
_NO_SEGMENT = "its next segment did not come"
_TS_PACKET_BYTES = (188, 192, 204)

logger = logging.getLogger(__name__)


class Connection:
    """One opening of a file or a stream.

    Attributes:
        duration: In seconds, as declared or as FFmpeg estimates it; 0 when unknown.
        end: The timestamp, in seconds, at which that duration is over.
        is_file: Whether all of it exists already, so that it can wait for its reader.
        is_live: Whether it is known to be a camera or a broadcast, which cannot wait.
        fault: Once `packets` has ended, why that was too early, or None.
        is_dropped: Whether connecting again may mend the fault.
        may_be_whole: Whether it may instead be a file whose server hangs up to mark the end.
    """

    def __init__(self, source: str | Stream | IO[bytes], name: str) -> None:
        self.source, self.name, self.opened = source, name, monotonic()
        self.scheme = source.scheme if isinstance(source, Stream) else ""
        self.fault: str | None = None
        self.is_dropped = self.may_be_whole = False
        self._body: HttpBody | None = None
        self._timeout = np.array(_SILENCE_SECONDS)  # An array, so that `_said_bye` can change it.
        try:
            self._container = self._open()
        except (av.FFmpegError, OSError, ValueError) as error:
            # Not chained, because PyAV's error quotes the address with its password.
            raise InputError(f"{name} cannot be read as a video: {_reason(error)}.") from None
        container, form = self._container, self._container.format
        self._stream = stream = _main_stream(container, name)
        self.format, self.time_base, self.num_frames = form.name, stream.time_base, stream.frames
        self.decoder = stream.cctx
        if self.decoder.name in _ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
            library = _ALPHA_DECODERS[self.decoder.name]
            self.decoder = cast(av.VideoCodecContext, av.CodecContext.create(library, "r"))
        # A bare stream has no timestamps to take a mean of, but its header may state the rate.
        mean_rate = None if stream.start_time is None else stream.average_rate
        self.fps = float(mean_rate or stream.guessed_rate or DEFAULT_FPS)
        self.duration = _seconds(stream) or (container.duration or 0) / av.time_base
        self.end = (container.start_time or 0) / av.time_base + self.duration
        # Images sent one after another, as in "jpeg_pipe", have no timestamps but lack the flag.
        is_untimed = av.format.Flags.no_timestamps in av.format.Flags(form.flags)
        self.is_timed = not (is_untimed or form.name.endswith("_pipe"))
        is_indirect = form.name in (*_PLAYLISTS, "rtsp", "sdp")
        self.is_file = self.duration > 0 if is_indirect else (container.size or 0) > 0
        # A pipe, or an HTTP response without a length, may just as well be passing on a file.
        is_download = self._body is not None and form.name != "mpjpeg"
        is_camera = isinstance(source, Stream) and not (source.is_pipe or is_download)
        self.is_live = is_camera and not self.is_file

    def _open(self) -> InputContainer:
        def opened(file: Any, form: str | None = None, **options: object) -> InputContainer:
            return av.open(
                file,
                mode="r",
                format=form,
                container_options={key: str(value) for key, value in options.items()},
                timeout=cast(float, self._timeout) if self.scheme else None,
            )

        source = self.source
        if not isinstance(source, Stream):
            return opened(source)
        file, form = source.ffmpeg_input()
        if form == "avfoundation":  # FFmpeg would ask for 29.97, and a camera needs an exact match.
            return opened(file, form, framerate=30)
        if source.scheme.startswith("rtsp"):  # UDP does not get through NAT and firewalls.
            return opened(file, rtsp_flags="prefer_tcp", allowed_media_types="video")
        if not source.scheme.startswith("http"):
            return opened(file, form)
        body = HttpBody(request(file, _SILENCE_SECONDS))
        is_hls = body.first_line.startswith(b"#EXTM3U")
        # A playlist needs its URL.
        if body.response.length is None and not (is_hls or body.first_line.startswith(b"<")):
            self._body = body
            return opened(body, "mpjpeg" if body.first_line.startswith(b"--") else None)
        body.response.close()
        # FFmpeg resumes at the byte where it stopped, if the server takes ranges.
        options = {"reconnect": 1, "reconnect_delay_max": int(_RECONNECT_SECONDS / 8)}
        if is_hls:  # FFmpeg 9.1 aborts the process if it reuses a connection to a lost server.
            options["http_persistent"] = 0
        return opened(file, None, **options)

    def packets(self, known_gaps: set[tuple[float, float]]) -> Generator[av.Packet]:
        """Yields the video's packets that hold data, then sets `fault` and closes.

        Args:
            known_gaps: Where a finished playlist jumped ahead before. FFmpeg skips a segment that
                does not come, so a new gap is added to these and counts as a drop.
        """
        error: BaseException | None = None
        count, is_partial, progress = 0, False, _SecondsRead(self.format)
        is_finished_playlist = self.is_file and self.scheme and self.format in _PLAYLISTS
        stamp, allowed_gap = math.inf, max(LENGTH_TOLERANCE, 3 / self.fps)
        # A camera may allow only one connection at a time.
        with self._container, self._body.response if self._body else contextlib.nullcontext():
            try:
                for packet in self._demux():
                    progress.add(packet)
                    if packet.stream_index != self._stream.index or not packet.size:
                        continue
                    before, stamp = stamp, _stamp(packet)
                    if is_finished_playlist and stamp - before > allowed_gap:
                        if (before, stamp) not in known_gaps:
                            known_gaps.add((before, stamp))
                            self.fault, self.is_dropped = _NO_SEGMENT, True
                            return
                        logger.warning("%s has no frames for %.1f s.", self.name, stamp - before)
                        allowed_gap = 2 * (stamp - before)  # Its frame rate may vary that much.
                    count, is_partial = count + 1, packet.is_corrupt
                    yield packet
            except av.FFmpegError as caught:
                error = caught
            if self._body and (self._body.error or self._body.is_closed):
                error = self._body.error
            if error and not isinstance(error, av.FFmpegError | OSError):
                raise error
            self._judge_end(count, error, is_partial, progress)

    def _demux(self) -> Iterator[av.Packet]:
        heard = monotonic()
        while True:
            try:
                for packet in self._container.demux():
                    yield packet
                    heard = monotonic()
                return
            except av.BlockingIOError:  # EAGAIN: the camera has no new frame yet.
                if monotonic() - heard > _SILENCE_SECONDS:
                    raise
                sleep(0.005)

    def _judge_end(
        self, count: int, error: BaseException | None, is_partial: bool, progress: _SecondsRead
    ) -> None:
        """FFmpeg reports most early ends as ordinary ones, so each format gives other evidence."""
        form = self.format.partition(",")[0]
        size = self._body.size if self._body else self._container.size
        # Other lengths are FFmpeg's guesses from the bit rate, which it writes into each stream.
        is_declared = self.duration > 0 and (
            form in (*_PLAYLISTS, "rtsp", "asf", "mxf")
            or (form == "avi" and 0 < self.num_frames < 2**30)  # Written to a pipe, it claims that.
            or (form in ("matroska", "flv") and not self._stream.duration)
        )
        is_short = is_declared and progress.falls_short_of(self.duration)
        if form == "mov":  # Its index is exact, whatever its edit lists do to its length.
            is_declared = True
            is_short = count < sum(entry.size > 0 for entry in self._stream.index_entries)
        elif form == "mpegts" and size:
            is_short = all(size % packet_bytes for packet_bytes in _TS_PACKET_BYTES)
        may_have_more = is_short or not is_declared

        if error and not isinstance(error, av.InvalidDataError):
            is_hang_up = self.scheme and getattr(error, "errno", None) == errno.EIO
            self.fault, self.is_dropped = _HUNG_UP if is_hang_up else _reason(error), True
            if is_hang_up and self._body and not (is_short or is_partial):
                self.may_be_whole = True
        elif form in _PLAYLISTS and may_have_more:
            self.fault, self.is_dropped = _NO_SEGMENT, True
        elif form == "rtsp":
            if may_have_more and not self._said_bye():
                self.fault, self.is_dropped = _HUNG_UP, True
        # FFmpeg takes the boundary that closes a multipart stream for invalid data.
        elif is_short or is_partial or (error and may_have_more and form != "mpjpeg"):
            self.fault = "it is truncated or damaged"

    def _said_bye(self) -> bool:
        """Tells an RTSP server's goodbye from a lost connection, which FFmpeg both calls EOF.

        Only after a goodbye does it leave the socket alone, so that a read needs no time at all.
        Any one read may be quicker than the clock's microsecond, so many are made.
        """
        self._timeout[...] = 0
        try:
            for _ in range(1000):
                next(self._container.demux(), None)
        except av.FFmpegError:
            return False
        return True


class _SecondsRead:
    """The seconds that have been read of each stream. The sound may outlast the video."""

    def __init__(self, form: str) -> None:
        self._is_playlist = form in _PLAYLISTS
        self._ends: dict[int, float] = {}
        self._seconds: dict[int, float] = collections.defaultdict(float)
        self._longest_step = 0.0

    def add(self, packet: av.Packet) -> None:
        stamp, index = packet.dts if packet.pts is None else packet.pts, packet.stream_index
        if stamp is None or not packet.time_base:
            return
        start, tick = float(stamp * packet.time_base), float(packet.time_base)
        end = start + (packet.duration or 0) * tick
        reached = self._ends.get(index, start if self._is_playlist else min(start, 0))
        if index in self._ends and isinstance(packet.stream, av.VideoStream):
            self._longest_step = max(self._longest_step, end - reached)
        if start < reached - 5:  # The clock was reset; reordered frames lie closer.
            reached = start
        self._seconds[index] += max(end - reached, 0)
        self._ends[index] = max(end, reached)

    def falls_short_of(self, duration: float) -> bool:
        # The last frame may be shown for as long as any other, and playlists round their lengths.
        tolerance = max(LENGTH_TOLERANCE, self._longest_step, 0.02 * duration * self._is_playlist)
        return max(self._seconds.values(), default=0) < duration - tolerance


class Outage(NamedTuple):
    """Stands between the packets of two connections, if the second does not continue the first."""

    seconds: float
    connection: Connection


def read_packets(connection: Connection) -> Iterator[av.Packet | Outage]:
    """Yields each packet once, through any reconnections.

    Raises:
        CutShort: At an early end, with only the cause as its message.
    """
    scheme, is_playlist = connection.scheme, connection.format in _PLAYLISTS
    # A file or a playlist starts again with packets that it has sent before.
    may_repeat = bool(scheme) and (connection.is_file or scheme.startswith("http"))
    seen: collections.OrderedDict[int | None, None] = collections.OrderedDict()
    held: av.Packet | None = None  # The latest packet, while a drop may have cut it in two.
    known_gaps: set[tuple[float, float]] = set()
    last_key = dropped_at = heard = None
    deadline, stamp, skip_before = 0.0, 0.0, -math.inf

    while True:
        is_new, is_repeat, key = False, False, None
        for packet in connection.packets(known_gaps):
            key = hash((packet.dts, zlib.crc32(packet))) if may_repeat else 0
            if may_repeat and not is_new and (key in seen or _stamp(packet) < skip_before):
                is_repeat = True
                continue
            if held is not None and (is_new or not (is_repeat or held.is_corrupt)):
                seen[last_key] = None
                yield held
            if not (is_new or is_repeat or heard is None):
                if connection.is_file and not is_playlist:
                    raise CutShort("it could not be resumed where it broke off")
                yield Outage(connection.opened - heard, connection)
            is_new, held, last_key, heard, stamp = True, packet, key, monotonic(), _stamp(packet)
            if not packet.is_corrupt and (not may_repeat or connection.format == "mpjpeg"):
                held = None  # It is not remembered: a camera on a still scene may send it again.
                yield packet
            if len(seen) > _REMEMBERED_PACKETS and not connection.is_file:
                seen.popitem(last=False)

        fault = connection.fault
        if not (connection.is_dropped and scheme and heard is not None):
            break
        if is_repeat and key == dropped_at and not is_playlist:  # It ends there every time.
            fault = None if connection.may_be_whole else fault
            break
        if is_new and (not deadline or last_key != dropped_at or not may_repeat):
            deadline, dropped_at = monotonic() + _RECONNECT_SECONDS, last_key
        if not (again := _reconnect(connection, deadline)):
            fault = f"{fault}, and it did not come back within {_RECONNECT_SECONDS:g} s"
            break
        if is_playlist and again.is_file and not connection.is_file:  # The broadcast is over.
            if again.end < stamp + LENGTH_TOLERANCE:
                fault = None
                break
            skip_before = stamp  # It would now be played from its very start.
        logger.warning("%s broke off (%s), and was reconnected.", connection.name, fault)
        connection = again
    if held is not None and not (fault and held.is_corrupt):
        yield held
    if fault:
        raise CutShort(fault)


def _stamp(packet: av.Packet) -> float:
    ticks = packet.pts if packet.dts is None else packet.dts
    return float((ticks or 0) * (packet.time_base or 0))


def _reconnect(connection: Connection, deadline: float) -> Connection | None:
    while monotonic() < deadline:
        sleep(_RETRY_SECONDS)
        with contextlib.suppress(InputError):
            return Connection(connection.source, connection.name)
    return None


def _main_stream(container: InputContainer, name: str) -> av.VideoStream:
    """Returns the largest of the video streams that are not thumbnails."""
    streams = [
        stream
        for stream in container.streams.video
        if stream.cctx
        and stream.cctx.name not in _TEXT_CODECS
        and not stream.disposition & Disposition.attached_pic
    ]
    if not streams:
        raise InputError(f"{name} holds no video.")

    def length(stream: av.VideoStream) -> float:
        tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]) if tag else _seconds(stream)

    def rank(stream: av.VideoStream) -> tuple[bool, bool, int]:
        is_still = stream.frames == 1 or stream.disposition & Disposition.timed_thumbnails
        is_brief = 0 < length(stream) < max(map(length, streams)) / 2
        return not is_still, not is_brief, stream.cctx.width * stream.cctx.height

    stream = max(streams, key=rank)
    check_frame_size(name, stream.cctx.width, stream.cctx.height)
    return stream


def _seconds(stream: av.VideoStream) -> float:
    return float((stream.duration or 0) * (stream.time_base or 0))


def _reason(error: BaseException) -> str:
    """Unlike the error's text, this holds no address."""
    if isinstance(error, HTTPError):
        return f"its server answered {error.code} {error.reason}"
    if isinstance(error, URLError) and isinstance(error.reason, OSError):
        error = error.reason
    if isinstance(error, TimeoutError | av.ExitError | av.BlockingIOError):
        return f"it was silent for {_SILENCE_SECONDS:g} s"
    return str(getattr(error, "strerror", None) or error)
