"""Rearranges a window of frames by track, and links the pieces of tracks that broke."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from trust_jax.detection import boxes
from trust_jax.detection.offline.rescoring import Paths, rescore
from trust_jax.filters.assignment import UNMATCHED

Indices = Int[np.ndarray, " n"]

_TRACKS_AT_ONCE = 128
_LINK_IOU = 0.4
_LINK_SECONDS = 2.0


class Links(NamedTuple):
    """What carries over from one window to the next, for the tracks that are still in it."""

    roots: dict[int, int]  # From a track's key to that of the first piece of its object.
    ids: dict[int, int]  # From such a root to the id that it is output with.


class TrackTable:
    """The tracks in a window of NumPy detections, with linked pieces as one track.

    Attributes:
        slots: [frames, tracks]: the slot in which each track took a box, or UNMATCHED.
        keys, ids: Each track's root and public id.
        links: The given ones, brought up to date with this window.
    """

    def __init__(self, window: Any, links: Links) -> None:
        self._window, self.trace = window, window.trace
        frame, slot = np.nonzero(self.trace.queries != UNMATCHED)
        keys = self.trace.keys[frame, slot].tolist()
        roots = [links.roots.get(key, key) for key in keys]
        self.keys, track = np.unique(np.array(roots, int), return_inverse=True)
        self.slots = np.full((len(self.trace.keys), len(self.keys)), UNMATCHED)
        self.slots[frame, track] = slot

        # A track keeps the id that it has been output with, or else takes its earliest.
        causal_ids = window.track_ids[frame, self.trace.queries[frame, slot]].tolist()
        ids: dict[int, int] = {}
        for root, causal_id in zip(roots, causal_ids, strict=True):
            if causal_id != UNMATCHED:
                ids.setdefault(root, links.ids.get(root, causal_id))
        self.ids = np.array([ids.get(key, UNMATCHED) for key in self.keys.tolist()], int)
        self.links = Links(dict(zip(keys, roots, strict=True)), ids)

    def of_tracks(self, values: np.ndarray, tracks: Indices, fill: int = 0) -> np.ndarray:
        """Rearranges a field of the trace from [frames, slots, ...] to [frames, tracks, ...]."""
        slots = self.slots[:, tracks]
        columns = np.full((*slots.shape, *values.shape[2:]), fill, values.dtype)
        frame, column = np.nonzero(slots != UNMATCHED)
        columns[frame, column] = values[frame, slots[frame, column]]
        return columns

    def smoothed(self, tracks: Indices) -> Iterator[tuple[Indices, Paths, Paths]]:
        """Yields `tracks` in groups, with their paths before and after smoothing.

        Each group is padded to one size, so that `rescore` compiles once, and is one trip to the
        device.
        """
        for start in range(0, len(tracks), _TRACKS_AT_ONCE):
            group = tracks[start : start + _TRACKS_AT_ONCE]
            fields = (self.trace.boxes, self.trace.scores, self.trace.class_probs)
            given = Paths._make(self.of_tracks(field, group) for field in fields)
            padding = ((0, 0), (0, _TRACKS_AT_ONCE - len(group)), (0, 0))
            padded = Paths._make(np.pad(field, padding[: field.ndim]) for field in given)
            paths = jax.device_get(rescore(padded, self.trace))
            yield group, given, Paths._make(field[:, : len(group)] for field in paths)

    def linked(self, frames: slice) -> "TrackTable":
        """Lets tracks born in `frames` continue ended ones of their class whose paths they meet."""
        roots, named, seen = dict(self.links.roots), self.ids != UNMATCHED, self.slots != UNMATCHED
        first, last = seen.argmax(axis=0), len(seen) - 1 - seen[::-1].argmax(axis=0)
        alive = [roots.get(key, key) for key in self.trace.keys[-1].tolist()]
        ended = np.flatnonzero(named & ~np.isin(self.keys, alive))
        born = np.flatnonzero(named & (first >= frames.start) & (first < frames.stop))
        old, new = map(np.ravel, np.meshgrid(ended, born))
        left, came = last[old], first[new]
        times, shots = np.cumsum(self.trace.interval), np.cumsum(self.trace.cut)
        possible = (left < came) & (times[came] - times[left] <= _LINK_SECONDS)
        possible &= shots[left] == shots[came]
        if not possible.any():
            return self

        from scipy.optimize import linear_sum_assignment  # Late: it is slow to import.

        # Each pair is compared halfway through its gap, where both paths are extrapolated.
        old, new, halfway = old[possible], new[possible], (left + came)[possible] // 2
        tracks, (row, column) = np.unique([old, new], return_inverse=True)
        groups = [(x.boxes, x.class_probs.argmax(axis=-1)) for *_, x in self.smoothed(tracks)]
        paths, labels = map(np.hstack, zip(*groups, strict=True))
        overlap = boxes.iou(paths[halfway, row], paths[halfway, column])
        same_class = labels[halfway, row] == labels[halfway, column]
        gain = np.zeros((len(tracks), len(tracks)))
        gain[row, column] = (overlap - _LINK_IOU) * same_class
        pairs = np.transpose(linear_sum_assignment(gain.clip(0), maximize=True))
        # Keys rise with time, so a series of links resolves from its start.
        for earlier, later in self.keys[tracks[pairs[gain[*pairs.T] > 0]]].tolist():
            roots[later] = roots.get(earlier, earlier)
        roots = {key: roots.get(root, root) for key, root in roots.items()}
        return TrackTable(self._window, self.links._replace(roots=roots))
