"""The JSON file that `detect --settings` reads."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trust_jax.data.storage import check_version, peek_json_object, read_json_object, write_json
from trust_jax.errors import InputError

VERSION = 2

logger = logging.getLogger(__name__)


class TunedSettings(dict[str, Any]):
    """Settings that remember the score scales on which they were tuned, if those are known."""

    score_scales: list[list[float]]


def tuned_on(settings: dict[str, Any], scales: Iterable[Any]) -> TunedSettings:
    """Returns `settings` with a note of each `ScoreScale` that they suit."""
    tuned = TunedSettings(settings)
    tuned.score_scales = sorted(map(_numbers, set(scales)))
    return tuned


def write_settings(path: Path, method: str | None, settings: TunedSettings) -> None:
    content = {"version": VERSION, "method": method, "settings": dict(settings)}
    write_json(path, content | {"score_scales": settings.score_scales})


def is_settings(path: Path) -> bool:
    """Returns whether `write_settings` wrote the file."""
    return peek_json_object(path).keys() - {"score_scales"} == {"version", "method", "settings"}


def check_score_scale(settings: dict[str, Any], scale: Any, source: object) -> None:
    """Refuses score thresholds for a `source` whose `ScoreScale` they were not tuned on.

    The other settings are in seconds, overlaps or spreads of scores, and suit any scale.
    """
    if not isinstance(settings, TunedSettings) or not settings.score_scales:
        return
    bound = [name for name in settings if "score" in name or name == "duplicate_weight"]
    if bound and _numbers(scale) not in settings.score_scales:
        raise InputError(
            f"The settings were tuned on another score scale than that of {source}, so their "
            f"{', '.join(bound)} would not fit. Remove those, or tune on this detector's "
            "recordings. If the scale was guessed wrongly, give detect --score_scale."
        )


def read_settings(path: Path) -> tuple[str | None, TunedSettings]:
    """Returns the method that the file names, if any, and its settings.

    The file holds what `write_settings` writes, where each key is optional, or a bare object of
    settings.
    """
    content = read_json_object(path.expanduser())
    check_version(path, content.pop("version", VERSION), VERSION)
    method, scales = content.pop("method", None), content.pop("score_scales", [])
    settings = content.pop("settings", content)
    if method == "" or not isinstance(method, str | None):
        raise InputError(f'{path}: "method" must be a name, not {method!r}.')
    if not isinstance(settings, dict):
        raise InputError(f'{path}: "settings" must be an object, not {settings!r}.')
    if not isinstance(scales, list) or not all(isinstance(scale, list) for scale in scales):
        raise InputError(f'{path}: "score_scales" must be lists of numbers, not {scales!r}.')
    if "name" in settings:  # It would collide with the first argument of `make_adapter`.
        raise InputError(f'{path}: "name" is not a setting. Choose the method with "method".')
    if content and settings is not content:
        logger.warning('%s: ignoring %s, outside "settings".', path, ", ".join(content))
    found = TunedSettings(settings)
    found.score_scales = scales
    return method, found


def _numbers(scale: Any) -> list[float]:
    """Rounded, because a recording may hold its scale in float32."""
    return [round(float(number), 6) for number in dataclasses.astuple(scale)]
