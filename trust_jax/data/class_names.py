"""Lists of class names: reading them from a file, comparing them and quoting them."""

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from trust_jax.data import text
from trust_jax.errors import InputError, unknown_name

MAX_CLASSES = 50_000
MAX_NAME_LENGTH = 4096

_PADDING = " \t,;\N{NO-BREAK SPACE}\N{BYTE ORDER MARK}"
_HEADING = re.compile(r"((class|label|category)?[ _]?names?|class(es)?|labels?|categor(y|ies)):?")
_NUMBERED = re.compile(r"(\d{1,9})[\s:.)]+\D")
_BULLET = re.compile(r"[-*\N{BULLET}]\s+")
_PROMPT = re.compile(r"\S\s+\.\s+\S|\S\.\s+\S.*\.$")  # "car . dog" or "a car. a dog."


def read_class_names(path: Path) -> tuple[str, ...]:
    """Reads one name a line, a JSON list of names, or the `categories` of a COCO or LVIS file."""
    content = text.read_text(path)
    is_json = text.is_json(content, path)
    names = _from_json(content, path) if is_json else _from_lines(content, path)
    if not 0 < len(names) <= MAX_CLASSES:
        raise InputError(f"{path} names {len(names):,} classes; give 1 to {MAX_CLASSES:,}.")
    if len(longest := max(names, key=len)) > MAX_NAME_LENGTH:
        raise InputError(f"{path}: {longest[:30]!r}... is over {MAX_NAME_LENGTH} characters long.")
    return tuple(unicodedata.normalize("NFC", name) for name in names)


def plain_name(name: str) -> str:
    """Returns the form in which class names are compared: "Traffic_Light " is "traffic light"."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def spelled_as[Value](class_names: Sequence[str], values: Mapping[str, Value]) -> dict[str, Value]:
    """Returns a user's `values` for some classes, under the spelling that `class_names` have."""
    spellings = {plain_name(name): name for name in class_names} | {n: n for n in class_names}
    spelled = {}
    for given, value in values.items():
        if (name := spellings.get(given) or spellings.get(plain_name(given))) is None:
            raise unknown_name("class", given, class_names)
        if name in spelled:
            raise InputError(f"The class {name!r} is named twice.")
        spelled[name] = value
    return spelled


def check_encodable(names: Sequence[str], source: str) -> None:
    """Refuses what Python makes of bytes in another encoding: no UTF-8 file could hold it."""
    for name in filter(re.compile("[\ud800-\udfff]").search, names):
        raise InputError(f"{source}: {name!a} is not valid Unicode. Give it in UTF-8.")


def check_names(names: Sequence[str]) -> None:
    """Also refuses a whole Grounding DINO prompt as the only class: every box would bear it all."""
    check_encodable(names, "The classes")
    if len(names) == 1 and _PROMPT.search(names[0]):
        raise InputError(
            f"{names[0][:40]!r} looks like several classes. Give each by itself, as in "
            "--classes=car,dog or one a line in a file."
        )


def abridged(names: Sequence[str], most: int = 12) -> str:
    """Lists names for a one-line message, however many there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _from_json(content: str, path: Path) -> list[str]:
    document = text.parse_json(content, path)
    with text.expecting("JSON for a list of classes", path):
        entries = document if isinstance(document, list) else document["categories"]
        names = [entry["name"] if isinstance(entry, dict) else entry for entry in entries]
        return [name.strip() for name in names]


def _from_lines(content: str, path: Path) -> list[str]:
    """Takes what a spreadsheet saves of one column, and refuses what may be more than names."""
    stripped = (line.strip(_PADDING) for line in content.splitlines())
    lines = {
        number: line
        for number, line in enumerate(stripped, start=1)
        if line.strip(f'"{_PADDING}') and not line.startswith(("# ", "```")) and line != "sep="
    }
    for number, line in itertools.islice(lines.items(), 1):
        stands_apart = len(lines) > 2 and list(lines)[1:3] == [number + 2, number + 3]
        if not line.startswith('"') and (stands_apart or _HEADING.fullmatch(line.casefold())):
            raise InputError(
                f"{path}, line {number}: {line[:40]!r} looks like a heading. Remove it or, if it "
                "is a class, put it in double quotes."
            )
    numbers = [int(found[1]) for line in lines.values() if (found := _NUMBERED.match(line))]
    if len(numbers) == len(lines) > 1 and numbers[1] == numbers[0] + 1:
        raise InputError(f"{path} numbers its lines. Keep only the names.")
    if all(map(_BULLET.match, lines.values())):
        lines = {number: _BULLET.sub("", line, 1) for number, line in lines.items()}
    return [_name(line, f"{path}, line {number}") for number, line in lines.items()]


def _name(line: str, place: str) -> str:
    if quoted := re.fullmatch(r'"((?:[^"]|"")*)"(?:[,;\t]"")*', line):
        line = quoted[1].replace('""', '"')
    elif re.search(r'[,;\x00-\x1f]|^"|\s#\s', line):
        raise InputError(
            f"{place}: expected one name, not {line[:40]!r}. Put each class on its own line, "
            "and a name with a comma or # in double quotes."
        )
    return " ".join(line.split())
