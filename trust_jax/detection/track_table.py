"""A window of frames rearranged by track, and the joining of tracks that broke."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Int

from trust_jax.detection import boxes, hindsight
from trust_jax.detection.hindsight import Sightings
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.types import Detections

Indices = Int[np.ndarray, " n"]

_TRACKS_AT_ONCE = 128
_JOIN_IOU = 0.4
_JOIN_SECONDS = 2.0


@dataclasses.dataclass
class Identities:
    """What carries over from one window to the next, for the tracks still in it."""

    roots: dict[int, int] = dataclasses.field(default_factory=dict)  # Key -> the key it continues.
    ids: dict[int, int] = dataclasses.field(default_factory=dict)  # Root key -> track id.


class TrackTable:
    """The boxes that tracks took in a window of NumPy detections.

    Attributes:
        frame, slot, query, track: One entry per sighting, in order of frames.
        keys, ids, first, last: One entry per track; `first` and `last` are frames.
    """

    def __init__(self, window: Detections, identities: Identities) -> None:
        assert window.trace is not None
        self.trace, self._window, self._identities = window.trace, window, identities
        self.frame, self.slot = np.nonzero(np.asarray(self.trace.queries) != UNMATCHED)
        self.query = np.asarray(self.trace.queries[self.frame, self.slot])
        keys = self.trace.keys[self.frame, self.slot].tolist()
        identities.roots = {key: identities.roots.get(key, key) for key in keys}
        roots = np.array([identities.roots[key] for key in keys], int)
        self.keys, first, self.track = np.unique(roots, return_index=True, return_inverse=True)
        self.first, self.last = self.frame[first], np.zeros_like(first)
        np.maximum.at(self.last, self.track, self.frame)

        # A track keeps the id that it has been output with, or else takes its earliest.
        ids = np.asarray(window.track_ids[self.frame, self.query])
        named = np.flatnonzero(ids != UNMATCHED)[::-1]
        earliest: dict[int, int] = dict(
            zip(roots[named].tolist(), ids[named].tolist(), strict=True)
        )
        identities.ids = {key: identities.ids.get(key, id_) for key, id_ in earliest.items()}
        self.ids = np.array([identities.ids.get(key, UNMATCHED) for key in self.keys.tolist()], int)

    def smoothed(self, tracks: Indices) -> Iterator[tuple[Indices, Sightings]]:
        """Yields `tracks` in groups of one size, so that the smoother compiles once."""
        spread = hindsight.spread_of(self.trace.scores)
        for start in range(0, len(tracks), _TRACKS_AT_ONCE):
            group = tracks[start : start + _TRACKS_AT_ONCE]
            columns = hindsight.reconsider(self._columns(group), self.trace, spread)
            yield group, Sightings._make(np.asarray(field)[:, : len(group)] for field in columns)

    def joined(self, frames: slice) -> "TrackTable":
        """Lets tracks born in `frames` continue dead ones of their class whose paths they meet."""
        roots, named = self._identities.roots, self.ids != UNMATCHED
        alive = [roots.get(key, key) for key in self.trace.keys[-1].tolist()]
        ended = named & ~np.isin(self.keys, alive)
        born = named & (self.first >= frames.start) & (self.first < frames.stop)
        times, shots = np.cumsum(self.trace.interval), np.cumsum(self.trace.cut)
        old, new = (
            indices.ravel() for indices in np.meshgrid(*np.nonzero(ended), *np.nonzero(born))
        )
        left, came = self.last[old], self.first[new]
        possible = (left < came) & (times[came] - times[left] <= _JOIN_SECONDS)
        possible &= shots[left] == shots[came]
        if not possible.any():
            return self

        from scipy.optimize import linear_sum_assignment  # Late: it is slow to import.

        old, new, halfway = old[possible], new[possible], (left + came)[possible] // 2
        tracks, (row, column) = np.unique([old, new], return_inverse=True)
        groups = [(x.boxes, x.class_probs.argmax(axis=-1)) for _, x in self.smoothed(tracks)]
        paths, labels = map(np.hstack, zip(*groups, strict=True))
        overlap = boxes.iou(paths[halfway, row], paths[halfway, column])
        gain = np.zeros((len(tracks), len(tracks)))
        gain[row, column] = (overlap - _JOIN_IOU) * (
            labels[halfway, row] == labels[halfway, column]
        )
        pairs = np.transpose(linear_sum_assignment(gain.clip(0), maximize=True))
        # Keys rise with time, so a chain of joins resolves from its start.
        for earlier, later in self.keys[tracks[pairs[gain[*pairs.T] > 0]]].tolist():
            roots[later] = roots.get(earlier, earlier)
        roots.update({key: roots.get(root, root) for key, root in roots.items()})
        return TrackTable(self._window, self._identities)

    def _columns(self, tracks: Indices) -> Sightings:
        column = np.full(len(self.keys), UNMATCHED)
        column[tracks] = np.arange(len(tracks))
        chosen = column[self.track] != UNMATCHED
        frame, slot = self.frame[chosen], self.slot[chosen]

        def spread_out(values: np.ndarray) -> np.ndarray:
            dense = np.zeros((len(self.trace.keys), _TRACKS_AT_ONCE, *values.shape[2:]), np.float32)
            dense[frame, column[self.track[chosen]]] = values[frame, slot]
            return dense

        sightings = Sightings(self.trace.boxes, self.trace.scores, self.trace.class_probs)
        return jax.tree.map(spread_out, sightings)
