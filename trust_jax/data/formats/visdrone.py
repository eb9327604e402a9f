"""VisDrone: left, top, width, height, score, class, truncation and occlusion.

DET has a file for each image. MOT and VID have one for each video, with frame and id in front.
"""

from collections.abc import Sequence
from pathlib import Path

from trust_jax.data import text
from trust_jax.data.formats import mot
from trust_jax.data.formats.parsed_file import ParsedFile, sample_row
from trust_jax.data.labels.table import AnnotatedImage, Annotation, Labels, Role, corners
from trust_jax.errors import InputError

_CLASSES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)
_IGNORED_REGION, _OTHERS = 0, 11
_LIMITS = (1, _OTHERS, 2, 2)
"""The largest score, class, truncation and occlusion."""


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    files = source.files("annotations/*.txt", "*.txt") or [source.path]
    if _fits(sample_row(files) if source.kind == "folder" else source.sample, 8):
        return {"": Labels.from_images(_CLASSES, list(map(_image, files)))}
    # MOT15 has ten columns too. Its last three are a position, or one number as a placeholder.
    rows = mot.ordered_rows(*source.table)
    is_filled = any(len(set(row.fields[-3:])) > 1 for row in rows)
    is_tracked = is_filled and all(_fits(row.fields, 10) for row in rows)
    if is_tracked and not mot.names_beside(source.path):
        return {"": Labels.from_annotations(_CLASSES, map(_tracked, rows))}
    return None


def _fits(fields: Sequence[str], columns: int) -> bool:
    return len(fields) == columns and all(
        (whole := field.removesuffix(".0")).isdecimal() and int(whole) <= limit
        for field, limit in zip(fields[-4:], _LIMITS, strict=True)
    )


def _image(path: Path) -> AnnotatedImage:
    rows = mot.ordered_rows(*ParsedFile(path).table)
    return AnnotatedImage(path.stem, (0, 0), list(map(_annotation, rows)))


def _tracked(row: text.Row) -> Annotation:
    return _annotation(row, 2)._replace(frame=mot.frame_of(row), track=mot.track_of(row))


def _annotation(row: text.Row, first: int = 0) -> Annotation:
    if not _fits(row.fields, first + 8):
        raise InputError(f"{row.place} does not end in VisDrone's score, class and two flags.")
    left, top, width, height, score, kind = (row.number(first + column) for column in range(6))
    name = None if kind in (_IGNORED_REGION, _OTHERS) else _CLASSES[int(kind) - 1]
    role = Role.OBJECT if name and score else Role.DISTRACTOR
    role = Role.REGION if kind == _IGNORED_REGION else role
    return Annotation(row.place, 0, name, corners(left, top, width, height), None, role)
