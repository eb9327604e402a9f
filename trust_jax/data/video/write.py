"""Encodes frames, with their boxes drawn on, as H.264 in MP4."""

import colorsys
import functools
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import ImageDraw, ImageFont

from trust_jax.types import Image

_TIME_BASE = Fraction(1, 90_000)
# The file is playable while it grows or if the process dies, and ends as an ordinary MP4.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented+frag_keyframe"}
# With these two tools back on, the fastest preset looks as good as the next in about half the time.
_X264_TOOLS = "cabac=1:deblock=0,0"
_ENCODER_OPTIONS = {"preset": "ultrafast", "x264-params": _X264_TOOLS, "crf": "22", "g": "60"}
_GOLDEN_RATIO = 0.6180339887  # Steps of it keep the hues of nearby ids far apart.


class VideoWriter:
    """A video of the first frame's size, padded to even sides, with each frame's own time."""

    def __init__(self, path: Path, fps: float, class_names: Sequence[str] = ()) -> None:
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

    def write(self, time: float, image: Image, boxes: np.ndarray | None = None) -> None:
        """Adds a frame with a run's box records. A frame of another size is scaled to fit."""
        canvas, scale = PIL.Image.fromarray(image), 1.0
        if self._size is None:
            self._size = canvas.size
            self._stream.width, self._stream.height = (side + side % 2 for side in self._size)
        if canvas.size != self._size:
            scale = min(self._size[0] / canvas.width, self._size[1] / canvas.height)
            width, height = (max(round(side * scale), 1) for side in canvas.size)
            canvas = canvas.resize((width, height))
        canvas = canvas.crop((0, 0, self._stream.width, self._stream.height))  # Pads with black.
        if boxes is not None:
            draw(canvas, boxes, self._class_names, scale)
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(np.asarray(canvas), "rgb24"),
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


def draw(
    canvas: PIL.Image.Image, boxes: np.ndarray, class_names: Sequence[str], scale: float = 1
) -> None:
    """Draws box records in place, each with a tag on its top left corner."""
    font_size = max(11, round((canvas.width * canvas.height) ** 0.5 / 60))
    pen = ImageDraw.Draw(canvas)
    boxes = boxes[np.argsort(boxes["box"][:, 3])]  # Nearer objects stand lower, so they go on top.
    corners = (scale * boxes["box"]).reshape(-1, 2, 2).clip(0, np.subtract(canvas.size, 1))
    outlines = np.sort(corners.round().astype(int), axis=1).reshape(-1, 4).tolist()
    colours = [colour_of(box["track_id"], box["label"]) for box in boxes]
    for outline, colour in zip(outlines, colours, strict=True):
        pen.rectangle(outline, outline=colour, width=max(2, round(font_size / 7)))
    for box, (left, top, *_), colour in zip(boxes, outlines, colours, strict=True):
        words = [class_names[box["label"]], f"{box['score']:.2f}"]
        if box["track_id"] >= 0:
            words.append(f"#{box['track_id']}")
        masks = [_lettering(word, font_size) for word in words]
        width, height = sum(mask.width for mask in masks), masks[0].height
        left, top = max(min(left, canvas.width - width), 0), max(top - height, 0)
        canvas.paste(colour, (left, top, left + width, top + height))
        for mask in masks:
            canvas.paste((0, 0, 0), (left, top), mask)
            left += mask.width


def colour_of(track_id: int, label: int) -> tuple[int, int, int]:
    """Returns a vivid colour of the track's own or, without a track, a pale one of the class."""
    key, saturation = (track_id, 0.58) if track_id >= 0 else (label, 0.25)
    red, green, blue = colorsys.hsv_to_rgb(int(key) * _GOLDEN_RATIO % 1, saturation, 255)
    return round(red), round(green), round(blue)


@functools.lru_cache(maxsize=1024)
def _lettering(word: str, font_size: int) -> PIL.Image.Image:
    """Returns a word's mask, with a margin. Rendering text costs far more than pasting it."""
    font, margin = _font(font_size), round(font_size / 5)
    word = " ".join(word.split())
    mask = PIL.Image.new("L", (round(font.getlength(word)) + 2 * margin, sum(font.getmetrics())))
    ImageDraw.Draw(mask).text((margin, 0), word, fill=255, font=font)
    return mask


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib  # For its font: Pillow's own has no accents, Greek or Cyrillic.

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
