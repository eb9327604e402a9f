"""run.json: what a run was asked to do, and how far it has come."""

import dataclasses
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float

from trust_jax.data.storage import check_version, read_json_object, write_json
from trust_jax.errors import InputError
from trust_jax.runs import migrate

VERSION = 2
FILE = "run.json"

# What may differ between a run and the one that resumes it.
_FREE = {"versions", "input", "input_fingerprint", "first_image_id", "given_settings"}
_FREE |= {"max_frames", "frames", "complete", "skipped_updates", "working_directory", "video"}
_FREE |= {"detector_calls"}
_NOT_ALWAYS_NOTED = {"revision", "score_scale"}


def _versions() -> dict[str, str]:
    loaded = filter(None, map(sys.modules.get, ("trust_jax", "jax", "av")))
    return {module.__name__: module.__version__ for module in loaded}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """What the runs of all commands note. docs/formats.md describes the fields."""

    command: ClassVar[str]

    versions: dict[str, str] = dataclasses.field(default_factory=_versions)
    input: str = ""
    input_fingerprint: str | None = None
    model: str | None = None
    revision: str = ""
    classes: list[str]
    method: str = ""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    max_frames: int | None = None
    frames: int = 0
    complete: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Opens the manifest of a run that this command wrote, in any release."""
        if not (path := folder / FILE).is_file():
            raise InputError(f"{folder} holds no results of {cls.command}: it has no {FILE}.")
        stored = read_json_object(path)
        check_version(path, stored.get("version"), VERSION)
        stored = migrate.manifest(stored)
        if (command := stored.get("command")) != cls.command:
            raise InputError(f"{folder} holds results of {command}, not of {cls.command}.")
        values: dict[str, Any] = {}
        for field in dataclasses.fields(cls):
            if field.name in stored or field.default is field.default_factory:  # Both are MISSING.
                values[field.name] = value = stored.get(field.name)
                if not _has_type(value, field.type):
                    raise InputError(f"{path} is damaged: {field.name!r} is {value!r}.")
        return cls(**values)

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, {"version": VERSION, "command": self.command, **vars(self)})

    def changes_from(self, earlier: Self) -> Iterator[tuple[str, Any, Any]]:
        """Yields the name, the earlier value and this one, wherever that forbids resuming."""
        before, now = (
            {name: value for name, value in vars(run).items() if name != "settings"} | run.settings
            for run in (earlier, self)
        )
        for name, value in now.items():
            is_unknown = name not in before or (name in _NOT_ALWAYS_NOTED and not before[name])
            if not (is_unknown or name in _FREE or before[name] == value):
                yield name, before[name], value


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetectManifest(Manifest):
    command = "detect"

    working_directory: str | None = None
    video: str | None = None
    video_fingerprint: str | None = None
    size: int = 0
    dtype: str = "float32"
    tile_size: int = 0
    edits: str = ""
    exposure: bool = False
    views: bool = False
    motion: bool = False
    fps: float = 0.0
    image_size: list[int] | None = None
    first_frame: int | None = None
    first_image_id: int | None = None
    detect_every: int | str = 1
    detector_calls: int | None = None
    offline: bool = False
    threshold: float
    class_thresholds: dict[str, float] = dataclasses.field(default_factory=dict)
    score_scale: list[float] | None = None
    given_settings: list[str] = dataclasses.field(default_factory=list)

    @property
    def thresholds(self) -> Float[np.ndarray, " classes"]:
        """Each class's. In the scores' own type, so that a score of exactly that is shown."""
        values = [self.class_thresholds.get(name, self.threshold) for name in self.classes]
        return np.array(values, np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentManifest(Manifest):
    command = "segment"

    size: list[int]
    labels_fingerprint: str | None = None
    skipped_updates: int = 0


def _has_type(value: Any, kind: Any) -> bool:
    """Checks a JSON value against an annotation of this file."""
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if container in (list, dict):
        if not isinstance(value, container):
            return False
        items = value.values() if isinstance(value, dict) else value
        return all(_has_type(item, parts[-1]) for item in items)
    if parts:
        return any(_has_type(value, part) for part in parts)
    return kind is Any or isinstance(value, int | float if kind is float else kind)
