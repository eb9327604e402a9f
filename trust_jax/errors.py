"""The errors that a user can meet."""

import difflib
import itertools
from collections.abc import Iterable


class InputError(ValueError):
    """A file, name or setting that the user can put right. The CLI prints it as one line."""


class UsageError(InputError):
    """A flag or keyword that is missing or malformed. The CLI exits with status 2."""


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


def difference(key: str, found: object, wanted: object) -> str:
    """Says how a stored value differs from the one asked for, briefly even for a vocabulary."""
    if isinstance(found, list | tuple) and isinstance(wanted, list | tuple) and key == "classes":
        for place, (old, new) in enumerate(itertools.zip_longest(found, wanted), start=1):
            if old != new:
                return f"other classes: number {place} was {old!r}, not {new!r}"
    if key == "revision":
        return f"other weights: revision {found}, not {wanted}"
    if key == "labels_fingerprint":
        return "other labels"
    return f"{key}={found!r}, not {wanted!r}"
