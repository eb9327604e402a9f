"""To and from the `Detections` of supervision, which is needed only for `to_supervision`."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from trust_jax.detection.frames import pad_detections
from trust_jax.detection.given import CLASS_NAME
from trust_jax.errors import InputError, unknown_name
from trust_jax.types import Detections, DetectorSpec, FrameOutputs

if TYPE_CHECKING:
    import supervision

SOURCE_QUERY = "source_query"
"""The key in `Detections.data` of each box's index among the detector's; -1 while it coasts."""


def to_supervision(
    detections: Detections, spec: DetectorSpec, threshold: float | None = None
) -> "supervision.Detections":
    """Returns one frame's boxes from `threshold` up, by default the detector's `confident`.

    `tracker_id` is -1 for a box without a track. `data` has each box's "class_name" and
    "source_query".
    """
    import supervision

    if np.ndim(detections.valid) != 1:
        raise InputError("to_supervision takes one frame's detections, without a time axis.")
    found = jax.device_get(detections)
    lowest = spec.score_scale.confident if threshold is None else threshold
    shown = found.valid & (found.scores >= lowest)
    return supervision.Detections(
        xyxy=found.boxes[shown],
        confidence=found.scores[shown],
        class_id=found.labels[shown],
        tracker_id=found.track_ids[shown],
        data={
            CLASS_NAME: np.array([spec.class_names[label] for label in found.labels[shown]], str),
            SOURCE_QUERY: found.source_query[shown],
        },
    )


def from_supervision(
    detections: "supervision.Detections",
    spec: DetectorSpec,
    *,
    image_size: tuple[int, int],
    time: float | None = None,
) -> FrameOutputs:
    """Pads another detector's boxes for one frame, as `pad_detections` does. Box i is query i.

    Classes go by `data["class_name"]` if there is one, or else `class_id` indexes those of `spec`.
    """
    labels, scores = detections.class_id, detections.confidence
    if CLASS_NAME in detections.data:
        index = {name: label for label, name in enumerate(spec.class_names)}
        names = [str(name) for name in detections.data[CLASS_NAME]]
        for name in sorted(set(names) - index.keys()):
            raise unknown_name("class for this spec:", name, index)
        labels = np.array([index[name] for name in names], int)
    if len(detections) and (labels is None or scores is None):
        raise InputError("from_supervision needs each box's confidence, and its class.")
    return pad_detections(
        detections.xyxy,
        () if scores is None else scores,
        () if labels is None else labels,
        spec=spec,
        image_size=image_size,
        time=time,
    )
