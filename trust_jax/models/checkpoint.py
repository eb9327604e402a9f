"""Loads checkpoints strictly.

A layer takes its tensors by name and shape as it is constructed, so no parameter can stay
unfilled. When the network is complete, any tensor that nobody took is an error.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import safetensors
from jax.typing import DTypeLike

from trust_jax.errors import InputError
from trust_jax.models import hub
from trust_jax.models.config import Config, reading

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors under one name prefix. `weights / "encoder" / 0` narrows it, like a path.

    Attributes:
        dtype: What layers should store the operands of their matrix products in.
    """

    dtype: DTypeLike
    _folder: Path
    _files: dict[str, tuple[safetensors.safe_open, str]]
    _unused: set[str]
    _prefix: str = ""

    def __truediv__(self, name: str | int) -> Weights:
        return dataclasses.replace(self, _prefix=f"{self._prefix}{name}.")

    def has(self, scope: str) -> bool:
        return any(name.startswith(f"{self._prefix}{scope}.") for name in self._files)

    def first_of(self, *scopes: str) -> Weights:
        """Narrows to the first of several names under which the same layer may be stored."""
        return self / next(filter(self.has, scopes), scopes[0])

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Returns a tensor as float32, having checked that it exists, fits and is finite."""
        name = self._prefix + name
        if name not in self._files:
            raise InputError(f"{self._folder}: tensor {name} is missing.")
        file, stored_name = self._files[name]
        header = file.get_slice(stored_name)
        if tuple(header.get_shape()) != shape or header.get_dtype() not in _FLOAT_TYPES:
            raise InputError(
                f"{self._folder}: tensor {name} is {header.get_dtype()} {header.get_shape()}, "
                f"but config.json implies floats of shape {list(shape)}."
            )
        tensor = file.get_tensor(stored_name).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise InputError(f"{self._folder}: tensor {name} holds NaN or infinity.")
        self._unused.discard(name)
        return tensor

    def skip(self, pattern: str) -> None:
        """Accounts for tensors, named by a regular expression, that play no part in inference."""
        names = re.compile(re.escape(self._prefix) + f"(?:{pattern})")
        self._unused.difference_update(name for name in self._files if names.fullmatch(name))


class ModelCheckpoint:
    """A model in the format of transformers' `save_pretrained`, in a folder or on the hub.

    Args:
        model: The folder, or the id on the hub.
        revision: A commit, branch or tag on the hub. A folder ignores it.
        model_types: What the caller can run, so that an error can name such models in the cache.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        model_types: Collection[str] = (),
    ) -> None:
        # Unlike pathlib's, these two do not raise on an unknown user or an overlong name.
        self.folder, self._model_types = Path(os.path.expanduser(model)), model_types  # noqa: PTH111
        self._hub_id = None if os.path.exists(self.folder) else str(model)  # noqa: PTH110
        if self._hub_id:
            self.folder = hub.fetch(self._hub_id, revision, model_types, weights=False)
        if not (self.folder / "config.json").is_file():
            raise hub.not_a_model(str(model), model_types)
        self.name = self._hub_id or str(self.folder.resolve())
        self.config = Config.read(self.folder / "config.json")

    @functools.cached_property
    def revision(self) -> str:
        """The commit on the hub or, for a folder, a digest of its weights and settings."""
        if self._hub_id:
            return self.folder.name
        patterns, digest = hub.SETTINGS_FILES + hub.WEIGHT_FILES, hashlib.sha256()
        for path in sorted({path for pattern in patterns for path in self.folder.glob(pattern)}):
            with reading(path), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    def image_processor_config(self) -> Config:
        """Returns the image settings, which a processor may have saved inside its own."""
        if (path := self.folder / "processor_config.json").is_file():
            processor = Config.read(path)
            if "image_processor" in processor:
                return processor.section("image_processor")
        if not (path := self.folder / "preprocessor_config.json").exists():
            raise InputError(
                f"{self._hub_id or self.folder} has no {path.name}. Save the image processor that "
                "the model was trained with into the same folder."
            )
        return Config.read(path)

    @contextlib.contextmanager
    def weights(self, dtype: DTypeLike, renames: dict[str, str] | None = None) -> Iterator[Weights]:
        """Opens the tensors. On leaving, all of them must have been taken or skipped.

        `renames` maps parts of the names that transformers 5 can save to the published ones.
        """
        with contextlib.ExitStack() as open_files:
            files = {}
            for path in self.weight_files():
                with reading(path):
                    file = open_files.enter_context(safetensors.safe_open(path, "numpy"))
                for stored_name in file.keys():  # noqa: SIM118
                    name = stored_name
                    for new, old in (renames or {}).items():
                        name = name.replace(new, old)
                    files[name] = file, stored_name
            unused = set(files)
            yield Weights(dtype, self.folder, files, unused)
        if unused:
            raise InputError(
                f"{self.folder}: {len(unused)} tensor(s) have no place in the network that "
                f"config.json describes, such as {min(unused)}."
            )

    def weight_files(self) -> list[Path]:
        """Fetches them only now, so that an unsupported model is refused before its download."""
        if self._hub_id and not hub.is_complete(self.folder):
            hub.fetch(self._hub_id, self.revision, self._model_types, weights=True)
        if paths := hub.weight_files(self.folder):
            return paths
        raise InputError(
            f"{self._hub_id or self.folder} has no model.safetensors. Pickled weights (.bin, .pt) "
            "can run code and are never read: save the model again as safetensors."
        )
