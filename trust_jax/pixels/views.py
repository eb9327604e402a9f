"""Shows the detector an image in another way, so that it does not repeat its mistakes.

Every view keeps the image's shape, so it costs the same and nothing is compiled again.
"""

from typing import Any

import cv2
import numpy as np

from trust_jax.types import FrameOutputs, Image, View

# A crop scales and shifts the image. Shrinking it inside a border would throw DETR's boxes off.
_CROP_SIDE, _CROP_CORNER = 0.95, np.array([0.02, 0.03])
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


def show(image: Image, view: View) -> Image:
    """Returns `image` as the detector is to see it."""
    size, pixels = image.shape[1::-1], image
    if view & View.CONTRAST:
        lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB)
        lab[..., 0] = cv2.createCLAHE(clipLimit=2, tileGridSize=(4, 4)).apply(lab[..., 0])
        pixels = cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)
    if view & View.CROPPED:
        offset = _CROP_CORNER * size + (_CROP_SIDE - 1) / 2  # OpenCV counts from pixel centres.
        matrix = np.column_stack([_CROP_SIDE * np.eye(2), offset])
        pixels = cv2.warpAffine(pixels, matrix, size, flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
    return cv2.flip(pixels, 1) if view & View.MIRRORED else pixels


def restore(outputs: FrameOutputs, view: View) -> FrameOutputs:
    """Takes the boxes that were found in a view back to the image itself."""
    boxes: Any = np.asarray(outputs.boxes)
    size = np.tile(np.asarray(outputs.image_size), 2)
    if view & View.MIRRORED:
        x0, y0, x1, y1 = boxes.T
        boxes = np.column_stack([size[0] - x1, y0, size[0] - x0, y1])
    if view & View.CROPPED:
        # A side at the crop's edge stays at the image's, as its object most likely goes on.
        is_cut = np.hstack([boxes[:, :2] < 0.005 * size[:2], boxes[:, 2:] > 0.995 * size[2:]])
        boxes = np.where(is_cut, boxes, _CROP_SIDE * boxes + np.tile(_CROP_CORNER, 2) * size)
    return outputs._replace(boxes=boxes.astype(np.float32))
