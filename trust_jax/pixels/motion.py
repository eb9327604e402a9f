"""Measures the optical flow between consecutive images, and how far it explains them."""

import math
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from trust_jax.data.images import check_image
from trust_jax.types import MOTION_GRID, Image, PixelMotion

_WORKING_PIXELS = 50_000  # Flow at a finer scale costs more, and carries boxes no better.
_MIN_SIDE = 32  # DIS needs room for a pyramid of patches.
_NOISE = 8.0  # In squared grey levels. Fainter detail than this says nothing.
_CUT_DETAIL, _SUDDEN_CUT_DETAIL, _CUT_LAYOUT = 0.8, 0.7, 0.65
_CUT_AREA = 0.2  # Detail in less of the image than this may be one fast object against the sky.

Grey = UInt8[np.ndarray, "height width"]


class MotionMeter:
    """Call it on each image of one video in turn, for `FrameOutputs.motion`."""

    def __init__(self) -> None:
        self._previous: Grey | None = None
        self._unexplained = 1.0
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._flow.setFinestScale(0)
        self._flow.setVariationalRefinementIterations(0)

    def __call__(self, image: Image) -> PixelMotion:
        check_image(image)
        before, self._previous = self._previous, _working_copy(image)
        stride = max(min(image.shape[:2]) // 192, 1)  # Four samples a side suffice for a cell.
        colour: Any = _per_cell(image[::stride, ::stride])
        if before is None:
            return PixelMotion.unknown()._replace(colour=colour)
        height, width = self._previous.shape
        before = cv2.resize(before, (width, height))  # The video may change its shape.
        flow = self._flow.calc(before, self._previous, None)  # type: ignore[call-overload]
        warped = cv2.remap(
            self._previous,
            flow,
            None,
            cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

        # Detail is compared, not brightness, so that a change of light is no mismatch.
        a, b = (grey - cv2.boxFilter(grey, cv2.CV_32F, (9, 9)) for grey in (before, warped))
        error, energy_a, energy_b = map(_per_cell, ((a - b) ** 2, a**2, b**2))
        energy = energy_a + energy_b
        mismatch = np.minimum(error / (energy + _NOISE), 1)
        # Flow spreads from edges into the plain areas between them.
        textured = cv2.dilate(np.minimum(energy_a, energy_b), np.ones((7, 7))) > _NOISE / 8
        # Noise and rain spoil the detail but keep the layout. A blackout hides the shot, no more.
        # Water and snow are never explained well, so it takes more to cut between two such frames.
        limit = _SUDDEN_CUT_DETAIL if self._unexplained < 0.5 else _CUT_DETAIL
        self._unexplained = _unexplained(error, energy)
        cut = (
            min(energy_a.mean(), energy_b.mean()) > _NOISE / 4
            and np.mean(energy > _NOISE) > _CUT_AREA
            and self._unexplained > limit
            and _layout_mismatch(before, warped) > _CUT_LAYOUT
        )
        # float16 is what a recording stores, so that a replay sees the same.
        flow = _per_cell(flow) / (width, height)
        return PixelMotion._make(
            (flow.astype("f2"), mismatch.astype("f2"), textured, colour, np.bool_(cut))
        )


def _working_copy(image: Image) -> Grey:
    scale = math.sqrt(_WORKING_PIXELS / (image.shape[0] * image.shape[1]))
    height, width = (max(round(side * min(scale, 1)), _MIN_SIDE) for side in image.shape[:2])
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA)


def _per_cell(values: np.ndarray) -> Float[np.ndarray, "rows columns ..."]:
    return cv2.resize(values, MOTION_GRID[::-1], interpolation=cv2.INTER_AREA)


def _layout_mismatch(a: Grey, b: Grey) -> float:
    """The same measure on the edges of two thumbnails."""
    edges_a, edges_b = (
        cv2.Laplacian(cv2.resize(grey.astype("f4"), (16, 12), interpolation=cv2.INTER_AREA), -1)
        for grey in (a, b)
    )
    return _unexplained((edges_a - edges_b) ** 2, edges_a**2 + edges_b**2)


def _unexplained(error: np.ndarray, energy: np.ndarray) -> float:
    """About 1 for unrelated images. Cells count alike, so a logo or a caption cannot hide a cut."""
    return float(np.sum(error / (energy + _NOISE)) / (np.sum(energy / (energy + _NOISE)) + 1))
