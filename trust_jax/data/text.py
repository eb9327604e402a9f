"""Reads text, JSON and delimited tables as people and spreadsheets save them."""

import contextlib
import csv
import io
import json
import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trust_jax.errors import InputError

_SEPARATOR_LINE = re.compile(r'"?sep=(.)[",;\s]*', re.IGNORECASE)  # Excel's.
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_FAILED_CELL = re.compile(r"#\S+[!?]|#?n/?[av]|#{3,}|err:\d+|[-+]?(nan|inf)|null|none", re.I)
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
"""For each decimal mark, the numbers whose thousands are set off by the other mark."""
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}([\s']\d{3})+([.,]\d*)?")


class Row(NamedTuple):
    """One line of a table, which knows where it came from.

    Attributes:
        decimal_mark: "." or ",", or "" if nothing in the table shows which it uses.
    """

    place: str
    fields: list[str]
    decimal_mark: str = "."

    def number(self, column: int) -> float:
        field = self.fields[column].replace("\N{MINUS SIGN}", "-")
        if _SPACED.fullmatch(field):
            field = re.sub(r"[\s']", "", field)
        if not self.decimal_mark:
            if any(grouped.fullmatch(field) for grouped in _GROUPED.values()):
                raise self._error(column, "a number whose mark cannot be a thousands separator")
        elif (other := "." if self.decimal_mark == "," else ",") in field:
            if not _GROUPED[self.decimal_mark].fullmatch(field):
                raise self._error(column, f"the decimal mark {self.decimal_mark!r} throughout")
            field = field.replace(other, "")
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(field.replace(",", "."))):
                return value
        raise self._error(column, "a finite number")

    def integer(self, column: int) -> int:
        if not (value := self.number(column)).is_integer():
            raise self._error(column, "a whole number")
        return int(value)

    def _error(self, column: int, expected: str) -> InputError:
        found = self.fields[column][:40]
        return InputError(f"{self.place}, column {column + 1}: expected {expected}, not {found!r}.")


def read_text(path: Path) -> str:
    """Reads UTF-8, or the UTF-16 that PowerShell and Excel's "Unicode text" write."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))


def parse_json(text: str, path: Path, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def parse_table(text: str, path: Path) -> list[Row]:
    """Splits lines at semicolons, tabs, commas, bars or spaces, or as a "sep=" line says.

    Blank lines, "# " comments and empty columns at either side are left out. Titles are not.
    """
    lines, delimiter = {}, ""
    for number, line in enumerate(text.replace("\N{NO-BREAK SPACE}", " ").splitlines(), start=1):
        if stated := _SEPARATOR_LINE.fullmatch(line):
            delimiter = stated[1]
        elif line.strip(' \t,;"\x1a') and not line.lstrip().startswith(("# ", "```")):
            lines[number] = line.strip()
    if not delimiter:
        # A title or a footnote may hold any mark, so a line of numbers decides if there is one.
        numeric = [line for line in lines.values() if re.match(r'[,;"]*\d', line)]
        sample = (numeric or ["", *lines.values()])[-1]
        delimiter = next((mark for mark in ";\t|," if mark in sample), " ")

    table = {}
    for number, line in lines.items():
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except (csv.Error, ValueError) as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
        table[number] = fields = [cell.strip() for cell in cells]
        while len(fields) > 1 and not fields[-1]:
            fields.pop()
    margin = min((_leading_blanks(fields) for fields in table.values()), default=0)
    mark = _decimal_mark([field for fields in table.values() for field in fields], delimiter)
    return [Row(f"{path}, line {n}", fields[margin:], mark) for n, fields in table.items()]


def _leading_blanks(fields: list[str]) -> int:
    return next((column for column, field in enumerate(fields) if field), 0)


def _decimal_mark(fields: list[str], delimiter: str) -> str:
    """Finds a number that only one convention explains: 0,5 or 1,234.5, but not 1,234."""
    for field in reversed(fields):  # From the end, where a title cannot mislead.
        if ("." in field or "," in field) and _NUMBER.fullmatch(field):
            mark, other = (".", ",") if field.rfind(".") > field.rfind(",") else (",", ".")
            if not _GROUPED[other].fullmatch(field):
                return mark
    is_in_doubt = delimiter == ";" or any("," in f and _NUMBER.fullmatch(f) for f in fields)
    return "" if is_in_doubt else "."


def parse_number_table(text: str, path: Path) -> tuple[list[Row], list[Row]]:
    """Returns the titles and header above a table of numbers, and its equally long rows."""
    rows = parse_table(text, path)
    start = next((n for n, row in enumerate(rows) if not _is_heading(row)), len(rows))
    headings, rows = rows[:start], rows[start:]
    usual = max(statistics.multimode(len(row.fields) for row in rows), default=0)
    for row in rows:
        if len(row.fields) != usual:
            raise InputError(
                f"{row.place}: found {len(row.fields)} columns, but the other lines have {usual}. "
                'Repair the line or, if it is a note, start it with "# ".'
            )
    return headings, rows


def _is_heading(row: Row) -> bool:
    """Tells a title or header from a data row, even one that is cut short or holds errors."""
    if row.fields == [str(column) for column in range(max(len(row.fields), 6))]:
        return True  # What pandas writes for columns without names.
    line = " ".join(row.fields)
    tokens = re.findall(r"[^\s,;|]+", line)
    values = sum(bool(_NUMBER.fullmatch(t) or _FAILED_CELL.fullmatch(t)) for t in tokens)
    numeric_cells = sum(bool(_NUMBER.fullmatch(field)) for field in row.fields)
    return (
        not _NUMBER.fullmatch(row.fields[0])
        and not re.search(r"[\x00-\x08]", line)
        and re.search(r"[^\W\d]|\d[-/:]\d", line) is not None  # A word, a date or a time.
        and 2 * values <= len(tokens)
        and numeric_cells <= 2
    )


@contextlib.contextmanager
def expecting(form: str, path: Path) -> Iterator[None]:
    """Turns a missing key or a value of the wrong type, met while walking JSON, into one line."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path} is not valid {form}: {error} is missing.") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not valid {form}: {error}.") from None
