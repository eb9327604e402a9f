"""Offline smoothing with a fixed lag: it refines tracks, fills their gaps and joins broken ones.

Frames move through a window, so memory does not grow with the video. This file keeps the books on
the host; `hindsight` has the maths.
"""

import contextlib
import copy
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from trust_jax.detection.evidence import converged, runner_up
from trust_jax.detection.track_table import Identities, TrackTable
from trust_jax.errors import InputError
from trust_jax.filters.arrays import Tree, stack
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.types import Detections, Trace

LAG = 32
"""Every frame is smoothed with at least this many frames on each side."""

BLOCK = 64
"""Frames are finished this many at a time, so none waits for more than LAG + BLOCK others."""

_MIDDLE = slice(LAG, LAG + BLOCK)


def smooth(detections: Detections | Iterable[Detections]) -> Detections:
    """Returns a method's detections for a whole video, improved with hindsight.

    Args:
        detections: With a leading time axis, from `run` or from `lax.scan` over a step, or a
            list of each step's. Without tracks there is nothing to smooth, and they are unchanged.
    """
    if not isinstance(detections, Detections):
        with contextlib.suppress(TypeError, ValueError):  # The check below says what is wrong.
            detections = stack(detections)
    if not isinstance(detections, Detections) or np.ndim(detections.valid) != 2:
        raise InputError(
            "smooth takes one video's detections from one method: a list with each step's, or "
            "Detections with a leading time axis."
        )
    if detections.trace is None or not len(detections.valid):
        return detections
    frames = smooth_frames(unstack(jax.device_get(detections)))
    return stack(list(frames))


class Window(NamedTuple):
    """All that the smoother holds between frames, so a run can stop and carry on from it.

    Attributes:
        past: The last `LAG` frames that have come out, as they went in.
        waiting: The frames that have not come out.
        identities: Which tracks have been joined, and their ids.
    """

    past: tuple[Detections, ...] = ()
    waiting: tuple[Detections, ...] = ()
    identities: Identities = Identities()

    def push(self, frame: Detections) -> tuple["Window", list[Detections]]:
        """Takes a frame, whose `class_probs` may be None, and returns any that it finishes."""
        window = self._replace(waiting=(*self.waiting, frame))
        return window._advance() if len(window.waiting) == BLOCK + LAG else (window, [])

    def flush(self) -> Iterator[Detections]:
        """Yields the waiting frames, smoothed as the end of the video."""
        window = self
        while window.waiting:
            window, finished = window._advance()
            yield from finished

    def _advance(self) -> tuple["Window", list[Detections]]:
        past, waiting, identities = self.past, self.waiting, copy.deepcopy(self.identities)
        blank = _blank(waiting[0])
        frames = [*[blank] * (LAG - len(past)), *past, *waiting]
        frames += [blank] * (BLOCK + 2 * LAG - len(frames))
        finished = list(unstack(_smooth_block(stack(frames), identities)))[: len(waiting)]
        return Window(waiting[BLOCK - LAG : BLOCK], waiting[BLOCK:], identities), finished


def smooth_frames(frames: Iterable[Detections]) -> Iterator[Detections]:
    """`smooth` for a stream of single frames, which come out in order but late."""
    window = Window()
    for frame in frames:
        window, finished = window.push(frame)
        yield from finished
    yield from window.flush()


def unstack(detections: Detections) -> Iterator[Detections]:
    """Yields the frames of detections that have a leading time axis."""
    leaves, structure = jax.tree.flatten(detections)
    return (jax.tree.unflatten(structure, frame) for frame in zip(*leaves, strict=True))


def _smooth_block(window: Detections, identities: Identities) -> Detections:
    """Rewrites the tracked rows of the window's middle frames, and the rows after the queries."""
    table = TrackTable(window, identities).joined(slice(LAG, LAG + BLOCK + LAG // 2))
    trace = _rows(table.trace, _MIDDLE)
    result = jax.tree.map(np.copy, _rows(window._replace(trace=None), _MIDDLE))
    room = trace.keys.shape[1]
    result.valid[:, -room:], result.scores[:, -room:] = False, 0
    result.track_ids[:, -room:] = result.source_query[:, -room:] = UNMATCHED
    if len(table.keys):
        frame, rows, latest = jax.tree.map(_join, *_smoothed_rows(table, trace))
        for index, weight in enumerate(trace.duplicate_weight):
            own = np.flatnonzero(frame == index)
            rows.scores[own[converged(rows.boxes[own], rows.scores[own])]] *= weight
        seen = rows.source_query != UNMATCHED
        _write(result, (frame[seen], rows.source_query[seen]), _rows(rows, seen))
        _write_best(result, room, frame, _extra_rows(rows, latest, trace.runner_up_weight[frame]))
    result.valid[...] &= (result.scores > 0) & (result.scores >= trace.min_score[:, None])
    result.scores[~result.valid] = 0
    return result._replace(trace=trace)


def _smoothed_rows(table: TrackTable, trace: Trace) -> Iterator[tuple[Any, Detections, Any]]:
    """Yields the middle frames' boxes in flat batches: frame, box, and the detector's classes."""
    slot_of = np.full((BLOCK + 2 * LAG, len(table.keys)), UNMATCHED)
    slot_of[table.frame, table.track] = table.slot
    # Strongest first, as each group shares an estimate of how agile its tracks are.
    tracks = np.argsort(-np.bincount(table.track, table.trace.scores[table.frame, table.slot]))
    for group, columns in table.smoothed(tracks):
        columns = _rows(columns, _MIDDLE)
        frame, column = np.nonzero(np.asarray(columns.scores) > 0)
        box, score, probs = _rows(columns, (frame, column))
        slot, ids = slot_of[_MIDDLE][frame, group[column]], table.ids[group[column]]
        query = np.where(slot == UNMATCHED, UNMATCHED, trace.queries[frame, slot])
        rows = Detections._make((box, score, probs.argmax(-1), probs, ids, query, score > 0, None))
        yield frame, rows, trace.class_probs[frame, slot]


def _extra_rows(
    rows: Detections, latest: Float[Array, "rows classes"], weight: Float[Array, " rows"]
) -> Detections:
    """What each box asks of the track rows: a filled gap itself, a sighting its runner-up class."""
    second, share = runner_up(rows.class_probs, latest)
    alternatives = rows._replace(
        scores=weight * share * rows.scores,
        labels=second,
        track_ids=rows.track_ids.clip(max=UNMATCHED),
    )
    filled = rows.source_query == UNMATCHED
    return jax.tree.map(lambda a, b: np.where(filled, a.T, b.T).T, rows, alternatives)


def _write_best(result: Detections, room: int, frame: np.ndarray, rows: Detections) -> None:
    """Puts each frame's best `rows` in its last `room` places."""
    order = np.lexsort((-rows.scores, frame))
    rank = np.arange(len(order)) - np.searchsorted(frame[order], frame[order])
    kept = (rank < room) & (rows.scores[order] > 0)
    _write(result, (frame[order[kept]], rank[kept] - room), _rows(rows, order[kept]))


def _rows(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(operator.itemgetter(index), tree)


def _write(detections: Detections, index: Any, rows: Detections) -> None:
    for field, new in zip(detections, rows, strict=True):
        if field is not None:
            field[index] = new  # type: ignore[index]


def _join(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)


def _blank(frame: Detections) -> Detections:
    """A frame that takes no time and was not observed, for beyond the video's ends."""
    blank = jax.tree.map(np.zeros_like, frame)
    nobody = np.full_like(blank.trace.keys, UNMATCHED)
    return blank._replace(trace=blank.trace._replace(keys=nobody, queries=nobody))
