"""The one strict loader.

A layer takes its tensors by name and shape as it is constructed, so no parameter can stay
unfilled. When the network is complete, any tensor that nobody took is an error.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
import numpy as np
import safetensors
from jax.typing import DTypeLike

from trust_jax.errors import InputError
from trust_jax.models.config import Config

_SETTINGS_FILES = ["*config.json", "tokenizer.json", "vocab.txt"]
_WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ["model*.safetensors", _SHARD_INDEX]
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors under one name prefix. `weights / "encoder" / 0` narrows it, like a path.

    Attributes:
        dtype: What layers should store the operands of their matrix products in.
    """

    dtype: DTypeLike
    _folder: Path
    _files: dict[str, safetensors.safe_open]
    _unused: set[str]
    _prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return dataclasses.replace(self, _prefix=f"{self._prefix}{name}.")

    def has(self, scope: str) -> bool:
        return any(name.startswith(f"{self._prefix}{scope}.") for name in self._files)

    def first_of(self, *scopes: str) -> "Weights":
        """Narrows to the first of several names under which the same layer may be stored."""
        return self / next(filter(self.has, scopes), scopes[0])

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Returns a tensor as float32, having checked that it exists, fits and is finite."""
        name = self._prefix + name
        if name not in self._files:
            raise InputError(f"{self._folder}: tensor {name} is missing.")
        header = self._files[name].get_slice(name)
        if tuple(header.get_shape()) != shape or header.get_dtype() not in _FLOAT_TYPES:
            raise InputError(
                f"{self._folder}: tensor {name} is {header.get_dtype()} {header.get_shape()}, "
                f"but config.json implies floats of shape {list(shape)}."
            )
        tensor = self._files[name].get_tensor(name).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise InputError(f"{self._folder}: tensor {name} holds NaN or infinity.")
        self._unused.discard(name)
        return tensor

    def skip(self, pattern: str) -> None:
        """Accounts for tensors, named by a regular expression, that play no part in inference."""
        names = re.compile(re.escape(self._prefix) + f"(?:{pattern})")
        self._unused.difference_update(name for name in self._files if names.fullmatch(name))


class Checkpoint:
    """A model in the format of transformers' `save_pretrained`, in a folder or on the hub."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        path = Path(model).expanduser()
        self._hub_id = None if path.exists() else str(model)
        self.folder = _download(self._hub_id, _SETTINGS_FILES, revision) if self._hub_id else path
        if not (self.folder / "config.json").is_file():
            raise InputError(f"Model {str(model)!r} is not a folder with a config.json.")
        self.config = Config.read(self.folder / "config.json")

    @functools.cached_property
    def revision(self) -> str:
        """The commit on the hub or, for a folder, a digest of its weights and settings."""
        if self._hub_id:
            return self.folder.name
        patterns, digest = _SETTINGS_FILES + _WEIGHT_FILES, hashlib.sha256()
        for path in sorted({path for pattern in patterns for path in self.folder.glob(pattern)}):
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error}") from error
        return digest.hexdigest()[:16]

    def image_processor_config(self) -> Config:
        """Returns the image settings, which a processor may have saved inside its own."""
        if (path := self.folder / "processor_config.json").is_file():
            processor = Config.read(path)
            if "image_processor" in processor:
                return processor.section("image_processor")
        return Config.read(self.folder / "preprocessor_config.json")

    @contextlib.contextmanager
    def weights(self, dtype: DTypeLike) -> Iterator[Weights]:
        """Opens the tensors. On leaving, all of them must have been taken or skipped."""
        with contextlib.ExitStack() as open_files:
            files = {}
            for path in self._weight_files():
                try:
                    file = open_files.enter_context(safetensors.safe_open(path, "numpy"))
                except (OSError, safetensors.SafetensorError) as error:
                    raise InputError(f"Cannot read {path}: {error}") from error
                files.update(dict.fromkeys(file.keys(), file))
            unused = set(files)
            yield Weights(dtype, self.folder, files, unused)
        if unused:
            raise InputError(
                f"{self.folder}: {len(unused)} tensor(s) have no place in the network that "
                f"config.json describes, such as {min(unused)}."
            )

    def _weight_files(self) -> list[Path]:
        if self._hub_id:  # Only now, so that an unsupported model is refused before its download.
            _download(self._hub_id, _WEIGHT_FILES, self.revision)
        if (self.folder / _WEIGHTS_FILE).is_file():
            return [self.folder / _WEIGHTS_FILE]
        if (self.folder / _SHARD_INDEX).is_file():
            shards = Config.read(self.folder / _SHARD_INDEX).get("weight_map", dict[str, str]())
            return sorted({self.folder / Path(str(name)).name for name in shards.values()})
        raise InputError(
            f"{self._hub_id or self.folder} has no {_WEIGHTS_FILE}. Pickled weights (.bin, .pt) "
            "can run code and are never read: save the model again as safetensors."
        )


class _SlowDownloadBar(huggingface_hub.utils.tqdm):
    """Stays hidden when the files are cached already."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})


def _download(hub_id: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            hub_id, revision=revision, allow_patterns=patterns, tqdm_class=_SlowDownloadBar
        )
    except Exception as error:  # The client raises its own, its HTTP library's and OS errors.
        reason = textwrap.shorten(str(error), 240)
        raise InputError(
            f"Model {hub_id!r} is not a local folder and cannot be fetched from the Hugging Face "
            f"hub: {reason}"
        ) from error
    return Path(folder)
