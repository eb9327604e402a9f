"""Guards a results folder, and keeps the checkpoint that a run resumes from."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from trust_jax.data.storage import check_writable
from trust_jax.errors import InputError
from trust_jax.pipeline import results
from trust_jax.pipeline.state import load_state, save_state

# What may differ between a run and the one that resumes it.
_FREE_KEYS = ("input", "max_frames", "versions")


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
        if any(path.samefile(run["input"]) for path in held):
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

    def restore(self, state: Any) -> tuple[int, Any]:
        """Returns the frame to start from and the state there, given the initial `state`."""
        path = self.folder / results.CHECKPOINT
        if not (self.resume and path.exists()):
            return 0, state
        frames, state = load_state(path, like=(np.int32(0), state))
        return int(frames), state

    def lock(self) -> AbstractContextManager:
        """Creates the folder and keeps other runs out of it. The lock ends with the process."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another run is writing to {self.folder}.") from None

    def clear(self) -> None:
        """Makes the folder ready for frame 0, removing only files that a run would write."""
        for name in results.FILES:
            (self.folder / name).unlink(missing_ok=True)

    def save(self, frames: int, state: Any) -> None:
        """Notes that `frames` frames are on disk, and the state after them."""
        save_state(self.folder / results.CHECKPOINT, (np.int32(frames), state))

    def _check_same(self, run: Mapping[str, Any]) -> None:
        earlier = results.read_run(self.folder)
        if run["max_frames"] is not None and run["max_frames"] < earlier["frames"]:
            raise InputError(
                f"{self.folder} already has {earlier['frames']} frames, more than --max_frames."
            )
        found = _flatten(earlier)
        for key, value in _flatten(json.loads(json.dumps(run))).items():
            if found.get(key) != value:
                change = f"{key}={found.get(key)!r}, not {value!r}"
                raise InputError(
                    f"Cannot resume {self.folder}: it was run with "
                    f"{'another input' if key == 'input_fingerprint' else change}."
                )


def _flatten(run: Mapping[str, Any]) -> dict[str, Any]:
    fixed = {key: value for key, value in run.items() if key not in (*_FREE_KEYS, "settings")}
    return fixed | run.get("settings", {})
