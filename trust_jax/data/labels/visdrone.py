"""VisDrone: left, top, width, height, score, class, truncation and occlusion.

DET has a file for each image. MOT and VID have one for each video, with frame and id in front.
"""

from collections.abc import Sequence
from pathlib import Path

from trust_jax.data import text
from trust_jax.data.labels import mot
from trust_jax.data.labels.source import Source, sample_row
from trust_jax.data.labels.table import Annotation, Image, Labels, Role
from trust_jax.errors import InputError

_CLASSES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)
_IGNORED_REGION, _OTHERS = 0, 11
_LIMITS = (1, _OTHERS, 2, 2)
"""The largest score, class, truncation and occlusion."""


def recognises(source: Source) -> bool:
    if source.path.is_dir():
        return _fits(sample_row(_image_files(source)), 8)
    if _fits(source.sample, 8):
        return True
    # MOT15 has ten columns too. Its last three are a position, or one number as a placeholder.
    rows = [row.fields for row in source.rows]
    is_filled = any(len(set(row[-3:])) > 1 for row in rows)
    return is_filled and all(_fits(row, 10) for row in rows) and not mot.names_beside(source.path)


def read(source: Source) -> dict[str, Labels]:
    if len(source.sample) == 10:
        return {"": Labels.from_annotations(_CLASSES, map(_tracked, source.rows))}
    files = _image_files(source) or [source.path]
    images = [Image(file.stem, (0, 0), list(map(_annotation, Source(file).rows))) for file in files]
    return {"": Labels.from_images(_CLASSES, images)}


def _image_files(source: Source) -> list[Path]:
    return source.files("annotations/*.txt", "*.txt")


def _fits(fields: Sequence[str], columns: int) -> bool:
    return len(fields) == columns and all(
        (whole := field.removesuffix(".0")).isdecimal() and int(whole) <= limit
        for field, limit in zip(fields[-4:], _LIMITS, strict=True)
    )


def _tracked(row: text.Row) -> Annotation:
    frame, _ = mot.frame_and_box(row)
    return _annotation(row, 2)._replace(frame=frame, track=mot.track(row))


def _annotation(row: text.Row, first: int = 0) -> Annotation:
    if not _fits(row.fields, first + 8):
        raise InputError(f"{row.place} does not end in VisDrone's score, class and two flags.")
    left, top, width, height, score, kind = (row.number(first + column) for column in range(6))
    name = None if kind in (_IGNORED_REGION, _OTHERS) else _CLASSES[int(kind) - 1]
    role = Role.OBJECT if name and score else Role.DISTRACTOR
    box = left, top, left + width, top + height
    return Annotation(
        row.place, 0, name, box, None, Role.REGION if kind == _IGNORED_REGION else role
    )
