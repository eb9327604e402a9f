"""Cutting an image into overlapping tiles, in which small objects look larger."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from trust_jax.data.images import MAX_SIDE
from trust_jax.errors import InputError
from trust_jax.models.preprocessing import Preprocessor
from trust_jax.types import Image

TILE_SIZES = range(32, MAX_SIDE + 1)
"""What `tile_size` may be."""
MAX_TILES = 512
"""The most tiles in one image."""
MAX_TILED_PIXELS = 2**29
"""The most pixels in one image's tiles, after resizing."""
MAX_TILED_SCORES = 2**29
"""The most tiles x queries x classes, all of which merging holds at once."""

_MIN_OVERLAP = 0.25  # Of a tile's side. Any smaller object lies whole in some tile.


class Tiles(NamedTuple):
    """Resized tiles, and their x0, y0, x1, y1 as shares of the image."""

    pixels: UInt8[np.ndarray, "tiles height width 3"]
    windows: Float[np.ndarray, "tiles 4"]


def cut_tiles(
    image: Image, tile_size: int, preprocessor: Preprocessor, scores_per_tile: int = 1
) -> Tiles | None:
    """Covers an image with tiles of one shape, or returns None if it is no larger than one."""
    height, width, _ = image.shape
    rows, columns = _stretches(height, tile_size), _stretches(width, tile_size)
    count = len(rows) * len(columns)
    if count == 1:
        return None
    shape = preprocessor.resized_shape(min(height, tile_size), min(width, tile_size))
    limit = min(
        MAX_TILES, MAX_TILED_PIXELS // math.prod(shape), MAX_TILED_SCORES // scores_per_tile
    )
    if count > limit:
        raise InputError(
            f"tile_size={tile_size} cuts a {width}x{height} image into {count:,} tiles, but the "
            f"limit is {limit} tiles of {shape[1]}x{shape[0]} for these classes. "
            "Use a larger tile_size."
        )
    windows = np.array([(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns])
    pixels = np.empty((count, *shape, 3), np.uint8)
    for tile, (x0, y0, x1, y1) in zip(pixels, windows, strict=True):
        tile[:] = preprocessor.resize(image[y0:y1, x0:x1])
    return Tiles(pixels, (windows / [width, height, width, height]).astype(np.float32))


def _stretches(length: int, tile_size: int) -> Int[np.ndarray, "tiles 2"]:
    """The starts and ends of evenly spread tiles along one axis, from edge to edge."""
    side = min(tile_size, length)
    count = 1 + math.ceil((length - side) / (side * (1 - _MIN_OVERLAP)))
    starts = np.linspace(0, length - side, count).round().astype(int)
    return np.column_stack([starts, starts + side])
