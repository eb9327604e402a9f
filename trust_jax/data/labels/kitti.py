"""KITTI tracking text: frame, id, type, truncation, occlusion, angle, corners, and 3-D fields."""

from collections.abc import Sequence

from trust_jax.data.labels.table import Annotation, Labels, Role
from trust_jax.data.text import Row
from trust_jax.errors import InputError

COLUMNS = (17, 18)

_CLASSES = ("car", "pedestrian", "cyclist", "truck", "tram")
_MEANINGS: dict[str, tuple[Role, tuple[str | None, ...]]] = {
    **{name: (Role.OBJECT, (name,)) for name in _CLASSES},
    "van": (Role.DISTRACTOR, ("car", "truck")),
    "person": (Role.DISTRACTOR, ("pedestrian",)),
    "person_sitting": (Role.DISTRACTOR, ("pedestrian",)),
    "misc": (Role.DISTRACTOR, (None,)),
    "dontcare": (Role.REGION, (None,)),
}
"""Each type's role, and the classes for which it plays it."""


def read_kitti(rows: Sequence[Row]) -> Labels:
    annotations = []
    for row in rows:
        if (kind := row.fields[2].casefold()) not in _MEANINGS:
            raise InputError(
                f"{row.place}: {row.fields[2]!r} is none of KITTI's types ({', '.join(_MEANINGS)})."
            )
        role, class_names = _MEANINGS[kind]
        box = row.number(6), row.number(7), row.number(8), row.number(9)
        track = row.integer(1) if row.integer(1) >= 0 else None
        annotations += [
            Annotation(row.place, row.integer(0), name, box, track, role) for name in class_names
        ]
    return Labels.from_annotations(_CLASSES, annotations)
