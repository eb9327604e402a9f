"""MOTChallenge text: frame, id, left, top, width, height, confidence, and more."""

from collections.abc import Sequence
from pathlib import Path

from trust_jax.data.labels.table import Annotation, Labels, Role
from trust_jax.data.text import Row, read_text
from trust_jax.errors import InputError

CLASS_NAME = "pedestrian"
MIN_COLUMNS = 6

_PEDESTRIAN = {-1, 1}
_DISTRACTORS = {2, 7, 8, 12}
"""Person on a vehicle, static person, distractor and reflection."""
_NON_MOTORISED_VEHICLE = 6
"""A distractor in MOT20 only."""


def read_mot(rows: Sequence[Row], path: Path) -> Labels:
    """Reads a gt.txt. A labels.txt beside it, as CVAT exports, names the classes."""
    names_path = path.with_name("labels.txt")
    if names_path != path and names_path.exists():
        names = [line.strip() for line in read_text(names_path).splitlines() if line.strip()]
        return Labels.from_annotations(names, [_named(row, names) for row in rows])

    is_mot20 = sequence_folder(path).name.startswith("MOT20")
    distractors = _DISTRACTORS | ({_NON_MOTORISED_VEHICLE} if is_mot20 else set())
    annotations = []
    for row in rows:
        annotation = _annotation(row, CLASS_NAME)
        if (class_id := _class_id(row)) in _PEDESTRIAN:
            annotations.append(annotation)
        elif class_id in distractors:
            annotations.append(annotation._replace(role=Role.DISTRACTOR))
        elif annotation.role == Role.OBJECT:
            raise InputError(
                f"{row.place}: class {class_id} is not MOTChallenge's pedestrian (1). "
                f"Name the classes, one a line from class 1, in {names_path}."
            )
    return Labels.from_annotations([CLASS_NAME], annotations)


def sequence_folder(path: Path) -> Path:
    """Returns SEQUENCE for SEQUENCE/gt/gt.txt or SEQUENCE/det/det.txt, else the file's folder."""
    folder = path.absolute().parent
    return folder.parent if folder.name in ("gt", "det") else folder


def frame_and_box(row: Row) -> tuple[int, tuple[float, float, float, float]]:
    """Returns the frame and corners, counted from 0. The file counts both from 1."""
    if row.integer(0) < 1:
        raise InputError(f"{row.place}: frame {row.fields[0]}, but MOTChallenge counts from 1.")
    left, top, width, height = (row.number(column) for column in range(2, 6))
    return row.integer(0) - 1, (left - 1, top - 1, left - 1 + width, top - 1 + height)


def _class_id(row: Row) -> int:
    # With ten columns (MOT15), the eighth is a position in the world.
    return row.integer(7) if len(row.fields) in (8, 9) else 1


def _named(row: Row, names: Sequence[str]) -> Annotation:
    if not 1 <= (class_id := _class_id(row)) <= len(names):
        raise InputError(f"{row.place}: class {class_id}, but labels.txt names {len(names)}.")
    return _annotation(row, names[class_id - 1])


def _annotation(row: Row, class_name: str) -> Annotation:
    frame, box = frame_and_box(row)
    track = row.integer(1)
    role = Role.REGION if len(row.fields) > 6 and row.number(6) == 0 else Role.OBJECT
    return Annotation(row.place, frame, class_name, box, track if track >= 0 else None, role)
