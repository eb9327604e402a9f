"""Lists of class names: reading them from a file, and quoting them in a message."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from trust_jax.data import text
from trust_jax.errors import InputError

MAX_CLASSES = 50_000
MAX_NAME_LENGTH = 4096

_HEADINGS = re.compile(r"((class|label|category)[ _]?)?names?|class(es)?|labels?|categor(y|ies)")
_NUMBERED = re.compile(r"(\d+)[\s:.)]+\D")


def read_class_names(path: Path) -> tuple[str, ...]:
    """Reads one name a line, a JSON list of names, or the `categories` of a COCO or LVIS file."""
    content = text.read_text(path)
    is_json = text.is_json(content, path)
    names = _from_json(content, path) if is_json else _from_lines(content, path)
    if not 0 < len(names) <= MAX_CLASSES:
        raise InputError(f"{path} names {len(names):,} classes; give 1 to {MAX_CLASSES:,}.")
    if len(longest := max(names, key=len)) > MAX_NAME_LENGTH:
        raise InputError(f"{path}: {longest[:30]!r}... is over {MAX_NAME_LENGTH} characters long.")
    return tuple(names)


def abridged(names: Sequence[str], most: int = 12) -> str:
    """Lists names for a one-line message, however many there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def difference(key: str, found: object, wanted: object) -> str:
    """Says how a stored value differs from the one asked for, briefly even for a vocabulary."""
    if isinstance(found, list | tuple) and isinstance(wanted, list | tuple) and key == "classes":
        for place, (old, new) in enumerate(itertools.zip_longest(found, wanted), start=1):
            if old != new:
                return f"other classes: number {place} was {old!r}, not {new!r}"
    return f"{key}={found!r}, not {wanted!r}"


def _from_json(content: str, path: Path) -> list[str]:
    document = text.parse_json(content, path)
    with text.expecting("JSON for a list of classes", path):
        entries = document if isinstance(document, list) else document["categories"]
        names = [entry["name"] if isinstance(entry, dict) else entry for entry in entries]
        return [name.strip() for name in names]


def _from_lines(content: str, path: Path) -> list[str]:
    """Takes what a spreadsheet saves of one column, and refuses what may be more than names."""
    names: list[str] = []
    numbers = []
    for number, line in enumerate(content.splitlines(), start=1):
        line = line.strip(" \t,;\N{NO-BREAK SPACE}\N{BYTE ORDER MARK}")
        if not line.strip('",; ') or line.startswith("# "):
            continue
        place = f"{path}, line {number}"
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"(?:[,;\t]"")*', line):
            line = quoted[1].replace('""', '"').strip()
        elif re.search('[,;\t]|^"', line):
            raise InputError(
                f"{place}: expected one name, not {line[:40]!r}. Put each class on its own line, "
                "and a name with a comma in double quotes."
            )
        elif not names and _HEADINGS.fullmatch(line.casefold().rstrip(":")):
            raise InputError(
                f"{place}: {line!r} looks like a heading. Remove it or, if it is a class, put it "
                "in double quotes."
            )
        elif numbered := _NUMBERED.match(line):
            numbers.append(int(numbered[1]))
        names.append(line)
    if len(names) > 1 and numbers in (list(range(len(names))), list(range(1, len(names) + 1))):
        raise InputError(f"{path} numbers its lines, as in {names[0]!r}. Keep only the names.")
    return names
