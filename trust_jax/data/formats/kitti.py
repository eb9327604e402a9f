"""KITTI tracking text: frame, id, type, truncation, occlusion, angle, corners, and 3-D fields."""

from trust_jax.data.formats.mot import track_of
from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.labels.table import Annotation, Labels, Role
from trust_jax.errors import InputError

_CLASSES = ("car", "pedestrian", "cyclist", "truck", "tram")
_MEANINGS: dict[str, tuple[Role, tuple[str | None, ...]]] = {
    **{name: (Role.OBJECT, (name,)) for name in _CLASSES},
    "van": (Role.DISTRACTOR, ("car", "truck")),
    "person": (Role.DISTRACTOR, ("pedestrian",)),
    "person_sitting": (Role.DISTRACTOR, ("pedestrian",)),
    "misc": (Role.DISTRACTOR, ()),
    "dontcare": (Role.REGION, (None,)),
}
"""Each type's role, and the classes for which it plays it."""

# The benchmark's limits, as in TrackEval. Truncation and occlusion are whole levels.
_MAX_TRUNCATION, _MAX_OCCLUSION, _MIN_HEIGHT = 0, 2, 25


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    if len(source.sample) not in (15, 17, 18):
        return None
    if len(source.sample) == 15:
        raise InputError(f"{source.path} is KITTI's object format. Only its tracking one is read.")
    annotations = []
    _, rows = source.table
    for row in rows:
        if (kind := row.fields[2].casefold()) not in _MEANINGS:
            raise InputError(
                f"{row.place}: {row.fields[2]!r} is none of KITTI's types ({', '.join(_MEANINGS)})."
            )
        role, class_names = _MEANINGS[kind]
        is_hard = int(row.number(3)) > _MAX_TRUNCATION or int(row.number(4)) > _MAX_OCCLUSION
        if role == Role.OBJECT and is_hard:
            role = Role.DISTRACTOR
        box = row.number(6), row.number(7), row.number(8), row.number(9)
        frame, track = row.integer(0), track_of(row)
        annotations += [
            Annotation(row.place, frame, name, box, track, role) for name in class_names
        ]
    labels = Labels.from_annotations(
        _CLASSES, annotations, min_height=_MIN_HEIGHT, covers_video=True
    )
    return {"": labels}
