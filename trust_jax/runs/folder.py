"""The folder of a run of `detect` or `segment`: what may be replaced there, and what resumed.

A file is the run's own only if run.json is, and the run listed the file before creating it.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from trust_jax.data import storage
from trust_jax.data.inputs import Fingerprint
from trust_jax.errors import InputError, difference
from trust_jax.runs import manifest, migrate

CHECKPOINT, METRICS = "checkpoint.npz", "metrics.json"
CHECKPOINT_SECONDS = 5.0
"""How much work a crash can lose, unless a checkpoint takes over a tenth of that to write."""

_LISTING = ".trust-jax-files"  # Each name ends in a NUL, which no name can hold.


@dataclasses.dataclass
class RunFolder[Run: manifest.Manifest]:
    """Where one run goes.

    Attributes:
        path: The folder, which need not exist.
        kind: The class of the run's manifest. No command takes over another's folder.
        fingerprint: Of the input.
        names: The files that the run will write, as far as they are known.
        inputs: What the run reads, and so must not replace.
        resume, overwrite: What may be done to an earlier run.
    """

    path: Path
    kind: type[Run]
    fingerprint: Fingerprint
    names: Sequence[str]
    inputs: Sequence[Path] = ()
    resume: bool = False
    overwrite: bool = False

    def resumed(self) -> Run | None:
        """Returns the manifest of the run to carry on, if there is one."""
        return self._earlier() if self.resume else None

    def check(self, run: Run | None = None) -> None:
        """Refuses to destroy or mix up anything. Without `run`, it checks all that it can."""
        storage.check_writable(self.path)
        earlier = self._earlier()
        own = own_files(self.path, earlier)
        # Without a run, a folder such as masks/ is someone else's too.
        wanted = self.names if earlier else [name.partition("/")[0] for name in self.names]
        for name in sorted({CHECKPOINT, *wanted} - own):
            self._check_free(name)
        held = own | {name.rpartition("/")[0] for name in own if "/" in name}
        for path in self.inputs:
            full, root = path.resolve(), self.path.resolve()
            if full.is_relative_to(root) and full.relative_to(root).as_posix() in held:
                raise InputError(f"{path} would be overwritten by its own results. Change --out.")
        if earlier and self.resume:
            self._check_same(earlier, run)
        elif earlier and not self.overwrite:
            raise InputError(
                f"{self.path} already holds results. Use --resume to carry on, "
                "--overwrite to replace them, or another --out."
            )

    def check_length(self, frames: int, run: Run) -> None:
        """Refuses to resume a run that has already seen more frames than are asked for."""
        if run.max_frames is not None and run.max_frames < frames:
            raise InputError(f"{self.path} already has {frames} frames, more than --max_frames.")

    def is_finished(self, run: Run) -> bool:
        """Returns whether resuming has nothing left to do."""
        if not ((earlier := self.resumed()) and earlier.complete):
            return False
        has_grown = self.fingerprint.has_grown(earlier.input_fingerprint, run.max_frames)
        return earlier.max_frames == run.max_frames and not has_grown

    def last_checkpoint(self) -> Path | None:
        """Returns the checkpoint to carry on from, if there is one."""
        earlier, path = self.resumed(), self.path / CHECKPOINT
        return path if earlier and path.exists() and migrate.can_resume(vars(earlier)) else None

    @contextlib.contextmanager
    def writing(self, run: Run, keep: bool) -> Iterator[None]:
        """Holds the folder for `run`. The earlier run's files go, unless it is to `keep` them."""
        advice = "the same command with --resume" if self.fingerprint.files else None
        with storage.resumable(self.path, advice), storage.locked(self.path):
            self.check(run)  # Again: loading and compiling may have taken minutes.
            own = own_files(self.path, self._earlier())
            self._run, self._due = run, -1.0
            # In this order, so that a crash leaves no count of frames that are gone.
            self._list(own)
            remove_metrics(self.path)
            self.remove([] if keep else [CHECKPOINT])
            self.note(run.frames)
            self.remove([] if keep else list(own))
            for path in storage.partial_files(self.path):
                path.unlink()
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

    def remove(self, names: Sequence[str]) -> None:
        """Removes those of the files that are the run's own."""
        if own := self._own.intersection(names):
            for name in own:
                (self.path / name).unlink(missing_ok=True)
            self._list(self._own - own)

    @property
    def is_checkpoint_due(self) -> bool:
        return monotonic() >= self._due

    @contextlib.contextmanager
    def checkpoint(self, frames: int, seen: int = 0) -> Iterator[Path]:
        """Gives the path at which to save the state, and then notes the progress."""
        started = monotonic()
        yield self.claim(CHECKPOINT)
        self.note(frames, seen)
        self._due = monotonic() + max(CHECKPOINT_SECONDS, 10 * (monotonic() - started))

    def amend(self, run: Run) -> None:
        """Changes what run.json says of the run, from the next `note` on."""
        self._run = run

    def note(self, frames: int, seen: int = 0, **changes: Any) -> None:
        """Writes run.json for `frames` on disk. An offline method may have `seen` more."""
        fingerprint = self.fingerprint.up_to(max(frames, seen))
        changes |= {"frames": frames, "input_fingerprint": fingerprint}
        dataclasses.replace(self._run, **changes).write(self.path)

    def _list(self, names: set[str]) -> None:
        self._own = set(names)
        with storage.atomic_write(self.path / _LISTING) as listing:
            listing.writelines(os.fsencode(name) + b"\0" for name in sorted(names))

    def _earlier(self) -> Run | None:
        if _holds_run(self.path, self.kind):
            return self.kind.read(self.path)
        self._check_free(manifest.FILE)
        return None

    def _check_free(self, name: str) -> None:
        path = self.path / name
        if os.path.lexists(path) and not (name == METRICS and _is_metrics(path)):
            raise InputError(
                f"{path} was not written by {self.kind.command}, so it is never replaced. "
                "Move it, or choose another --out."
            )

    def _check_same(self, earlier: Run, run: Run | None) -> None:
        if earlier.input_fingerprint is None:
            raise InputError(f"{self.path} does not say what its input held. Use --overwrite.")
        if not self.fingerprint.matches(earlier.input_fingerprint):
            raise InputError(f"Cannot resume {self.path}: it was run with another input.")
        if run:
            self.check_length(earlier.frames, run)
            for change in run.changes_from(earlier):
                raise InputError(f"Cannot resume {self.path}: it ran with {difference(*change)}.")


def own_files(folder: Path, run: manifest.Manifest | None) -> set[str]:
    """Returns the files of the `run` in `folder`, other than run.json and metrics.json."""
    if not run:
        return set()
    if (listing := folder / _LISTING).exists():
        names = list(map(os.fsdecode, listing.read_bytes().split(b"\0")[:-1]))
    else:
        names = list(migrate.unlisted_files(folder, run.command, vars(run)))
    # A run makes no links, and writing through one would destroy what it leads to.
    paths = {name: storage.path_inside(folder.resolve(), name) for name in names}
    return {name for name, path in paths.items() if path.is_file() and path.resolve() == path}


def check_not_part_of_run(path: Path) -> None:
    """Refuses an --out that a run of `detect` in the file's folder depends on."""
    names: set[str] = set()
    with contextlib.suppress(InputError):
        if _holds_run(path.parent, manifest.DetectManifest):
            own = own_files(path.parent, manifest.DetectManifest.read(path.parent))
            names = own and {*own, manifest.FILE, METRICS, _LISTING}
    if path.name in names:
        raise InputError(f"{path} belongs to a run of detect. Choose another --out.")


def _holds_run(folder: Path, kind: type[manifest.Manifest]) -> bool:
    stored = storage.peek_json_object(folder / manifest.FILE)
    is_own = isinstance(stored.get("versions"), dict) and "trust_jax" in stored["versions"]
    return is_own and stored.get("command", "detect") == kind.command


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    """Writes metrics.json, unless the file there is someone else's."""
    if os.path.lexists(path := folder / METRICS) and not _is_metrics(path):
        raise InputError(f"{path} was not written by trust-jax, so it is never replaced. Move it.")
    storage.write_json(path, metrics)


def remove_metrics(folder: Path) -> None:
    """Removes scores that a change to the results makes stale."""
    if _is_metrics(folder / METRICS):
        (folder / METRICS).unlink()


def _is_metrics(path: Path) -> bool:
    """`evaluate` also writes one beside runs, where nothing lists it, so its keys must tell."""
    keys = storage.peek_json_object(path).keys()
    return {"version", "frames", "per_class"} <= keys and bool({"per_video", "reliability"} & keys)
