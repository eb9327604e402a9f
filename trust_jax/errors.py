"""The errors that a user can meet."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, name or setting that the user can put right. The CLI prints it as one line."""


class CutShort(InputError):
    """An input ended before its end: a truncated file, or a stream that did not come back."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the program to stop. Its one argument is the signal's number."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Returns the error for a `name` that is not among `known`, with the nearest ones."""
    spellings = {each.casefold(): each for each in known}
    matches = difflib.get_close_matches(str(name).casefold(), spellings, n=3, cutoff=0)
    nearest = [spellings[match] for match in matches]
    return InputError(f"Unknown {kind} {name!r}. Nearest: {', '.join(map(repr, nearest))}.")
