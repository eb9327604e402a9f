"""A method's boxes for one video, as columns, and how they are lined up with its labels."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from trust_jax.data.class_names import abridged, plain_name
from trust_jax.data.labels.fitting import Footage, fit_labels
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name
from trust_jax.runs import results
from trust_jax.runs.manifest import DetectManifest

if TYPE_CHECKING:
    from trust_jax.types import Detections


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """Every box of a run, weak ones included, ordered by frame.

    Attributes:
        class_names: The classes that were requested.
        num_frames: How many frames ran, from frame 0.
        frame: Each box's frame.
        box: x0, y0, x1, y1 in pixels.
        score: Higher is surer.
        label: Indices into `class_names`.
        track_id: -1 for a box without a track.
    """

    class_names: tuple[str, ...]
    num_frames: int
    frame: Int[np.ndarray, " boxes"]
    box: Float[np.ndarray, "boxes 4"]
    score: Float[np.ndarray, " boxes"]
    label: Int[np.ndarray, " boxes"]
    track_id: Int[np.ndarray, " boxes"]

    @classmethod
    def from_detections(cls, detections: "Detections", class_names: Sequence[str]) -> Self:
        """Collects the valid rows of detections that have a leading time axis."""
        valid = np.asarray(detections.valid)
        columns = detections.boxes, detections.scores, detections.labels, detections.track_ids
        rows = np.nonzero(valid)
        return cls(tuple(class_names), len(valid), rows[0], *(np.asarray(c)[rows] for c in columns))

    @classmethod
    def from_folder(cls, folder: str | os.PathLike) -> Self:
        """Reads what `detect` wrote: for an interrupted run, up to its last checkpoint."""
        run = DetectManifest.read(Path(folder))
        blocks = results.box_blocks(Path(folder), run)
        boxes = np.concatenate([np.empty(0, results.BOX), *blocks])
        columns = {name: np.ascontiguousarray(boxes[name]) for name in boxes.dtype.names or ()}
        columns["label"] = columns["label"].astype(np.int32)
        return cls(tuple(run.classes), run.frames, **columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins consecutive stretches of one video."""
        starts = np.cumsum([0, *(part.num_frames for part in parts)])
        columns = [
            (part.frame + start, part.box, part.score, part.label, part.track_id)
            for part, start in zip(parts, starts, strict=False)
        ]
        joined = map(np.concatenate, zip(*columns, strict=True))
        return cls(parts[0].class_names, int(starts[-1]), *joined)

    def select(self, chosen: Bool[np.ndarray, " boxes"]) -> Self:
        columns = self.frame, self.box, self.score, self.label, self.track_id
        return type(self)(self.class_names, self.num_frames, *(c[chosen] for c in columns))


class Alignment:
    """Which frames and classes of a video can be scored: those both labelled and run.

    Attributes:
        labels: The labels of the frames that ran.
        label_of: Each requested class's index into `labels.class_names`, or -1.
        requested: Whether the run looked for each of `labels.class_names`.
    """

    def __init__(
        self,
        labels: Labels,
        class_names: Sequence[str],
        footage: Footage | int,
        class_map: Mapping[str, str] | None = None,
    ) -> None:
        """Matches classes by name, whatever their case, after `class_map` renames the run's.

        `footage` may be just the number of frames that ran.
        """
        self.labels = fit_labels(
            labels, footage if isinstance(footage, Footage) else Footage(footage)
        )
        self.label_of = _match_classes(class_names, labels.class_names, class_map or {})
        self.requested = np.isin(np.arange(len(labels.class_names)), self.label_of)
        if not self.requested.any() and "".join(labels.class_names).isdecimal():
            raise InputError(
                f"The labels have no class names, only numbers ({abridged(labels.class_names)}). "
                "For YOLO, put its classes.txt or data.yaml beside them; or pair them as in "
                f"--class_map={class_names[0]}:0."
            )
        if not self.requested.any():
            raise InputError(
                f"No requested class ({abridged(class_names)}) is labelled "
                f"({abridged(labels.class_names)}). Pair them with --class_map=REQUESTED:LABELLED."
            )

    def __call__(self, predictions: Predictions) -> Predictions:
        """Returns the boxes that can be scored, in the labels' classes and pixels."""
        label = self.label_of[predictions.label]
        renamed = dataclasses.replace(predictions, class_names=self.labels.class_names, label=label)
        found = renamed.select((label >= 0) & np.isin(predictions.frame, self.labels.frames))
        return dataclasses.replace(found, box=self.in_label_pixels(found.box, found.frame))

    def in_label_pixels(
        self, box: Float[np.ndarray, "boxes 4"], frame: Int[np.ndarray, " boxes"]
    ) -> Float[np.ndarray, "boxes 4"]:
        if (scale := self.labels.tags.get("scale")) is None:
            return box
        return box * np.tile(scale[np.searchsorted(self.labels.frames, frame)], 2)


def xywh(corners: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "boxes 4"]:
    """Returns COCO's form of a box: left, top, width, height."""
    corners = corners.astype(np.float64)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _match_classes(
    requested: Sequence[str], labelled: Sequence[str], class_map: Mapping[str, str]
) -> Int[np.ndarray, " requested"]:
    """Returns each requested class's index among the labelled ones, or -1."""
    index = {plain_name(name): position for position, name in enumerate(labelled)}
    renames = {}
    for source, target in class_map.items():
        if plain_name(target) in index:
            renames[plain_name(source)] = plain_name(target)
        elif plain_name(source) in index and plain_name(target) in map(plain_name, requested):
            renames[plain_name(target)] = plain_name(source)  # Written the other way round.
        else:
            raise unknown_name("labelled class", target, labelled)
    return np.array([index.get(renames.get(name, name), -1) for name in map(plain_name, requested)])
