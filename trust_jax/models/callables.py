"""A function from an image to boxes, with the interface of a `Detector`. It needs no flax."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from trust_jax.detection.frames import pad_detections
from trust_jax.detection.given import OTHER, Classes, ClassTable, read_boxes, rows_for
from trust_jax.errors import InputError
from trust_jax.types import MODERATE, DetectorSpec, FrameOutputs, Image, Origin, ScoreScale

USUAL_BOXES = 300
"""The most that YOLO or RT-DETR gives. Frames with up to that many share one compiled step."""

_OWN = Origin("callable")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class HostFrame:
    """An image and its time. It has no leaves, so `jax.device_put` leaves it on the host."""

    image: Image
    time: float | None


class CallableDetector:
    """Runs a function on each frame. A frame with more boxes than `spec` has rows gets more rows.

    Args:
        function: From an RGB image to `supervision.Detections` or `(boxes, scores, class_ids)`.
        classes: What its class ids mean. Boxes of other classes are left out.
        score_scale: How to read its scores. With None, `detect` takes that from the stream.
        origin: What a run notes of it.
    """

    def __init__(
        self,
        function: Callable[[Image], Any],
        classes: Classes,
        score_scale: ScoreScale | None = None,
        origin: Origin = _OWN,
    ) -> None:
        self._function, self._table, self.origin = function, ClassTable(classes), origin
        self.has_score_scale = score_scale is not None
        rows = rows_for(USUAL_BOXES)
        self.spec = DetectorSpec(self._table.names, rows, 0, score_scale or MODERATE)

    def __call__(self, image: Image, time: float | None = None) -> FrameOutputs:
        return self.infer(self.prepare(image, time))

    def prepare(self, image: Image, time: float | None = None) -> HostFrame:
        """Copies the image, so that the function may draw on it or hand it to torch."""
        return HostFrame(np.array(image, order="C"), time)

    def infer(self, frame: HostFrame) -> FrameOutputs:
        height, width = frame.image.shape[:2]
        given = read_boxes(self._function(frame.image), self._table)
        if 0 < given.boxes.max(initial=0) < 2 < min(height, width):
            raise InputError(
                "The detector's boxes look like shares of the image. Multiply them by its width "
                "and height, to give x0, y0, x1, y1 in pixels."
            )
        boxes, scores, labels = (field[given.labels != OTHER] for field in given)
        spec = dataclasses.replace(self.spec, num_queries=rows_for(max(len(boxes), USUAL_BOXES)))
        size = width, height
        return pad_detections(boxes, scores, labels, spec=spec, image_size=size, time=frame.time)
