"""The file that a run resumes from."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from trust_jax.data import npz
from trust_jax.detection.smoothing import Window, unstack
from trust_jax.detection.track_table import Identities
from trust_jax.errors import InputError
from trust_jax.filters.arrays import stack
from trust_jax.pipeline.state import state_arrays, state_from
from trust_jax.pipeline.steps import Backlog
from trust_jax.types import Detections, Trace

_BACKLOG = "backlog."


class Checkpoint(NamedTuple):
    """Where a run stands.

    Attributes:
        frames: How many are on disk.
        state: The method's, after those frames and the backlog's.
        backlog: None unless the run is offline.
    """

    frames: int
    state: Any
    backlog: Backlog | None = None

    @property
    def next_frame(self) -> int:
        """The first frame that the method has not seen."""
        return self.frames + (len(self.backlog.times) if self.backlog else 0)

    def save(self, path: Path) -> None:
        arrays = _backlog_arrays(self.backlog) if self.backlog else {}
        named = {_BACKLOG + name: array for name, array in arrays.items()}
        npz.write_npz(path, state_arrays((np.int32(self.frames), self.state)) | named)


def load_checkpoint(path: Path, like: Any) -> Checkpoint:
    """Reads what `Checkpoint.save` wrote, given a state of the same method."""
    stored = npz.open_npz(path)
    names = [name for name in stored if name.startswith(_BACKLOG)]
    arrays = {name.removeprefix(_BACKLOG): stored.pop(name).read() for name in names}
    frames, state = state_from(stored, (np.int32(0), like), path)
    try:
        return Checkpoint(int(frames), state, _backlog_from(arrays) if arrays else None)
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}. Use --overwrite.") from None


def _backlog_arrays(backlog: Backlog) -> dict[str, np.ndarray]:
    window = backlog.window
    frames = stack([*window.past, *window.waiting])
    return {
        "times": np.array(backlog.times),
        "detector_scores": np.array(backlog.detector_scores),
        **{jax.tree_util.keystr(key): leaf for key, leaf in jax.tree.leaves_with_path(frames)},
        **{
            name: np.array(list(pairs.items()), np.int64).reshape(-1, 2)
            for name, pairs in dataclasses.asdict(window.identities).items()
        },
    }


def _backlog_from(arrays: Mapping[str, np.ndarray]) -> Backlog:
    trace = Trace._make(arrays[f".trace.{name}"] for name in Trace._fields)
    rows: dict[str, Any] = {"class_probs": None, "trace": trace}
    rows |= {name: arrays[f".{name}"] for name in Detections._fields if name not in rows}
    frames = tuple(unstack(Detections(**rows)))
    identities = Identities(
        *(dict(arrays[field.name].tolist()) for field in dataclasses.fields(Identities))
    )
    past = len(frames) - len(arrays["times"])
    window = Window(frames[:past], frames[past:], identities)
    return Backlog(window, tuple(arrays["times"].tolist()), tuple(arrays["detector_scores"]))
