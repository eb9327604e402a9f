"""Offline smoothing with a fixed lag: it refines tracks, fills their gaps and joins broken ones.

Frames move through a window, so memory does not grow with the video. This file keeps the books on
the host; `hindsight` has the maths.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from trust_jax.detection.evidence import runner_up
from trust_jax.detection.track_table import Identities, TrackTable
from trust_jax.errors import InputError
from trust_jax.filters.arrays import Tree
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.types import Detections

LAG = 32
"""Every frame is smoothed with at least this many frames on each side."""

BLOCK = 64
"""Frames are finished this many at a time, so none waits for more than LAG + BLOCK others."""


def smooth(detections: Detections) -> Detections:
    """Returns a method's detections for a whole video, improved with hindsight.

    Args:
        detections: With a leading time axis, from `run` or from `lax.scan` over a step.
            Without tracks there is nothing to smooth, and they come back as they are.
    """
    if np.ndim(detections.valid) != 2:
        raise InputError("smooth takes one video's detections, with a leading time axis.")
    if detections.trace is None or not len(detections.valid):
        return detections
    frames = smooth_frames(unstack(jax.device_get(detections)))
    return _stack(list(frames))


def smooth_frames(frames: Iterable[Detections]) -> Iterator[Detections]:
    """`smooth` for a stream of single frames, which come out in order but late."""
    frames = iter(frames)
    past: list[Detections] = []
    waiting = list(itertools.islice(frames, BLOCK + LAG))
    identities = Identities()
    while waiting:
        blank = _blank(waiting[0])
        window = [blank] * (LAG - len(past)) + past + waiting
        window += [blank] * (BLOCK + 2 * LAG - len(window))
        finished = _smooth_block(_stack(window), identities)
        yield from itertools.islice(unstack(finished), len(waiting))
        past = waiting[BLOCK - LAG : BLOCK]
        waiting = [*waiting[BLOCK:], *itertools.islice(frames, BLOCK)]


def unstack(detections: Detections) -> Iterator[Detections]:
    """Yields the frames of detections that have a leading time axis."""
    leaves, structure = jax.tree.flatten(detections)
    return map(structure.unflatten, zip(*leaves, strict=True))


def _smooth_block(window: Detections, identities: Identities) -> Detections:
    """Rewrites the tracked rows of the window's middle frames, and the rows after the queries."""
    block = slice(LAG, LAG + BLOCK)
    table = TrackTable(window, identities).joined(slice(LAG, LAG + BLOCK + LAG // 2))
    result = jax.tree.map(lambda leaf: leaf[block].copy(), window._replace(trace=None))
    trace = _rows(table.trace, block)
    slot_of = np.full((len(window.valid), len(table.keys)), UNMATCHED)
    slot_of[table.frame, table.track] = table.slot

    # Strongest first, as each group shares an estimate of how agile its tracks are.
    tracks = np.argsort(-np.bincount(table.track, table.trace.scores[table.frame, table.slot]))
    extra_frames, extra_rows = [np.zeros(0, int)], [_rows(result, (np.zeros(0, int),) * 2)]
    for group, columns in table.smoothed(tracks):
        frame, column = np.nonzero(np.asarray(columns.scores[block]) > 0)
        slot = slot_of[block][frame, group[column]]
        query = np.where(slot == UNMATCHED, UNMATCHED, trace.queries[frame, slot])
        box, score, probs = _rows(_rows(columns, block), (frame, column))
        label = probs.argmax(axis=-1)
        seen = query != UNMATCHED
        rows = Detections(box, score, label, probs, table.ids[group[column]], query, score > 0)
        _write(result, (frame[seen], query[seen]), _rows(rows, seen))

        second, share = runner_up(probs, trace.class_probs[frame, slot])
        alternatives = rows._replace(
            scores=score * share, labels=second, track_ids=np.full_like(query, UNMATCHED)
        )
        for extras, wanted in ((rows, ~seen), (alternatives, seen & (share > 0))):
            extra_frames.append(frame[wanted])
            extra_rows.append(_rows(extras, wanted))

    frame, extras = np.concatenate(extra_frames), jax.tree.map(_join, *extra_rows)
    order = np.lexsort((-extras.scores, frame))
    rank = np.arange(len(order)) - np.searchsorted(frame[order], frame[order])
    room = trace.keys.shape[1]
    result.valid[:, -room:], result.scores[:, -room:] = False, 0
    result.track_ids[:, -room:] = result.source_query[:, -room:] = UNMATCHED
    best = order[rank < room]
    _write(result, (frame[best], rank[rank < room] - room), _rows(extras, best))
    return result._replace(trace=trace)


def _rows(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(operator.itemgetter(index), tree)


def _write(detections: Detections, index: Any, rows: Detections) -> None:
    jax.tree.map(lambda field, new: operator.setitem(field, index, new), detections, rows)


def _join(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)


def _stack(frames: list[Detections]) -> Detections:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *frames)


def _blank(frame: Detections) -> Detections:
    """A frame that takes no time and was not observed, for beyond the video's ends."""
    blank = jax.tree.map(np.zeros_like, frame)
    nobody = np.full_like(blank.trace.keys, UNMATCHED)
    return blank._replace(trace=blank.trace._replace(keys=nobody, queries=nobody))
