"""Shows the detector an image in another way, so that it does not repeat its mistakes.

Every view keeps the image's shape, so it costs the same and nothing is compiled again.
"""

from typing import Any

import cv2
import numpy as np
from jaxtyping import Float

from trust_jax.detection import boxes
from trust_jax.types import FrameOutputs, Image, View

Focus = Float[np.ndarray, "2 bands"]
"""Where the small objects are, from 0 to 1: along the image's width, and along its height."""

BANDS = 32
_SMALL_SIDE, _FOCUS_RADIUS = 0.06, 0.1  # In image sizes.
_FAINT_FOCUS = 0.05  # In scores. Less evidence than this hardly changes the image.
_MAGNIFICATION = 2.0  # A band in full focus gets 1 + this times the room of one out of focus.
_EDGES = np.linspace(0, 1, BANDS + 1)
_DARK_MEDIAN, _HAZE_BLACK, _HAZE_MEDIAN, _HAZE_DETAIL = 30, 20, 60, 6.5  # In grey levels.


def is_dark(image: Image) -> bool:
    """Whether it shows a night, in which more contrast makes a detector worse at people."""
    return bool(np.median(_thumbnail(image)) < _DARK_MEDIAN)


def is_hazy(image: Image) -> bool:
    """Whether the image is light, and has neither black nor much detail, as in fog or rain."""
    grey = _thumbnail(image)
    black, median = np.quantile(grey.astype(np.float32), [0.02, 0.5])
    detail = np.abs(grey - cv2.boxFilter(grey, cv2.CV_32F, (9, 9))).mean()
    return bool(black > _HAZE_BLACK and median > _HAZE_MEDIAN and detail < _HAZE_DETAIL)


def _thumbnail(image: Image) -> np.ndarray:
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (256, 192), interpolation=cv2.INTER_AREA)


def focus_on(corners: Any, scores: Float[np.ndarray, " n"]) -> Focus:
    """The density of small boxes along each axis. The corners are in image sizes."""
    weights = scores * _SMALL_SIDE**2 / np.maximum(boxes.area(corners), _SMALL_SIDE**2)
    distances = (_EDGES[:-1] + 0.5 / BANDS)[:, None] - boxes.centres(corners).T[:, None]
    density = np.exp(-0.5 * (distances / _FOCUS_RADIUS) ** 2) @ weights
    return (density / (density.max(axis=1, keepdims=True) + _FAINT_FOCUS)).astype(np.float32)


def _magnified_edges(focus: Focus) -> Float[np.ndarray, "2 bands+1"]:
    """Where the edges of the image's bands lie in the magnified view.

    Each axis is stretched on its own (Thavamani et al., 2021). So boxes stay upright, and unlike a
    crop, the view leaves nothing out.
    """
    edges = np.pad(1 + _MAGNIFICATION * focus, ((0, 0), (1, 0))).cumsum(axis=1, dtype=float)
    return edges / edges[:, -1:]


def show(image: Image, view: View, focus: Focus) -> Image:
    """Returns `image` as the detector is to see it."""
    pixels = image
    if view & View.CONTRAST:
        lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB)
        lab[..., 0] = cv2.createCLAHE(clipLimit=2, tileGridSize=(4, 4)).apply(lab[..., 0])
        pixels = cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)
    if view & View.MAGNIFIED:
        sources = (  # OpenCV counts from pixel centres.
            np.float32(np.interp((np.arange(side) + 0.5) / side, edges, _EDGES) * side - 0.5)
            for side, edges in zip(image.shape[1::-1], _magnified_edges(focus), strict=True)
        )
        x, y = np.meshgrid(*sources)
        pixels = cv2.remap(pixels, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return cv2.flip(pixels, 1) if view & View.MIRRORED else pixels


def restore(outputs: FrameOutputs, view: View, focus: Focus) -> FrameOutputs:
    """Takes the boxes that were found in a view back to the image itself."""
    corners: Any = np.asarray(outputs.boxes)
    size = np.tile(np.asarray(outputs.image_size), 2)
    if view & View.MIRRORED:
        x0, y0, x1, y1 = corners.T
        corners = np.column_stack([size[0] - x1, y0, size[0] - x0, y1])
    if view & View.MAGNIFIED:  # As shifts, so that a side beyond the image stays where it is.
        sides = zip((corners / size).T, np.tile(_magnified_edges(focus), (2, 1)), strict=True)
        shifts = [np.interp(side, edges, _EDGES - edges) for side, edges in sides]
        corners = corners + np.column_stack(shifts) * size
    return outputs._replace(boxes=corners.astype(np.float32))
