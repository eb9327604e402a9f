"""A file or folder of boxes, parsed at most once however many formats look at it."""

import dataclasses
import functools
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import defusedxml.ElementTree

from trust_jax.data import text
from trust_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class ParsedFile:
    """Each view of the contents is empty unless the path holds that kind of thing."""

    path: Path

    @functools.cached_property
    def json(self) -> Any:
        return text.parse_json(self.content, self.path) if self.kind == "json" else None

    @functools.cached_property
    def xml(self) -> Element:
        if self.kind != "xml":
            return Element("")
        try:
            return defusedxml.ElementTree.fromstring(self.content.lstrip())
        except defusedxml.DefusedXmlException:
            raise InputError(f"{self.path} declares XML entities. Remove its DOCTYPE.") from None
        except ParseError as error:
            raise InputError(f"{self.path} is not valid XML: {error}.") from None

    @functools.cached_property
    def table(self) -> tuple[list[text.Row], list[text.Row]]:
        """The headings and the rows of a table of numbers."""
        return text.parse_number_table(self.content if self.kind == "table" else "", self.path)

    @functools.cached_property
    def sample(self) -> list[str]:
        """A full row of numbers, which tells one kind of table from another."""
        tail = self.content.rstrip(' \t\n,;"').splitlines()[-20:] if self.kind == "table" else []
        rows = [row.fields for row in text.parse_table("\n".join(tail), self.path)]
        return max((row for row in rows if row[0].lstrip("-")[:1].isdigit()), key=len, default=[])

    def files(self, *patterns: str) -> list[Path]:
        """Returns a folder's visible files that fit the first pattern to fit any."""
        for pattern in patterns if self.path.is_dir() else ():
            found = [
                file
                for file in sorted(self.path.glob(pattern))
                if file.is_file()
                and not any(
                    p.startswith((".", "README")) for p in file.relative_to(self.path).parts
                )
            ]
            if found:
                return found
        return []

    @functools.cached_property
    def content(self) -> str:
        if self.path.suffix.lower() == ".zip":
            raise InputError(f"{self.path} is an archive. Unpack it, and give the folder.")
        return text.read_text(self.path)

    @functools.cached_property
    def kind(self) -> str:
        """Is "folder", "xml", "json" or "table"."""
        if self.path.is_dir():
            return "folder"
        if self.path.suffix.lower() == ".xml" or self.content.lstrip().startswith("<"):
            return "xml"
        return "json" if text.is_json(self.content, self.path) else "table"


def sample_row(files: list[Path]) -> list[str]:
    """Returns a row of the first of `files` that has any."""
    return next(filter(None, (ParsedFile(file).sample for file in files)), [])
