"""Fixed-lag smoothing: frames move through a window, so memory does not grow with the video.

The number of tracks in a window varies, so they are sorted and written back here, on the host.
"""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from trust_jax.detection.offline.linking import Links, TrackTable
from trust_jax.detection.plus.rescoring import converged, runner_up
from trust_jax.errors import InputError
from trust_jax.filters.arrays import Tree, stack
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.types import Detections

LAG = 32
"""Every frame is smoothed with at least this many frames on each side."""

BLOCK = 64
"""Frames are finished this many at a time, so none waits for more than LAG + BLOCK others."""

_MIDDLE = slice(LAG, LAG + BLOCK)


def smooth(detections: Detections | Iterable[Detections]) -> Detections:
    """Improves a video's tracks with later frames: it refines them, fills gaps and links pieces.

    Args:
        detections: One video's, from `run`, from `lax.scan` over a step, or as a list of steps'.

    Returns:
        NumPy detections with a leading time axis. Those without tracks come back unchanged.
    """
    if not isinstance(detections, Detections):
        with contextlib.suppress(TypeError, ValueError):  # The check below says what is wrong.
            detections = stack(detections)
    if not isinstance(detections, Detections) or np.ndim(detections.valid) != 2:
        raise InputError(
            "smooth takes one video's detections from one method: a list with each step's, or "
            "Detections with a leading time axis."
        )
    if detections.trace is None or not len(detections):
        return detections
    window, frames = Window(), []
    for frame in jax.device_get(detections):
        window, finished = window.push(frame)
        frames += finished
    return stack([*frames, *window.flush()])


class Window(NamedTuple):
    """All that the smoother holds between frames, so a run can stop and carry on from it.

    Attributes:
        past: The last `LAG` frames that have come out, as they went in.
        waiting: The frames that have not come out.
        links: Which tracks have been linked, and their ids.
    """

    past: tuple[Detections, ...] = ()
    waiting: tuple[Detections, ...] = ()
    links: Links = Links({}, {})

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
        past, waiting, blank = self.past, self.waiting, _blank(self.waiting[0])
        frames = [*[blank] * (LAG - len(past)), *past, *waiting]
        window = stack(frames + [blank] * (BLOCK + 2 * LAG - len(frames)))
        table = TrackTable(window, self.links).linked(slice(LAG, LAG + BLOCK + LAG // 2))
        finished = list(_rewritten(window[_MIDDLE], table)[: len(waiting)])
        return Window(waiting[BLOCK - LAG : BLOCK], waiting[BLOCK:], table.links), finished


def _rewritten(block: Any, table: TrackTable) -> Detections:
    """Replaces the block's tracked boxes, and its track slots' rows, with the smoothed tracks."""
    trace, result = block.trace, jax.tree.map(np.copy, block._replace(trace=None))
    room = trace.keys.shape[1]
    result.valid[:, -room:] = False
    result.track_ids[:, -room:] = result.source_query[:, -room:] = UNMATCHED
    if len(table.keys):
        frame, rows, latest = jax.tree.map(lambda *x: np.concatenate(x), *_smoothed_rows(table))
        for index, weight in enumerate(trace.duplicate_weight):
            own = np.flatnonzero(frame == index)
            rows.scores[own[converged(rows.boxes[own], rows.scores[own])]] *= weight
        seen = rows.source_query != UNMATCHED
        _write(result, (frame[seen], rows.source_query[seen]), _take(rows, seen))

        # Filled gaps and the other boxes' runner-up classes compete, by score, for the slots' rows.
        second = runner_up(rows, latest, trace.runner_up_weight[frame])
        extra = jax.tree.map(lambda a, b: np.where(seen, a.T, b.T).T, second, rows)
        order = np.lexsort((-extra.scores, frame))
        rank = np.arange(len(order)) - np.searchsorted(frame[order], frame[order])
        kept = (rank < room) & (extra.scores[order] > 0)
        _write(result, (frame[order[kept]], rank[kept] - room), _take(extra, order[kept]))
    result.valid[...] &= (result.scores > 0) & (result.scores >= trace.min_score[:, None])
    result.scores[~result.valid] = 0
    return result._replace(trace=trace)


def _smoothed_rows(table: TrackTable) -> Iterator[tuple[Any, Detections, Any]]:
    """Yields the block's smoothed boxes in flat batches: frame, box, and the detector's classes."""
    # Tracks of like total score go together, as a group shares its prior over the motion models.
    totals = table.of_tracks(table.trace.scores, np.arange(len(table.keys))).sum(0, np.float64)
    for group, given, paths in table.smoothed(np.argsort(-totals)):
        frame, column = np.nonzero(paths.scores[_MIDDLE] > 0)
        place = frame + LAG, column
        (box, score, probs), ids = _take(paths, place), table.ids[group[column]]
        query: Any = table.of_tracks(table.trace.queries, group, UNMATCHED)[place]
        rows = Detections(box, score, probs.argmax(axis=-1), probs, ids, query, score > 0)
        yield frame, rows, given.class_probs[place]


def _take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(operator.itemgetter(index), tree)


def _write(detections: Detections, index: Any, rows: Detections) -> None:
    for name, field in vars(detections).items():
        if field is not None:
            field[index] = getattr(rows, name)


def _blank(frame: Detections) -> Detections:
    """A frame that takes no time and was not observed, for beyond the video's ends."""
    blank = jax.tree.map(np.zeros_like, frame)
    nobody = np.full_like(blank.trace.keys, UNMATCHED)
    return blank._replace(trace=blank.trace._replace(keys=nobody, queries=nobody))
