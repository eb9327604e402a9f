"""The error that bad input raises."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, name or setting that the user can put right. The CLI prints it as one line."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Returns the error for a `name` that is not among `known`, with the nearest ones."""
    nearest = difflib.get_close_matches(str(name), list(known), n=3, cutoff=0)
    return InputError(f"Unknown {kind} {name!r}. Nearest: {', '.join(map(repr, nearest))}.")
