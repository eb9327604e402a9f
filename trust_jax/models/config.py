"""Typed access to a checkpoint's JSON files, so that no option is silently ignored or misread."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, cast

import safetensors

from trust_jax.data.storage import read_json_object
from trust_jax.errors import InputError


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read one of a checkpoint's files into an `InputError`."""
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Config:
    """A JSON object, and where it came from.

    Published configs are sparse: they omit whatever equals transformers' default. So every read
    gives that default, which also fixes the type that the value must have.
    """

    values: dict[str, Any]
    source: str

    @classmethod
    def read(cls, path: Path) -> Self:
        with reading(path):
            return cls(read_json_object(path), str(path))

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get[T](self, name: str, default: T) -> T:
        """Returns an option. Integers are sizes, so they must be positive."""
        value: Any = self.values[name] if name in self else default
        if not _resembles(value, default):
            raise self.error(f"{name}={value!r} is not valid; a typical value is {default!r}.")
        return cast(T, tuple(value) if isinstance(value, list) else value)

    def fill[T](self, cls: type[T]) -> T:
        """Builds a dataclass whose fields are named after options and have their defaults."""
        return cls(**{name: self.get(name, default) for name, default in vars(cls()).items()})

    def section(self, name: str) -> Config:
        return Config(self.get(name, {}), f"{self.source}, {name}")

    def require(self, **supported: object) -> None:
        """Refuses any of these options that is set to something else."""
        for name, value in supported.items():
            if name in self and self.values[name] != value:
                raise self.error(f"{name}={self.values[name]!r} is not supported, only {value!r}.")

    def error(self, message: str) -> InputError:
        return InputError(f"{self.source}: {message}")


def _resembles(value: Any, example: object) -> bool:
    if isinstance(example, tuple):
        is_list = isinstance(value, list | tuple) and len(value) > 0
        return is_list and all(_resembles(item, example[0]) for item in value)
    if type(example) is int:
        return type(value) is int and value > 0
    if type(example) is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is type(example)
