"""Fixed-lag smoothing: frames move through a window, so memory does not grow with the video.

The number of tracks in a window varies, so they are sorted and written back here, on the host.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from trust_jax.detection import boxes
from trust_jax.detection.offline import rescoring
from trust_jax.detection.offline.linking import Boxes, Indices, relink
from trust_jax.detection.offline.rescoring import MAX_REACH_SECONDS, Paths, camera
from trust_jax.detection.plus import scores as scale
from trust_jax.detection.plus.rescoring import (
    MIN_FILTERED_IOU,
    SAME_OBJECT_IOU,
    PlusRescoringSettings,
)
from trust_jax.devices import on_host
from trust_jax.errors import InputError
from trust_jax.filters.arrays import stack
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.types import Detections, PixelMotion

PAST, LAG = 96, 32
"""Every frame is smoothed with at least this many frames before it, and after it."""

BLOCK = 64
"""Frames are finished this many at a time, so none waits for more than LAG + BLOCK others."""

_END = PAST + BLOCK
_DEFAULTS = vars(PlusRescoringSettings(score_ceiling=1, id_score=1e-9))
"""For a method that lacks some of trust_plus's settings. All of its tracks get ids."""


def smooth(detections: Detections | Iterable[Detections]) -> Detections:
    """Improves a video's tracks with later frames: it refines them, fills gaps and mends their ids.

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


class Links(NamedTuple):
    """What carries over from one window to the next.

    Finished frames name their tracks from -2 downwards, apart from the tracker's keys.

    Attributes:
        roots: From the key of a live track to the name of the one that it continues.
        ids: From a name to the id that it is output with.
        next_id: For the next track to be shown.
    """

    roots: dict[int, int]
    ids: dict[int, int]
    next_id: int


class Window(NamedTuple):
    """All that the smoother holds between frames, so a run can stop and carry on from it.

    Attributes:
        past: The last `PAST` frames that have come out, as they went in but for their keys.
        waiting: The frames that have not come out.
        links: Which tracks have been linked, and their ids.
    """

    past: tuple[Detections, ...] = ()
    waiting: tuple[Detections, ...] = ()
    links: Links = Links({}, {}, 0)

    def push(self, frame: Detections) -> tuple[Window, list[Detections]]:
        """Takes a frame, whose `class_probs` may be None, and returns any that it finishes."""
        window = self._replace(waiting=(*self.waiting, frame))
        return window._advance() if len(window.waiting) == BLOCK + LAG else (window, [])

    def flush(self) -> Iterator[Detections]:
        """Yields the waiting frames, smoothed as the end of the video."""
        window = self
        while window.waiting:
            window, finished = window._advance()
            yield from finished

    @on_host()
    def _advance(self) -> tuple[Window, list[Detections]]:
        past, waiting, blank = self.past, self.waiting, _blank(self.waiting[0])
        frames = [*[blank] * (PAST - len(past)), *past, *waiting]
        window: Any = stack(frames + [blank] * (_END + LAG - len(frames)))
        trace, count = window.trace, min(len(waiting), BLOCK)
        last = PAST + len(waiting) - 1  # Settings may follow the stream, so the latest are best.
        settings = {
            name: np.float32(trace.settings[name][last] if name in trace.settings else default)
            for name, default in _DEFAULTS.items()
            if name in trace.settings or not isinstance(default, str)
        }

        found, names = taken_boxes(trace, self.links.roots)
        firsts, track = np.unique(relink(found, trace, settings, PAST), return_inverse=True)
        # A track that begins where an old one did is that one. Any other was split off.
        is_old = np.isin(firsts, np.unique(found.track, return_index=True)[1])
        old_tracks = found.track[firsts]
        old_names = np.where(is_old, names[old_tracks], UNMATCHED)
        found = found._replace(track=track)

        frame, rows = _smoothed_rows(found, trace, settings)
        ids = np.array([self.links.ids.get(name, UNMATCHED) for name in old_names.tolist()], int)
        shown = rows.track_ids[rows.scores >= (settings["id_score"] or settings["confident_score"])]
        named = [each for each in dict.fromkeys(shown.tolist()) if ids[each] == UNMATCHED]
        ids[named] = self.links.next_id + np.arange(len(named))
        rows = rows._replace(track_ids=ids[rows.track_ids])
        finished = rewritten(window[PAST:_END], frame, rows, settings["min_score"])

        keys, links = _carried(self.links, found, trace.keys, old_names, ids)
        links = links._replace(next_id=self.links.next_id + len(named))
        done = [
            each._replace(trace=each.trace._replace(keys=own))  # type: ignore[union-attr]
            for each, own in zip(frames[BLOCK:_END], keys[BLOCK:], strict=False)
        ]
        kept = tuple(done[-(len(past) + count) :])
        return Window(kept, waiting[BLOCK:], links), list(finished[:count])


def taken_boxes(trace: Any, roots: Mapping[int, int]) -> tuple[Boxes, Indices]:
    """Returns the boxes that the window's tracks took, and each track's name or key."""
    frame, slot = taken = np.nonzero(trace.queries != UNMATCHED)
    keys = np.array([roots.get(key, key) for key in trace.keys[taken].tolist()], int)
    names, track = np.unique(keys, return_inverse=True)
    box, (zoom, offset) = trace.boxes[taken], map(np.asarray, camera(trace))
    steady = (box - offset[frame]) / zoom[frame]
    found = Boxes(frame, slot, track, box, steady, trace.scores[taken], trace.class_probs[taken])
    return found, names


def _smoothed_rows(found: Boxes, trace: Any, settings: dict[str, Any]) -> tuple[Indices, Any]:
    """Returns the block's smoothed boxes, with their frames, in order and under their tracks."""
    frame, track, rows, box, score, probs = _smoothed_paths(found, trace, settings)
    seen = rows != UNMATCHED

    sizes = np.tile(trace.image_size, 2)
    extent = boxes.hull(np.vstack([[0, 0, 1, 1], found.box / sizes[found.frame]]))
    box = boxes.clip_to(box, extent * sizes[frame])
    strayed = seen & (boxes.iou(box, found.box[rows]) < MIN_FILTERED_IOU)
    box = np.where(strayed[:, None], found.box[rows], box)
    for own in np.split(np.arange(len(frame)), np.flatnonzero(np.diff(frame)) + 1):
        same = boxes.iou(box[own, None], box[own]) > SAME_OBJECT_IOU
        is_duplicate = (same & (score[own, None] > score[own])).any(axis=0)
        score[own[is_duplicate]] *= settings["duplicate_weight"]
    least = _least_scores(trace.scores, settings["confident_score"], settings["score_ceiling"])
    slot = found.slot[rows]
    score = np.maximum(score, seen * np.asarray(least)[frame, slot])
    query = np.where(seen, trace.queries[frame, slot], UNMATCHED)
    labels, valid = probs.argmax(axis=-1), score > 0
    return frame - PAST, Detections(box, score, labels, probs, track, query, valid)


_least_scores = jax.jit(scale.least_score)


@jax.jit
def _moments(scores: jax.Array, probs: jax.Array) -> jax.Array:
    return scale.logit_moments(scores.ravel(), probs.reshape(scores.size, -1))


def _smoothed_paths(found: Boxes, trace: Any, settings: dict[str, Any]) -> list[Any]:
    """Returns the frame, track, row of `found` or UNMATCHED, box, score and classes of each."""
    times = np.cumsum(trace.interval)
    first = found.per_track(np.minimum, times[found.frame], np.inf) - MAX_REACH_SECONDS
    last = found.per_track(np.maximum, times[found.frame])
    passes = np.r_[times[trace.observed], np.inf]  # The pixels may carry a box on to the next.
    last = np.maximum(last + MAX_REACH_SECONDS, passes[np.searchsorted(passes, last, "right")])
    tracks = np.flatnonzero((first <= times[_END - 1]) & (last >= times[PAST]))
    # Tracks of like total score go together, as a group shares its prior over the motion models.
    tracks = tracks[np.argsort(-found.per_track(np.add, found.score)[tracks], kind="stable")]

    none = found.take(slice(0))
    parts: list[Any] = [(none.frame, none.track, none.slot, none.box, none.score, none.class_probs)]
    moments = _moments(trace.scores, trace.class_probs)
    for table in found.columns(tracks, len(times)):
        scores: Any = np.where(table != UNMATCHED, found.score[table], 0)
        given = Paths(found.box[table], scores, found.class_probs[table])
        paths = jax.device_get(
            rescoring.rescore(given, trace, settings, moments, rescoring.FITTED)[0]
        )
        place = frame, column = block_rows(paths, trace)
        track = found.track[table.max(axis=0)[column]]
        parts.append((frame, track, table[place], *(field[place] for field in paths)))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return [column[order] for column in columns]


def block_rows(paths: Paths, trace: Any) -> tuple[Indices, Indices]:
    """The frame and the column of each box in the block that is being finished."""
    frame, column = np.nonzero(paths.scores[PAST:_END] * (trace.interval[PAST:_END, None] > 0))
    return frame + PAST, column


def rewritten(block: Any, frame: Indices, rows: Any, min_score: Any) -> Detections:
    """Puts smoothed boxes in their queries' rows. Filled gaps compete for the slots' rows."""
    result = jax.tree.map(np.copy, block._replace(trace=None))
    room = block.trace.keys.shape[1]
    result.valid[:, -room:] = False
    result.track_ids[:] = result.source_query[:, -room:] = UNMATCHED

    seen = np.flatnonzero(rows.source_query != UNMATCHED)
    filled = np.flatnonzero(rows.source_query == UNMATCHED)
    filled = filled[np.lexsort((-rows.scores[filled], frame[filled]))]
    own = frame[filled]
    rank = np.arange(len(own)) - np.searchsorted(own, own)
    chosen = np.r_[seen, filled[rank < room]]
    place = frame[chosen], np.r_[rows.source_query[seen], rank[rank < room] - room]
    for name, field in vars(result).items():
        if field is not None:
            field[place] = getattr(rows, name)[chosen]
    result.valid[...] &= (result.scores > 0) & (result.scores >= min_score)
    result.scores[~result.valid] = 0
    return result._replace(trace=block.trace)


def _carried(
    links: Links, found: Boxes, keys: np.ndarray, old_names: Indices, ids: Indices
) -> tuple[np.ndarray, Links]:
    """Names the tracks afresh. Returns the finished frames' keys, and links for the next window."""
    alive = set(keys[_END - 1 :].ravel().tolist()) - {UNMATCHED}
    # A live track that has been hidden for longer than the window has no box in it.
    roots = {key: links.roots[key] for key in alive & links.roots.keys()}
    done = found.take(found.frame < _END)
    present = set(old_names[done.track].tolist())
    hidden = {key: root for key, root in roots.items() if root not in present}
    roots = {key: -2 - len(ids) - index for index, key in enumerate(hidden)}
    named = {roots[key]: links.ids.get(root, UNMATCHED) for key, root in hidden.items()}
    named |= {-2 - track: each for track, each in enumerate(ids.tolist())}

    # A key goes on with the track whose last finished box it gave, or whose heir it was.
    given = keys[done.frame, done.slot]
    last = done.per_track(np.maximum, np.arange(len(given)), -1)
    heirs = {root: key for key, root in links.roots.items()}
    latest = dict(zip(given.tolist(), range(len(given)), strict=True))
    for row in np.sort(last[last >= 0]).tolist():
        key = int(given[row])
        if latest[key] == row and heirs.get(key, key) in alive:
            roots[heirs.get(key, key)] = -2 - int(done.track[row])

    renamed = np.full_like(keys[:_END], UNMATCHED)
    renamed[done.frame, done.slot] = -2 - done.track
    named = {name: each for name, each in named.items() if each != UNMATCHED}
    return renamed, Links(roots, named, links.next_id)


def _blank(frame: Detections) -> Detections:
    """A frame that takes no time and was not observed, for beyond the video's ends."""
    blank = jax.tree.map(np.zeros_like, frame)
    nobody = np.full_like(blank.trace.keys, UNMATCHED)
    motion = blank.trace.motion and PixelMotion.unknown()
    return blank._replace(trace=blank.trace._replace(keys=nobody, queries=nobody, motion=motion))
