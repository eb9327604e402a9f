"""The file that a run resumes from."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from trust_jax.data import npz
from trust_jax.detection.offline.linking import Links
from trust_jax.detection.offline.window import Window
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
    past, waiting, links = backlog.window
    frames = jax.tree.leaves_with_path(stack([*past, *waiting]))
    pairs = (np.array(list(table.items()), np.int64).reshape(-1, 2) for table in links)
    return {
        "times": np.array(backlog.times),
        "detector_scores": np.array(backlog.detector_scores),
        **{jax.tree_util.keystr(key): leaf for key, leaf in frames},
        **dict(zip(Links._fields, pairs, strict=True)),
    }


def _backlog_from(arrays: Mapping[str, np.ndarray]) -> Backlog:
    trace = Trace._make(arrays[f".trace.{name}"] for name in Trace._fields)
    rows: dict[str, Any] = {"class_probs": None, "trace": trace}
    rows |= {x.name: arrays[f".{x.name}"] for x in fields(Detections) if x.name not in rows}
    frames = tuple(Detections(**rows))
    links = Links._make(dict(arrays[name].tolist()) for name in Links._fields)
    past = len(frames) - len(arrays["times"])
    window = Window(frames[:past], frames[past:], links)
    return Backlog(window, tuple(arrays["times"].tolist()), tuple(arrays["detector_scores"]))
