"""Draws boxes, tags, trails, captions and masks on images."""

import colorsys
import functools
import itertools
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
import PIL.Image
from jaxtyping import Bool, Int, UInt8
from PIL import ImageDraw, ImageFont

if TYPE_CHECKING:
    from trust_jax.types import Image

Colour = tuple[int, int, int]

MAX_COMPARISON_WIDTH = 1920
"""Two images side by side are shrunk to this, so that they fit a screen."""
TRAIL_SECONDS = 2.0

_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_GOLDEN_RATIO = 0.6180339887  # Steps of it keep the hues of nearby ids far apart.
_MAX_NAME_LENGTH, _MAX_TRAIL_POINTS = 24, 256
_SHADE_OPACITY, _MASK_OPACITY = 0.22, 0.55
_MAX_TEXT_SHARE = 0.25  # Of an image, for each of its caption, its legend and its class names.


class _Area(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @property
    def pixels(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def overlaps(self, others: Int[np.ndarray, "areas 4"]) -> Bool[np.ndarray, " areas"]:
        left, top, right, bottom = others.T
        return (left < self.right) & (right > self.left) & (top < self.bottom) & (bottom > self.top)


class BoxPainter:
    """Draws the boxes of one video, frame after frame.

    Args:
        class_names: What the boxes' labels index.
        trails: Whether each track leaves a line behind it.
        by_class: Whether a box has its class's colour, and not its track's.
    """

    def __init__(
        self, class_names: Sequence[str], *, trails: bool = False, by_class: bool = False
    ) -> None:
        self._names, self._has_trails, self._by_class = class_names, trails, by_class
        self._sides: dict[int, int] = {}
        self._trails: dict[int, deque[tuple[float, int, int]]] = {}

    def draw(
        self,
        canvas: Image,
        time: float,
        boxes: np.ndarray,
        scale: float = 1,
        shaded: Bool[np.ndarray, " boxes"] | None = None,
        caption: Sequence[str] = (),
    ) -> None:
        """Draws a run's box records in place, at `scale`, and a caption that their tags avoid."""
        size, last = _font_size(canvas), np.subtract(canvas.shape[1::-1], 1)
        width = max(2, round(size / 7))
        corners = np.nan_to_num(scale * boxes["box"]).reshape(-1, 2, 2).clip(0, last)
        corners = np.sort(corners.round().astype(int), axis=1) + np.array([[0], [1]])
        areas = list(map(_Area._make, corners.reshape(-1, 4).tolist()))
        tracks, labels = boxes["track_id"].tolist(), boxes["label"].tolist()
        colours = list(map(self._colour, tracks, labels, strict=True))
        for index in () if shaded is None else np.flatnonzero(shaded).tolist():
            _shade(canvas[areas[index].pixels], colours[index])
        if self._has_trails:
            self._draw_trails(canvas, time, tracks, areas, colours, width)
        # Nearer objects stand lower, so they go on top.
        for area, colour in sorted(zip(areas, colours, strict=True), key=lambda x: x[0].bottom):
            _outline(canvas, area, colour, width)

        words = [
            [short_name(self._names[label]), *[f"#{track}"] * (track >= 0), f"{score:.2f}"]
            for label, track, score in zip(labels, tracks, boxes["score"].tolist(), strict=True)
        ]
        is_taken = np.zeros(canvas.shape[:2], bool)
        for area in _caption_areas(canvas, caption):
            is_taken[area.pixels] = True
        tags = self._place_tags(is_taken, areas, tracks, words, size)
        counts = _grown(tags, is_taken, areas, words, size)
        for index, tag in reversed(tags.items()):
            _write(canvas, tag.left, tag.top, words[index][: counts[index]], size, colours[index])
        draw_caption(canvas, caption)

    def _colour(self, track: int, label: int) -> Colour:
        return class_colour(label) if self._by_class else colour_of(track, label)

    def _place_tags(
        self,
        is_taken: Bool[np.ndarray, "height width"],
        areas: list[_Area],
        tracks: list[int],
        words: list[list[str]],
        size: int,
    ) -> dict[int, _Area]:
        """Returns, by each box's index, where its class name goes: on the box, and free if it can.

        Older tracks choose first, and each tries its last side first, so tags do not jump about.
        """
        height, width = is_taken.shape
        line, sides = _lettering("", size).shape[0], {}
        placed: dict[int, _Area] = {}
        room = _MAX_TEXT_SHARE * height * width
        for index in sorted(range(len(areas)), key=lambda i: (tracks[i] < 0, tracks[i])):
            box, length = areas[index], _length(words[index][:1], size)
            if (room := room - length * line) < 0 and placed:
                break
            left = max(min(box.left, width - length), 0)
            tops = [box.top - line, box.top, box.bottom, box.bottom - line]
            if box.bottom - box.top < 3 * line:  # Inside, the tag would hide the object.
                tops[1::2] = tops[::2]
            inside = max(min(box.top, height - line), 0)
            tags = [
                (side, _Area(left, top, left + length, top + line))
                for side in (self._sides.get(tracks[index], 0), *range(len(tops)))
                for top in [tops[side] if 0 <= tops[side] <= height - line else inside]
            ]
            free = (each for each in tags if not is_taken[each[1].pixels].any())
            side, tag = next(free, tags[0])
            is_taken[tag.pixels], sides[tracks[index]], placed[index] = True, side, tag
        self._sides = {track: side for track, side in sides.items() if track >= 0}
        return placed

    def _draw_trails(
        self,
        canvas: Image,
        time: float,
        tracks: list[int],
        areas: list[_Area],
        colours: list[Colour],
        width: int,
    ) -> None:
        """Joins the middles of each shown track's bottom edges, which is where it stood."""
        start = time - TRAIL_SECONDS
        self._trails = {key: path for key, path in self._trails.items() if path[-1][0] >= start}
        for track, area, colour in zip(tracks, areas, colours, strict=True):
            if track >= 0:
                path = self._trails.setdefault(track, deque(maxlen=_MAX_TRAIL_POINTS))
                path.append((time, (area.left + area.right) // 2, area.bottom - 1))
                points = np.array([(x, y) for at, x, y in path if at >= start], np.int32)
                cv2.polylines(canvas, [points], False, colour, width)


def _grown(
    tags: dict[int, _Area],
    is_taken: Bool[np.ndarray, "height width"],
    areas: list[_Area],
    words: list[list[str]],
    size: int,
) -> dict[int, int]:
    """Lengthens tags in place, a word at a time, where there is room. Returns their word counts."""
    counts, corners = dict.fromkeys(tags, 1), np.reshape(areas, (-1, 4))
    for count, index in itertools.product((2, 3), tags):
        if not counts[index] + 1 == count <= len(words[index]):
            continue
        tag, length = tags[index], _length(words[index][:count], size)
        left = min(tag.left, is_taken.shape[1] - length)
        longer = tag._replace(left=left, right=left + length)
        if left < 0 or np.count_nonzero(is_taken[longer.pixels]) > is_taken[tag.pixels].size:
            continue
        is_score = count == len(words[index])  # It is not worth hiding another object for.
        if not (is_score and set(np.flatnonzero(longer.overlaps(corners)).tolist()) - {index}):
            is_taken[longer.pixels], tags[index], counts[index] = True, longer, count
    return counts


def colour_of(track_id: int, label: int) -> Colour:
    """Returns a vivid colour of the track's own or, without a track, a pale one of the class."""
    key, saturation = (track_id, 0.58) if track_id >= 0 else (label, 0.25)
    red, green, blue = colorsys.hsv_to_rgb(int(key) * _GOLDEN_RATIO % 1, saturation, 255)
    return round(red), round(green), round(blue)


def class_colour(label: int) -> Colour:
    """Returns the class's colour in `palette`."""
    red, green, blue = palette()[label % len(palette())].tolist()
    return red, green, blue


@functools.cache
def palette() -> UInt8[np.ndarray, "256 3"]:
    """Returns colours of which each looks as unlike all before it as it can (Glasbey et al.)."""
    colours = np.array(list(itertools.product(range(0, 256, 17), repeat=3)), np.uint8)
    lab = cv2.cvtColor(colours[None] / np.float32(255), cv2.COLOR_RGB2Lab)[0]
    is_vivid = (lab[:, 0] > 55) & (np.hypot(lab[:, 1], lab[:, 2]) > 30)  # Unlike most footage.
    colours, lab = colours[is_vivid], lab[is_vivid].round().astype(int)
    chosen, distance = [int((colours == (0, 204, 255)).all(axis=1).argmax())], np.inf
    while len(chosen) < 256:
        distance = np.minimum(distance, np.square(lab - lab[chosen[-1]]).sum(axis=1))
        chosen.append(int(np.argmax(distance)))
    return colours[chosen]


def short_name(name: str) -> str:
    """Returns a class name on one line, cut if it is long."""
    name = " ".join(name.split())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"


def fitted(image: Image, size: tuple[int, int]) -> tuple[Image, float]:
    """Returns a copy of that width and height, scaled to fit and padded, and its scale."""
    (height, width), scale = image.shape[:2], 1.0
    if (width, height) != size:
        scale = min(size[0] / width, size[1] / height)
        width, height = max(round(width * scale), 1), max(round(height * scale), 1)
        smoothing = cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR
        image = cv2.resize(image, (width, height), interpolation=smoothing)
    margins = 0, size[1] - height, 0, size[0] - width
    return cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT), scale


def panel_size(image: Image) -> tuple[int, int]:
    """Returns the width and height of one side of a comparison."""
    height, width = image.shape[:2]
    scale = min(MAX_COMPARISON_WIDTH / 2 / width, 1)
    return round(width * scale), max(round(height * scale), 1)


def side_by_side(left: Image, right: Image) -> Image:
    """Joins two images of one size, with a line between them."""
    both, middle = cv2.hconcat([left, right]), left.shape[1]
    both[:, middle - 1 : middle + 1] = 255
    return both


def draw_caption(canvas: Image, lines: Sequence[str]) -> None:
    """Writes a title in the top left corner, and the lines under it if there is room."""
    for index, area in enumerate(_caption_areas(canvas, lines)):
        _write(canvas, 0, area.top, lines[index].split(), _caption_size(canvas, index), _BLACK)


def draw_mask(canvas: Image, mask: UInt8[np.ndarray, "height width"]) -> None:
    """Tints each pixel with its class's colour, in place."""
    mask = cv2.resize(mask, canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    colours = cv2.applyColorMap(mask, palette()[:, None])
    cv2.addWeighted(canvas, 1 - _MASK_OPACITY, colours, _MASK_OPACITY, 0, canvas)


def draw_legend(canvas: Image, class_names: Sequence[str], *masks: np.ndarray) -> None:
    """Names the colours along the bottom: all of them if they fit, else the masks' commonest."""
    size = _font_size(canvas)
    line = _lettering("", size).shape[0]
    room = int(_MAX_TEXT_SHARE * len(canvas)) // line
    rows = _legend_rows(range(len(class_names)), class_names, canvas.shape[1], size)
    if len(rows) > room:
        counts = sum(np.bincount(mask.ravel(), minlength=len(class_names)) for mask in masks)
        present = np.argsort(np.negative(counts), kind="stable")[: np.count_nonzero(counts)]
        rows = _legend_rows(present.tolist(), class_names, canvas.shape[1], size)[:room]
    _write_legend(canvas, rows, class_names, size)


def legend_image(class_names: Sequence[str]) -> Image:
    """Returns an image with each class's id and name on its colour."""
    names, width, size = [f"{i} {name}" for i, name in enumerate(class_names)], 800, 20
    rows = _legend_rows(range(len(names)), names, width, size)
    canvas = np.full((len(rows) * _lettering("", size).shape[0], width, 3), 255, np.uint8)
    _write_legend(canvas, rows, names, size)
    return canvas


def _legend_rows(
    labels: Sequence[int], names: Sequence[str], width: int, size: int
) -> list[list[int]]:
    rows: list[list[int]] = []
    used = width
    for label in labels:
        length = _length([short_name(names[label])], size)
        if used + length > width:
            rows.append([])
            used = 0
        rows[-1].append(label)
        used += length
    return rows


def _write_legend(canvas: Image, rows: list[list[int]], names: Sequence[str], size: int) -> None:
    line = _lettering("", size).shape[0]
    for top, row in zip(itertools.count(len(canvas) - line * len(rows), line), rows):
        left = 0
        for label in row:
            left = _write(canvas, left, top, [short_name(names[label])], size, class_colour(label))


def _caption_areas(canvas: Image, lines: Sequence[str]) -> list[_Area]:
    areas, top = [], 0
    for index, line in enumerate(lines):
        size = _caption_size(canvas, index)
        area = _Area(0, top, _length(line.split(), size), top + _lettering("", size).shape[0])
        if index and (area.bottom > _MAX_TEXT_SHARE * len(canvas) or area.right > canvas.shape[1]):
            break
        areas.append(area)
        top = area.bottom
    return areas


def _caption_size(canvas: Image, line: int) -> int:
    return max(9, min(round(_font_size(canvas) * (1.2 if line else 1.7)), canvas.shape[1] // 16))


def _font_size(canvas: Image) -> int:
    height, width = canvas.shape[:2]
    return max(9 if min(height, width) < 100 else 11, round((height * width) ** 0.5 / 60))


def _outline(canvas: Image, area: _Area, colour: Colour, width: int) -> None:
    """Draws inwards, with square corners: a thick line of OpenCV's is rounded, and slower."""
    left, top, right, bottom = area
    for inset in range(min(width, (min(right - left, bottom - top) + 1) // 2)):
        corners = (left + inset, top + inset), (right - 1 - inset, bottom - 1 - inset)
        cv2.rectangle(canvas, *corners, colour)


def _shade(pixels: Image, colour: Colour) -> None:
    mixing = np.column_stack([(1 - _SHADE_OPACITY) * np.eye(3), _SHADE_OPACITY * np.array(colour)])
    pixels[...] = cv2.transform(pixels, mixing)


def _write(
    canvas: Image, left: int, top: int, words: Sequence[str], size: int, colour: Colour
) -> int:
    """Writes on a ground of `colour`, as far as the canvas reaches. Returns where it ends."""
    mask = np.concatenate([_lettering(word, size) for word in words], axis=1)
    place = canvas[top : top + mask.shape[0], left : left + mask.shape[1]]
    _inks(colour).take(mask[: place.shape[0], : place.shape[1]], axis=0, out=place, mode="clip")
    return left + mask.shape[1]


def _length(words: Sequence[str], size: int) -> int:
    return sum(_lettering(word, size).shape[1] for word in words)


@functools.lru_cache(maxsize=1024)
def _inks(ground: Colour) -> UInt8[np.ndarray, "256 3"]:
    """Returns the shades from the ground to black, or to white if the ground is dark."""
    ink = _BLACK if np.dot(ground, (0.3, 0.59, 0.11)) > 110 else _WHITE
    return np.linspace(ground, ink, 256).round().astype(np.uint8)


@functools.lru_cache(maxsize=2048)
def _lettering(word: str, size: int) -> UInt8[np.ndarray, "height width"]:
    """Returns a word's mask, with a margin. Rendering text costs far more than pasting it."""
    font, margin = _font(size), round(size / 5)
    mask = PIL.Image.new("L", (round(font.getlength(word)) + 2 * margin, sum(font.getmetrics())))
    ImageDraw.Draw(mask).text((margin, 0), word, fill=255, font=font)
    return np.asarray(mask)


@functools.lru_cache(maxsize=16)
def _font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib  # For its font: Pillow's own has no accents, Greek or Cyrillic.

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
