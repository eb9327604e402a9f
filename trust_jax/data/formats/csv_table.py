"""A CSV file with one row for each box, for spreadsheets and data frames."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from trust_jax.data.formats.detections import ExportFrame
from trust_jax.data.storage import printable

_COLUMNS = ("video", "frame", "time", "file", "track_id", "label", "score", "x0", "y0", "x1", "y1")
_FORMULA_STARTS = ("=", "+", "-", "@")


def write(frames: Iterable[ExportFrame]) -> Iterator[bytes]:
    yield codecs.BOM_UTF8 + _encoded([_COLUMNS])  # The mark tells Excel that names are UTF-8.
    for frame in frames:
        video, file = (as_text(printable(name)) for name in (frame.video, frame.file_name or ""))
        place = video, frame.number, frame.time, file
        rows = []
        for box, score, label, track in frame.rows(frame.boxes["box"].astype(float)):
            name = as_text(frame.classes[label][1])
            rows.append((*place, track if track >= 0 else "", name, round(score, 6), *box))
        yield _encoded(rows)


def as_text(name: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name


def _encoded(rows: Iterable[Sequence[object]]) -> bytes:
    """Quotes all text, so that a spreadsheet which splits at semicolons finds no formula either."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue().encode()
