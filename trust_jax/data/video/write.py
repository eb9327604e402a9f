"""Encodes frames, with their boxes drawn on, as H.264 in MP4."""

import contextlib
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from trust_jax.data.drawing import BoxPainter, fitted

if TYPE_CHECKING:
    from trust_jax.types import Image

_TIME_BASE = Fraction(1, 90_000)
# The file is playable while it grows or if the process dies, and ends as an ordinary MP4.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented+frag_keyframe"}
# With deblocking back on, the fastest preset looks as good as the next in half the time.
_ENCODER_OPTIONS = {"preset": "ultrafast", "x264-params": "deblock=0,0", "crf": "22", "g": "60"}


class VideoWriter:
    """A video of the first frame's size, padded to even sides, with each frame's own time."""

    def __init__(
        self, path: Path, fps: float, class_names: Sequence[str] = (), comment: str = ""
    ) -> None:
        self._painter = BoxPainter(class_names)
        self._container = av.open(
            str(path.absolute()), "w", "mp4", container_options=_MUXER_OPTIONS
        )
        if comment:
            self._container.metadata["comment"] = comment
        rate = Fraction(min(max(fps, 0.001), 10_000)).limit_denominator(1001)
        self._stream = self._container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        self._stream.time_base = _TIME_BASE
        encoder = self._stream.cctx
        encoder.pix_fmt, encoder.time_base = "yuv420p", _TIME_BASE
        # The matrix is that of OpenCV's conversion, which takes under half the time of FFmpeg's.
        encoder.colorspace, encoder.color_range = Colorspace.ITU601, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        self._size: tuple[int, int] | None = None
        self._pts = -1

    def write(self, time: float, image: Image, boxes: np.ndarray | None = None) -> None:
        """Adds a frame with a run's box records. A frame of another size is scaled to fit."""
        size = image.shape[1], image.shape[0]
        if self._size is None:
            self._size = size
            encoder = self._stream.cctx
            encoder.width, encoder.height = (side + side % 2 for side in size)
        if boxes is not None or size != self._size:
            image, scale = fitted(image, self._size)
            if boxes is not None:
                self._painter.draw(image, time, boxes, scale)
        width, height = self._size
        if width % 2 or height % 2:
            image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        planes: np.ndarray = cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        self._pts = max(round(time / _TIME_BASE), self._pts + 1)
        frame.pts, frame.time_base = self._pts, _TIME_BASE
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            if self._size is not None:
                self._container.mux(self._stream.encode())


def comment_of(path: Path) -> str:
    """Returns the comment that a `VideoWriter` gave the file, or nothing for any other file."""
    with (
        contextlib.suppress(av.FFmpegError),
        av.open(str(path.absolute()), "r", "mp4") as container,
    ):
        return container.metadata.get("comment", "")
    return ""
