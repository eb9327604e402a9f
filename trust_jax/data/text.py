"""Reads the JSON files and delimited tables that labels and detections come in."""

import contextlib
import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trust_jax.errors import InputError


class Row(NamedTuple):
    """One line of a table, which knows where it came from."""

    place: str
    fields: list[str]

    def number(self, column: int) -> float:
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(self.fields[column])):
                return value
        raise self._error(column, "a finite number with a decimal point")

    def integer(self, column: int) -> int:
        if not (value := self.number(column)).is_integer():
            raise self._error(column, "a whole number")
        return int(value)

    def _error(self, column: int, expected: str) -> InputError:
        found = self.fields[column][:40]
        return InputError(f"{self.place}, column {column + 1}: expected {expected}, not {found!r}.")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def parse_table(text: str, path: Path) -> list[Row]:
    """Splits lines at semicolons, commas, tabs or spaces, leaving out blanks and "# " comments."""
    lines = {
        number: line.strip()
        for number, line in enumerate(text.splitlines(), start=1)
        if line.strip(' \t,;"') and not line.lstrip().startswith("# ")
    }
    last_line = next(reversed(lines.values()), "")
    delimiter = next((mark for mark in ";\t," if mark in last_line), " ")
    rows = []
    for number, line in lines.items():
        place = f"{path}, line {number}"
        try:
            fields = next(
                csv.reader([line.rstrip(delimiter)], delimiter=delimiter, skipinitialspace=True)
            )
        except csv.Error as error:
            raise InputError(f"{place}: {error}.") from None
        rows.append(Row(place, [field.strip() for field in fields]))
    return rows


def parse_frame_table(text: str, path: Path, min_columns: int) -> list[Row]:
    """Returns the rows of a table whose first column is the frame, without its header if any."""
    rows = parse_table(text, path)
    if rows and "frame" in rows[0].fields[0].casefold():
        rows = rows[1:]
    for row in rows:
        if len(row.fields) != (expected := max(min_columns, len(rows[-1].fields))):
            raise InputError(
                f"{row.place}: found {len(row.fields)} columns, but expected {expected} as in "
                f"{'the last line' if expected > min_columns else 'MOTChallenge files'}."
            )
    return rows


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
