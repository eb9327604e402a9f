"""The folder of a run of `detect` or `segment`: what may be replaced there, and what resumed.

A file is the run's own only if run.json is, and the run listed the file before creating it.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from trust_jax.data.class_names import difference
from trust_jax.data.storage import (
    atomic_write,
    check_writable,
    locked,
    partial_files,
    path_inside,
    resumable,
)
from trust_jax.errors import InputError
from trust_jax.pipeline import results
from trust_jax.pipeline.inputs import Fingerprint
from trust_jax.pipeline.run_migration import unlisted_files

CHECKPOINT_SECONDS = 5.0
"""How much work a crash can lose, unless a checkpoint takes over a tenth of that to write."""

_LISTING = ".trust-jax-files"  # Each name ends in a NUL, which no name can hold.
# What may differ between a run and the one that resumes it.
_FREE_KEYS = ("input", "max_frames", "versions", "given_settings", "settings")


@dataclasses.dataclass
class RunFolder:
    """Where one run goes.

    Attributes:
        path: The folder, which need not exist.
        command: "detect" or "segment". Neither takes over the other's folder.
        fingerprint: Of the input.
        names: The files that the run will write, as far as they are known.
        inputs: What the run reads, and so must not replace.
        resume, overwrite: What may be done to an earlier run.
    """

    path: Path
    command: str
    fingerprint: Fingerprint
    names: Sequence[str]
    inputs: Sequence[Path] = ()
    resume: bool = False
    overwrite: bool = False

    def resumed(self) -> dict[str, Any] | None:
        """Returns run.json of the run to carry on, if there is one."""
        return self._earlier() if self.resume else None

    def check(self, run: Mapping[str, Any]) -> None:
        """Refuses a run that would destroy or mix up anything. `run` may be only partly known."""
        check_writable(self.path)
        earlier, own = self._earlier(), self._own_files()
        # Without a run, a folder such as masks/ is someone else's too.
        wanted = self.names if earlier else {name.partition("/")[0] for name in self.names}
        for name in sorted(set(wanted) - own):
            self._check_free(name)
        held = own | {name.rpartition("/")[0] for name in own if "/" in name}
        for path in self.inputs:
            if Path(os.path.relpath(path.resolve(), self.path.resolve())).as_posix() in held:
                raise InputError(
                    f"{path} would be overwritten by its own results. Choose another --out."
                )
        if earlier and self.resume:
            self._check_same(earlier, run)
        elif earlier and not self.overwrite:
            raise InputError(
                f"{self.path} already holds results. Use --resume to carry on, "
                "--overwrite to replace them, or another --out."
            )

    def is_finished(self, run: Mapping[str, Any]) -> bool:
        """Returns whether resuming has nothing left to do."""
        if not ((earlier := self.resumed()) and earlier["complete"]):
            return False
        has_grown = self.fingerprint.has_grown(earlier["input_fingerprint"], run["max_frames"])
        return earlier["max_frames"] == run["max_frames"] and not has_grown

    def check_length(self, frames: int, run: Mapping[str, Any]) -> None:
        """Refuses to resume a run that has already seen more frames than are asked for."""
        if run["max_frames"] is not None and run["max_frames"] < frames:
            raise InputError(f"{self.path} already has {frames} frames, more than --max_frames.")

    @contextlib.contextmanager
    def writing(self, run: Mapping[str, Any], start: int, keep: bool) -> Iterator[None]:
        """Holds the folder for a run with `start` frames on disk, and clears out what is stale.

        Unless it is to `keep` the earlier run's files, all of them are stale.
        """
        advice = "the same command with --resume" if self.fingerprint.files else None
        with resumable(self.path, advice), locked(self.path):
            self.check(run)  # Again: loading and compiling may have taken minutes.
            own = self._own_files()
            stale = own.intersection(results.SUMMARY_FILES) if keep else own
            self._run, self._due = run, -1.0
            # In this order, so that a crash leaves no count of frames that are gone.
            self._list(own)
            results.remove_metrics(self.path)
            if results.CHECKPOINT in stale:
                (self.path / results.CHECKPOINT).unlink()
            self.note(start, start)
            for path in (*(self.path / name for name in stale), *partial_files(self.path)):
                path.unlink(missing_ok=True)
            self._list(own - stale)
            yield

    def claim(self, name: str) -> Path:
        """Returns the path of a file that the run is about to write."""
        path = self.path / name
        if name not in self._own:
            self._check_free(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with (self.path / _LISTING).open("ab") as listing:
                listing.write(os.fsencode(name) + b"\0")
            self._own.add(name)
        return path

    @property
    def is_checkpoint_due(self) -> bool:
        return monotonic() >= self._due

    @contextlib.contextmanager
    def checkpoint(self, frames: int, seen: int) -> Iterator[Path]:
        """Gives the path at which to save the state, and then notes the progress."""
        started = monotonic()
        yield self.claim(results.CHECKPOINT)
        self.note(frames, seen)
        self._due = monotonic() + max(CHECKPOINT_SECONDS, 10 * (monotonic() - started))

    def note(self, frames: int, seen: int, **others: Any) -> None:
        """Writes run.json for `frames` on disk, of the `seen` that the method has had."""
        progress = {"input_fingerprint": self.fingerprint.up_to(seen), "frames": frames}
        run = {"command": self.command, **self._run, **progress, "complete": False, **others}
        results.write_run(self.path, run)

    def _list(self, names: set[str]) -> None:
        self._own = names
        with atomic_write(self.path / _LISTING) as listing:
            listing.writelines(os.fsencode(name) + b"\0" for name in sorted(names))

    def _earlier(self) -> dict[str, Any] | None:
        if not os.path.lexists(self.path / results.RUN):
            return None
        if results.command_of(self.path) != self.command:
            self._check_free(results.RUN)
        return results.read_run(self.path, self.command)

    def _own_files(self) -> set[str]:
        """Returns the files of the earlier run, other than run.json and metrics.json."""
        if not (earlier := self._earlier()):
            return set()
        names: Iterable[str]
        if (listing := self.path / _LISTING).exists():
            names = map(os.fsdecode, listing.read_bytes().split(b"\0")[:-1])
        else:
            names = unlisted_files(self.path, earlier)
        return {name for name in names if path_inside(self.path, name).is_file()}

    def _check_free(self, name: str) -> None:
        if os.path.lexists(path := self.path / name):
            if name == results.METRICS and results.is_metrics(path):
                return
            raise InputError(
                f"{path} was not written by {self.command}, so it is never replaced. "
                "Move it, or choose another --out."
            )

    def _check_same(self, earlier: Mapping[str, Any], run: Mapping[str, Any]) -> None:
        if earlier["input_fingerprint"] is None:
            raise InputError(f"{self.path} does not say what its input held. Use --overwrite.")
        if not self.fingerprint.matches(earlier["input_fingerprint"]):
            raise InputError(f"Cannot resume {self.path}: it was run with another input.")
        self.check_length(earlier["frames"], run)
        found = _fixed_values(earlier)
        for key, value in _fixed_values(json.loads(json.dumps(run))).items():
            if found.get(key, value) != value:  # What an earlier release did not note is let pass.
                raise InputError(
                    f"Cannot resume {self.path}: it was run with "
                    f"{difference(key, found[key], value)}."
                )


def _fixed_values(run: Mapping[str, Any]) -> dict[str, Any]:
    return {key: run[key] for key in run if key not in _FREE_KEYS} | run.get("settings", {})
