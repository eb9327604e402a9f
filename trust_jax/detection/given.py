"""Reads what a user's own detector returns for one image, and matches its classes to theirs."""

import logging
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from trust_jax.data.class_names import abridged, check_encodable, plain_name
from trust_jax.errors import InputError

CLASS_NAME = "class_name"
"""supervision's own key in `Detections.data`."""

OTHER = -1
"""The label of a box whose class was not asked for."""

Classes = Iterable[str] | Mapping[int, str]
"""Names in the order of the detector's class ids, or a dictionary from some ids to names."""

_FEWEST_ROWS = 32

logger = logging.getLogger(__name__)


class GivenBoxes(NamedTuple):
    """Any number of boxes, checked. `labels` index `ClassTable.names`, or are `OTHER`."""

    boxes: Float[np.ndarray, "n 4"]
    scores: Float[np.ndarray, " n"]
    labels: Int[np.ndarray, " n"]


class ClassTable:
    """The classes that a user asked for. Ids that share a name are one class.

    Attributes:
        names: Each class's name.
        ids: Each class's first id.
    """

    def __init__(self, classes: Classes) -> None:
        self._is_numbered, self._has_warned = isinstance(classes, Mapping), False
        by_id = _names_by_id(classes)
        self._by_name: dict[str, int] = {}
        self._by_id = {
            class_id: self._by_name.setdefault(plain_name(name), len(self._by_name))
            for class_id, name in by_id.items()
        }
        firsts = {label: class_id for class_id, label in reversed(self._by_id.items())}
        self.ids = tuple(firsts[label] for label in range(len(firsts)))
        self.names = tuple(by_id[class_id] for class_id in self.ids)

    def labels(self, ids: list[Any] | None, names: list[Any] | None) -> list[int] | None:
        """Goes by `names`, unless the user numbered the classes or there are only `ids`."""
        if names is not None and (ids is None or not self._is_numbered):
            known = {name: self._by_name.get(plain_name(str(name)), OTHER) for name in set(names)}
            if OTHER in known.values() and not self._has_warned:
                other = min(str(name) for name in known if known[name] == OTHER)
                logger.warning(
                    "Only %s are tracked, not %r or others.", abridged(self.names), other
                )
                self._has_warned = True
            return [known[name] for name in names]
        if ids is None:
            return None
        for class_id in set(ids) - self._by_id.keys():
            if not (self._is_numbered and isinstance(class_id, int | float) and class_id % 1 == 0):
                raise InputError(
                    f"A box has the class id {class_id!r}, but classes names the ids 0 to "
                    f"{len(self._by_id) - 1}. List all of the detector's classes in order, or "
                    "number those that you want, as in classes={0: 'person', 2: 'car'}."
                )
        return [self._by_id.get(class_id, OTHER) for class_id in ids]


def _names_by_id(classes: Any) -> dict[int, str]:
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str | Set)
    pairs = (
        classes.items() if isinstance(classes, Mapping) else enumerate(classes if is_list else ())
    )
    by_id = {str(class_id): name for class_id, name in pairs}
    is_valid = (k.isdecimal() and isinstance(v, str) and v.strip() for k, v in by_id.items())
    if not (by_id and all(is_valid)):
        raise InputError(
            "classes must name the detector's classes, as in ['person', 'car'] or "
            f"{{0: 'person', 2: 'car'}}, not {reprlib.repr(classes)}."
        )
    check_encodable(list(by_id.values()), "The classes")
    return {int(class_id): str(name) for class_id, name in by_id.items()}


def read_boxes(given: Any, table: ClassTable, *, needs_classes: bool = True) -> GivenBoxes:
    """Reads `supervision.Detections` or `(boxes, scores, class_ids)`.

    Boxes without scores all score 1. Those without classes get the first, if it is the only one
    or the caller does not `needs_classes`.
    """
    if hasattr(given, "xyxy") and hasattr(given, "class_id"):
        boxes, scores, ids = given.xyxy, given.confidence, given.class_id
        names = given.data.get(CLASS_NAME)
    elif isinstance(given, tuple | list) and len(given) == 3:
        (boxes, scores, ids), names = given, None
    else:
        kind = f"{len(given)} values" if isinstance(given, tuple) else type(given).__name__
        raise InputError(
            "A detector must return supervision.Detections or (boxes, scores, class_ids), "
            f"not {'None' if given is None else kind}."
        )

    boxes = _array("boxes", boxes, np.float32)
    if boxes.shape != (0,) and boxes.shape[1:] != (4,):
        raise InputError(f"boxes must be rows of x0, y0, x1, y1, not of shape {boxes.shape}.")
    count = len(boxes)
    scores = np.ones(count, np.float32) if scores is None else _array("scores", scores, np.float32)
    ids = None if ids is None else _array("class_ids", ids)
    for name, values in ("scores", scores), ("class_ids", ids):
        if values is not None and values.shape != (count,) and (count or values.size):
            raise InputError(f"{count} boxes need {count} {name}, not shape {values.shape}.")
    if not count:
        return GivenBoxes(boxes.reshape(0, 4), scores.reshape(0), np.zeros(0, int))
    if ((scores < 0) | (scores > 1)).any():
        raise InputError(f"Scores must be from 0 to 1, not {scores.min():g} to {scores.max():g}.")

    if ids is not None and ids.dtype.kind == "U":
        ids, names = None, ids
    labels = table.labels(*(None if x is None else np.asarray(x).tolist() for x in (ids, names)))
    if labels is None and needs_classes and len(table.names) > 1:
        raise InputError("The boxes have no classes. Give each a class id, or name only one class.")
    return GivenBoxes(boxes, scores, np.array(labels or [0] * count))


def _array(name: str, values: Any, dtype: Any = None) -> np.ndarray:
    try:
        is_tensor = hasattr(values, "tolist") and not isinstance(values, np.ndarray)
        return np.asarray(values.tolist() if is_tensor else values, dtype)  # Also from a GPU.
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error


def rows_for(count: int) -> int:
    """Returns the rows to pad `count` boxes to. Each size compiles a step, so there are few."""
    rows = _FEWEST_ROWS
    while rows < count:
        rows *= 4
    return rows
