"""The JSON file that `detect --settings` reads."""

import logging
from pathlib import Path
from typing import Any

from trust_jax.data.storage import check_version, peek_json_object, read_json_object, write_json
from trust_jax.errors import InputError

VERSION = 1

logger = logging.getLogger(__name__)


def write_settings(path: Path, method: str | None, settings: dict[str, Any]) -> None:
    write_json(path, {"version": VERSION, "method": method, "settings": settings})


def is_settings(path: Path) -> bool:
    """Returns whether `write_settings` wrote the file."""
    return peek_json_object(path).keys() == {"version", "method", "settings"}


def read_settings(path: Path) -> tuple[str | None, dict[str, Any]]:
    """Returns the method that the file names, if any, and its settings.

    The file holds {"version": 1, "method": ..., "settings": {...}}, where each key is optional,
    or a bare object of settings.
    """
    content = read_json_object(path.expanduser())
    check_version(path, content.pop("version", VERSION), VERSION)
    method = content.pop("method", None)
    settings = content.pop("settings", content)
    if method == "" or not isinstance(method, str | None):
        raise InputError(f'{path}: "method" must be a name, not {method!r}.')
    if not isinstance(settings, dict):
        raise InputError(f'{path}: "settings" must be an object, not {settings!r}.')
    if "name" in settings:  # It would collide with the first argument of `make_adapter`.
        raise InputError(f'{path}: "name" is not a setting. Choose the method with "method".')
    if content and settings is not content:
        logger.warning('%s: ignoring %s, outside "settings".', path, ", ".join(content))
    return method, settings
