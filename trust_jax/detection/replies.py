"""Puts a method's answers in the terms of the `supervision.Detections` that a user gave."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from trust_jax.detection.given import CLASS_NAME, OTHER, ClassTable, GivenBoxes
from trust_jax.detection.interchange import SOURCE_QUERY
from trust_jax.filters.assignment import UNMATCHED

_POINTS = {"keypoints_xy", "xyxyxyxy"}  # supervision's keys for keypoints and oriented boxes.


class Answer(NamedTuple):
    """A row for each given box, and then one for each track with an id that has no box."""

    boxes: Float[np.ndarray, "rows 4"]
    scores: Float[np.ndarray, " rows"]
    labels: Int[np.ndarray, " rows"]
    track_ids: Int[np.ndarray, " rows"]
    is_shown: Int[np.ndarray, " rows"]


class Replies:
    """Remembers, for one video, the user's class ids and each missed track's mask and data."""

    def __init__(self, table: ClassTable) -> None:
        self._names, self._class_ids = np.array(table.names), np.array(table.ids)
        self._has_classes, self._has_extras = True, False
        self._previous: Any = None
        self._previous_rows: dict[int, int] = {}
        self._last_seen: dict[int, Any] = {}

    def to(self, detections: Any, given: GivenBoxes, answer: Answer) -> Any:
        """Returns what `Tracker.update` does, for `detections` that were read as `given`."""
        if count := len(given.scores):  # An empty frame says nothing of the detector's fields.
            self._note_fields(detections, given)
        rows = np.flatnonzero(answer.is_shown | (np.arange(len(answer.scores)) < count))
        fields = {
            "xyxy": answer.boxes[rows],
            "confidence": answer.scores[rows],
            "tracker_id": np.where(answer.is_shown, answer.track_ids, UNMATCHED)[rows].astype(int),
        }
        data = {SOURCE_QUERY: np.where(rows < count, rows, UNMATCHED)}
        if self._has_classes:
            labels = answer.labels[rows]
            fields["class_id"], data[CLASS_NAME] = self._class_ids[labels], self._names[labels]
        if count and detections.class_id is not None:  # Several ids may share a class.
            is_kept = answer.labels[:count] == given.labels
            np.copyto(fields["class_id"][:count], detections.class_id, "unsafe", where=is_kept)
        if (others := np.flatnonzero(given.labels == OTHER)).size:
            _restore(others, detections, given, fields, data)

        def part(rows: slice, extras: dict[str, Any], mask: Any = None) -> Any:
            return type(detections)(
                **{key: values[rows] for key, values in fields.items()},
                mask=mask,
                data=extras | {key: values[rows] for key, values in data.items()},
                metadata=dict(detections.metadata),
            )

        if not self._has_extras:
            return part(slice(None), {})
        seen = part(slice(count), detections.data, detections.mask)
        self._remember(seen, answer.track_ids)
        parts = [seen] if count else []
        for row, track in enumerate(fields["tracker_id"][count:].tolist(), count):
            last = self._last_seen.get(track)
            # All of a frame's boxes must have the same fields, and a detector may change them.
            if last is not None and all(_fields(last) == _fields(first) for first in parts[:1]):
                parts.append(_moved(last, part(slice(row, row + 1), {})))
        return type(seen).merge(parts) if len(parts) > 1 else (parts or [seen])[0]

    def _note_fields(self, detections: Any, given: GivenBoxes) -> None:
        if detections.class_id is not None:
            is_known = given.labels != OTHER
            self._class_ids[given.labels[is_known]] = detections.class_id[is_known]
        is_classified = detections.class_id is not None or CLASS_NAME in detections.data
        self._has_classes = is_classified or len(self._names) == 1
        extras = detections.data.keys() - {CLASS_NAME, SOURCE_QUERY}
        self._has_extras = bool(extras) or detections.mask is not None

    def _remember(self, seen: Any, track_ids: Int[np.ndarray, " rows"]) -> None:
        """Copies a track's row out of the frame before only once it is missed: masks are large."""
        missed = set(track_ids[len(seen) :].tolist())
        self._last_seen = {track: self._last_seen[track] for track in missed & set(self._last_seen)}
        for track in missed & set(self._previous_rows):
            self._last_seen[track] = self._previous[self._previous_rows[track]]
        self._previous = dataclasses.replace(seen, xyxy=seen.xyxy.copy(), data=dict(seen.data))
        self._previous_rows = {x: row for row, x in enumerate(track_ids[: len(seen)].tolist())}


def _restore(
    rows: np.ndarray, detections: Any, given: GivenBoxes, fields: dict, data: dict
) -> None:
    """Gives boxes of classes that are not tracked their own score and class back."""
    fields["confidence"][rows] = given.scores[rows]
    if (ids := detections.class_id) is None:
        fields["class_id"][rows] = OTHER
    names = np.asarray(detections.data.get(CLASS_NAME, ids))[rows].astype(str)
    data[CLASS_NAME] = data[CLASS_NAME].astype(np.result_type(names, data[CLASS_NAME]))
    data[CLASS_NAME][rows] = names


def _fields(detections: Any) -> tuple[Any, ...]:
    mask_size = None if detections.mask is None else detections.mask.shape[1:]
    return mask_size, detections.data.keys(), detections.class_id is None


def _moved(last: Any, now: Any) -> Any:
    """Returns the one box of `now` with the mask and data of `last`, shifted as the box is."""
    import supervision

    shift, data, mask = (now.xyxy - last.xyxy).reshape(2, 2).mean(axis=0), dict(last.data), None
    for key in data.keys() & _POINTS:
        points = np.asarray(data[key])
        data[key] = points + shift * points.any(axis=-1, keepdims=True)  # 0, 0 is a hidden joint.
    if last.mask is not None:
        dense = np.asarray(last.mask)
        mask = supervision.move_masks(dense, shift.round().astype(int), dense.shape[:0:-1])
    return dataclasses.replace(now, mask=mask, data=data | now.data)
