"""Draws boxes with their label, score and track id."""

import colorsys
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image
from jaxtyping import Int
from PIL import ImageDraw, ImageFont

_GOLDEN_RATIO = 0.6180339887  # Steps of it keep the hues of nearby ids far apart.
_ROWS = np.arange(4)  # How many tag heights a tag may stand off from its box.
_COST_PER_ROW, _COST_PER_TAG = 0.12, 6  # Of standing off, and of hiding a tag; hiding a box is 1.
_MAX_PLACED_TAGS = 100  # With more there is no free room to look for.


def draw(picture: PIL.Image.Image, boxes: np.ndarray, class_names: Sequence[str]) -> None:
    """Draws `BOX` records on `picture`, in place."""
    font_size = max(11, round((picture.width * picture.height) ** 0.5 / 60))
    pen = ImageDraw.Draw(picture)
    # Old tracks choose the place of their tag first, so that tags stay put as others come and go.
    boxes = boxes[np.argsort(boxes["track_id"].astype(np.uint32), kind="stable")]
    corners = boxes["box"].reshape(-1, 2, 2).clip(0, np.subtract(picture.size, 1))
    outlines = np.sort(corners.round().astype(int), axis=1).reshape(-1, 4)
    # What a tag should not hide, and the cost of hiding each: the boxes, then the tags so far.
    obstacles = np.concatenate([outlines, np.zeros_like(outlines)])
    costs = np.repeat([1, _COST_PER_TAG], len(boxes))
    considered = slice(None if len(boxes) <= _MAX_PLACED_TAGS else 0)

    tags: list[tuple] = []
    for box, outline in zip(boxes, outlines.tolist(), strict=True):
        colour = colour_of(box["track_id"], box["label"])
        words = [class_names[box["label"]], f"{box['score']:.2f}"]
        if box["track_id"] >= 0:
            words.append(f"#{box['track_id']}")
        masks = [_lettering(word, font_size) for word in words]
        size = sum(mask.width for mask in masks), masks[0].height
        tag = _place(outline, size, picture.size, obstacles[considered], costs[considered])
        obstacles[len(boxes) + len(tags)] = tag
        pen.rectangle(outline, outline=colour, width=max(2, round(font_size / 7)))
        stem = (max(tag[0], outline[0]) + min(tag[2], outline[2])) // 2
        pen.line((stem, tag[1], stem, min(max(tag[1], outline[1]), outline[3])), colour)
        tags.append((tag, colour, masks))

    for (left, top, right, bottom), colour, masks in tags:  # Last, so that no line crosses a word.
        picture.paste(colour, (left, top, right, bottom))
        for mask in masks:
            picture.paste((0, 0, 0), (left, top), mask)
            left += mask.width


def colour_of(track_id: int, label: int) -> tuple[int, int, int]:
    """Returns a vivid colour of the track's own or, without a track, a pale one of the class."""
    key, saturation = (track_id, 0.58) if track_id >= 0 else (label, 0.25)
    red, green, blue = colorsys.hsv_to_rgb(int(key) * _GOLDEN_RATIO % 1, saturation, 255)
    return round(red), round(green), round(blue)


def _place(
    box: Sequence[int],
    size: tuple[int, int],
    bounds: tuple[int, int],
    obstacles: Int[np.ndarray, "obstacles 4"],
    costs: Int[np.ndarray, " obstacles"],
) -> list[int]:
    """Returns where a tag is in the picture, close above or below its box, and hides least."""
    (x0, y0, x1, y1), (width, height) = box, size
    above, below = y0 - height * (_ROWS + 1), y1 + 1 + height * _ROWS
    corners = np.empty((len(_ROWS), 2, 2, 2), int)  # By row, side and alignment.
    corners[..., 0] = x0, x1 + 1 - width
    corners[..., 1] = np.stack([above, below], axis=1)[..., None]
    corners = np.maximum(np.minimum(corners.reshape(-1, 1, 2), np.subtract(bounds, size)), 0)
    near, far = obstacles[:, :2], obstacles[:, 2:]
    overlap = np.maximum(np.minimum(corners + size, far) - np.maximum(corners, near), 0)
    hidden = (overlap / np.maximum(far - near, 1)).prod(axis=2) @ costs
    # Rounded, so that a tag does not jump about to spare a sliver of a large box.
    best = np.argmin(hidden.round(1) + _COST_PER_ROW * _ROWS.repeat(4))
    left, top = corners[best, 0].tolist()
    return [left, top, left + width, top + height]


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
