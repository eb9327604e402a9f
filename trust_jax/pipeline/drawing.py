"""Draws boxes with their label, score and track id."""

import colorsys
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image
from jaxtyping import Int
from PIL import ImageDraw, ImageFont

Colour = tuple[int, int, int]

_GOLDEN_RATIO = 0.6180339887  # Steps of it keep the hues of nearby ids far apart.


def draw(picture: PIL.Image.Image, boxes: np.ndarray, class_names: Sequence[str]) -> None:
    """Draws `BOX` records on `picture`, in place."""
    font_size = max(11, round((picture.width * picture.height) ** 0.5 / 56))
    pen = ImageDraw.Draw(picture)
    limits = np.tile(picture.size, 2) - 1
    # Old tracks choose the place of their tag first, so that tags stay put as others come and go.
    boxes = boxes[np.argsort(boxes["track_id"].astype(np.uint32), kind="stable")]
    corners = np.sort(boxes["box"].clip(0, limits).round().astype(int).reshape(-1, 2, 2), axis=1)
    outlines = corners.reshape(-1, 4).tolist()
    colours = [colour_of(box["track_id"], box["label"]) for box in boxes]
    for outline, colour in zip(outlines, colours, strict=True):
        pen.rectangle(outline, outline=colour, width=max(2, round(font_size / 7)))

    tags = np.zeros((len(boxes), 4), int)
    for index, (box, outline, colour) in enumerate(zip(boxes, outlines, colours, strict=True)):
        words = [class_names[box["label"]], f"{box['score']:.2f}"]
        if box["track_id"] >= 0:
            words.append(f"#{box['track_id']}")
        masks = [_lettering(word, font_size) for word in words]
        size = sum(mask.width for mask in masks), masks[0].height
        tags[index] = left, top, right, bottom = _place(outline, size, picture.size, tags[:index])
        picture.paste(colour, (left, top, right, bottom))
        for mask in masks:
            picture.paste((0, 0, 0), (left, top), mask)
            left += mask.width


def colour_of(track_id: int, label: int) -> Colour:
    """Returns a vivid colour of the track's own or, without a track, a pale one of the class."""
    key, saturation = (track_id, 0.65) if track_id >= 0 else (label, 0.25)
    red, green, blue = colorsys.hsv_to_rgb(int(key) * _GOLDEN_RATIO % 1, saturation, 255)
    return round(red), round(green), round(blue)


def _place(
    box: Sequence[int],
    size: tuple[int, int],
    bounds: tuple[int, int],
    taken: Int[np.ndarray, "tags 4"],
) -> list[int]:
    """Returns where a tag touches its box, lies in the picture and covers other tags least."""
    (x0, y0, x1, y1), (width, height) = box, size
    above, below, right_aligned = y0 - height, y1 + 1, x1 + 1 - width
    corners = np.array(
        [(x0, above), (x0, below), (right_aligned, above), (right_aligned, below), (x0, y0)]
    )
    corners = np.maximum(np.minimum(corners, np.subtract(bounds, size)), 0)
    tags = np.concatenate([corners, corners + size], axis=1)
    sides = np.minimum(tags[:, None, 2:], taken[:, 2:]) - np.maximum(
        tags[:, None, :2], taken[:, :2]
    )
    return tags[np.maximum(sides, 0).prod(axis=2).sum(axis=1).argmin()].tolist()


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
