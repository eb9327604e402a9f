"""Encodes frames, with their boxes drawn on, as H.264 in MP4."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from trust_jax.pipeline.drawing import draw
from trust_jax.types import Image

_TIME_BASE = Fraction(1, 90_000)
# The file is playable while it grows or if the process dies, and ends as an ordinary MP4.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented+frag_keyframe"}
# With these two tools back on, the fastest preset looks as good as the next in about half the time.
_X264_TOOLS = "cabac=1:deblock=0,0"
_ENCODER_OPTIONS = {"preset": "ultrafast", "x264-params": _X264_TOOLS, "crf": "22", "g": "60"}


class AnnotatedVideo:
    """A video of the first frame's size, padded to even sides, with each frame's own time."""

    def __init__(self, path: Path, class_names: Sequence[str], fps: float) -> None:
        self._class_names = class_names
        self._container = av.open(str(path.absolute()), "w", container_options=_MUXER_OPTIONS)
        rate = Fraction(min(max(fps, 0.001), 10_000)).limit_denominator(1001)
        self._stream = self._container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        self._stream.time_base = _TIME_BASE
        encoder = self._stream.codec_context
        encoder.pix_fmt, encoder.time_base = "yuv420p", _TIME_BASE
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        self._reformatter = VideoReformatter()
        self._size: tuple[int, int] | None = None
        self._pts = -1

    def write(self, time: float, image: Image, boxes: np.ndarray) -> None:
        """Adds a frame with its `BOX` records. A frame of another size is scaled to fit."""
        picture = PIL.Image.fromarray(image)
        if self._size is None:
            self._size = picture.size
            self._stream.width, self._stream.height = (side + side % 2 for side in self._size)
        if picture.size != self._size:
            scale = min(self._size[0] / picture.width, self._size[1] / picture.height)
            width, height = (max(round(side * scale), 1) for side in picture.size)
            picture, boxes = picture.resize((width, height)), boxes.copy()
            boxes["box"] *= scale
        picture = picture.crop((0, 0, self._stream.width, self._stream.height))  # Pads with black.
        draw(picture, boxes, self._class_names)
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(np.asarray(picture), "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        self._pts = max(round(time / _TIME_BASE), self._pts + 1)
        frame.pts, frame.time_base = self._pts, _TIME_BASE
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            if self._size is not None:
                self._container.mux(self._stream.encode())
