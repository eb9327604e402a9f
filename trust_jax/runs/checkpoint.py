"""The file that a run of `detect` resumes from."""

from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from trust_jax.data import npz
from trust_jax.detection.offline.window import Links, Window
from trust_jax.detection.slots import traced_settings
from trust_jax.errors import InputError
from trust_jax.filters.arrays import stack
from trust_jax.pixels.schedule import Schedule
from trust_jax.runs import migrate
from trust_jax.runs.outputs import Unadapted
from trust_jax.runs.state import state_arrays, state_from
from trust_jax.types import Detections, PixelMotion, Trace

_BACKLOG, _SCHEDULE = "backlog.", "schedule."


class Checkpoint(NamedTuple):
    """Where a run stands.

    Attributes:
        frames: How many are on disk.
        state: The method's, after those frames and the window's.
        schedule: Of the detector's passes, at the same point. Older checkpoints have none.
        window: The frames of an offline run that the smoother still holds.
        times, unadapted: Of those frames.
    """

    frames: int
    state: Any
    schedule: Schedule | None = None
    window: Window = Window()
    times: tuple[float, ...] = ()
    unadapted: tuple[Unadapted, ...] = ()

    @property
    def seen(self) -> int:
        """How many frames the method has seen."""
        return self.frames + len(self.times)

    def save(self, path: Path) -> None:
        arrays = state_arrays((np.int32(self.frames), self.state))
        if self.schedule:
            arrays |= {_SCHEDULE + name: array for name, array in self.schedule._asdict().items()}
        if self.times:
            past, waiting, links = self.window
            frames = jax.tree.leaves_with_path(stack([*past, *waiting]))
            backlog = {
                "times": np.array(self.times),
                **{f"unadapted.{k}": v for k, v in stack(self.unadapted)._asdict().items()},
                **{jax.tree_util.keystr(key): leaf for key, leaf in frames},
                "roots": np.array(list(links.roots.items()), np.int64).reshape(-1, 2),
                "ids": np.array(list(links.ids.items()), np.int64).reshape(-1, 2),
                "next_id": np.array(links.next_id),
            }
            arrays |= {_BACKLOG + name: array for name, array in backlog.items()}
        npz.write_npz(path, arrays)

    @classmethod
    def load(cls, path: Path, like: Any) -> Checkpoint:
        """Reads what `save` wrote, given a state of the same method."""
        stored = npz.open_npz(path)

        def taken(prefix: str) -> dict[str, Any]:
            names = [name for name in stored if name.startswith(prefix)]
            return {name.removeprefix(prefix): stored.pop(name).read() for name in names}

        backlog, planned = taken(_BACKLOG), taken(_SCHEDULE)
        schedule = Schedule(**planned) if planned else None
        count, state = state_from(stored, (np.int32(0), like), path)
        if not backlog:
            return cls(int(count), state, schedule)
        try:
            if "next_id" not in backlog:
                backlog = migrate.backlog(backlog, traced_settings(state.settings), state.layers)
            own = [name for name in backlog if name.startswith(".trace.settings[")]
            backlog[".trace.settings"] = {name.split("'")[1]: backlog[name] for name in own}
            motion = [backlog.get(f".trace.motion.{name}") for name in PixelMotion._fields]
            backlog[".trace.motion"] = None if motion[0] is None else PixelMotion._make(motion)
            backlog.setdefault(".trace.mirrored", None)
            trace = Trace._make(backlog[f".trace.{name}"] for name in Trace._fields)
            rows: dict[str, Any] = {"class_probs": None, "trace": trace}
            rows |= {
                x.name: backlog[f".{x.name}"] for x in fields(Detections) if x.name not in rows
            }
            roots, ids = (dict(backlog[name].tolist()) for name in ("roots", "ids"))
            links = Links(roots, ids, int(backlog["next_id"]))
            times = tuple(backlog["times"].tolist())
            if "detector_scores" in backlog:  # Earlier releases kept no more of the detector's.
                unadapted = tuple(map(Unadapted.unknown, backlog["detector_scores"]))
            else:
                columns = (backlog[f"unadapted.{name}"] for name in Unadapted._fields)
                unadapted = tuple(map(Unadapted, *columns, strict=True))
        except KeyError as error:
            raise InputError(f"{path} is damaged: it lacks {error}. Use --overwrite.") from None
        frames = tuple(Detections(**rows))
        window = Window(frames[: -len(times)], frames[-len(times) :], links)
        return cls(int(count), state, schedule, window, times, unadapted)
