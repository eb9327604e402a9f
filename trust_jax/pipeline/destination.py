"""Guards a results folder: what a run may replace there, and what it may resume."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import filelock

from trust_jax.data.class_names import difference
from trust_jax.data.storage import check_writable, partial_files
from trust_jax.errors import InputError
from trust_jax.pipeline import results
from trust_jax.pipeline.checkpoint import Checkpoint, load_checkpoint

# What may differ between a run and the one that resumes it.
_FREE_KEYS = ("input", "max_frames", "versions", "given_settings")


@dataclasses.dataclass(frozen=True)
class Destination:
    """A results folder, and what may be done to the results that it already holds."""

    folder: Path
    resume: bool = False
    overwrite: bool = False

    def check(self, run: Mapping[str, Any]) -> None:
        """Refuses a run that would destroy or mix up results. `run` may be only partly known."""
        check_writable(self.folder)
        held = [self.folder / name for name in results.FILES if (self.folder / name).exists()]
        is_file = run["input_fingerprint"] is not None
        if is_file and any(path.samefile(run["input"]) for path in held):
            raise InputError(f"{run['input']} would be overwritten by its own results.")
        if held and self.resume:
            self._check_same(run)
        elif held and not self.overwrite:
            raise InputError(
                f"{self.folder} already holds results. Use --resume to carry on, "
                "--overwrite to replace them, or another --out."
            )

    def is_finished(self, run: Mapping[str, Any]) -> bool:
        """Returns whether resuming has nothing left to do."""
        if not (self.resume and (self.folder / results.RUN).exists()):
            return False
        earlier = results.read_run(self.folder)
        return bool(earlier.get("complete")) and earlier.get("max_frames") == run["max_frames"]

    def defaults(self) -> dict[str, Any]:
        """Returns the settings that the run to resume took by default: an upgrade may differ."""
        if not (self.resume and (self.folder / results.RUN).exists()):
            return {}
        earlier = results.read_run(self.folder)
        given = earlier["given_settings"]
        return {name: value for name, value in earlier["settings"].items() if name not in given}

    def restore(self, state: Any, run: Mapping[str, Any]) -> Checkpoint:
        """Returns where to start from, given the initial `state`."""
        path = self.folder / results.CHECKPOINT
        if not (self.resume and path.exists()):
            return Checkpoint(0, state)
        checkpoint = load_checkpoint(path, like=state)
        self._check_length(checkpoint.next_frame, run)
        if run["offline"] and checkpoint.backlog is None:  # Version 0.1.0 did not save it.
            return Checkpoint(0, state)
        return checkpoint

    def lock(self) -> AbstractContextManager:
        """Creates the folder and keeps other runs out of it. The lock ends with the process."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {self.folder}.") from None

    def clear(self, names: Iterable[str]) -> None:
        """Removes those of a run's files, and any that a killed run had half written."""
        for path in (*(self.folder / name for name in names), *partial_files(self.folder)):
            path.unlink(missing_ok=True)

    def _check_length(self, frames: int, run: Mapping[str, Any]) -> None:
        if run["max_frames"] is not None and run["max_frames"] < frames:
            raise InputError(f"{self.folder} already has {frames} frames, more than --max_frames.")

    def _check_same(self, run: Mapping[str, Any]) -> None:
        earlier = results.read_run(self.folder)
        self._check_length(earlier["frames"], run)
        found = _flatten(earlier)
        for key, value in _flatten(json.loads(json.dumps(run))).items():
            if found.get(key, value) != value:  # What an earlier release did not note is let pass.
                change = difference(key, found[key], value)
                raise InputError(
                    f"Cannot resume {self.folder}: it was run with "
                    f"{'another input' if key == 'input_fingerprint' else change}."
                )


def _flatten(run: Mapping[str, Any]) -> dict[str, Any]:
    fixed = {key: value for key, value in run.items() if key not in (*_FREE_KEYS, "settings")}
    return fixed | run.get("settings", {})
