"""Revisits a window's associations: it cuts tracks where they were in doubt, and rejoins them.

A cut comes at every miss, and wherever an overlapping track appears or vanishes. `link_model` says
how well two pieces fit, and one assignment then joins all the pieces at once.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.offline.link_model import End, Gaps, LinkModel, follow
from trust_jax.detection.plus.matching import logit_change
from trust_jax.detection.plus.scores import class_votes
from trust_jax.filters.arrays import TINY
from trust_jax.filters.assignment import UNMATCHED

Indices = Int[np.ndarray, " n"]
_Ends = tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]  # Which boxes are last, and first.

_ROUNDS = 2
_TRACKS_AT_ONCE = 64
_CUT_IOU = 0.39
_MAX_GAP_SECONDS, _MAX_DISTANCE = 2.2, 8  # The distance is in widths.
_MAX_HIDDEN_SECONDS = 5.0  # Between two whole tracks.
_SETTLED_HITS, _MARGIN = 10, 0.1  # The margin is in widths.
_SIDE_WIDTHS = 0.2  # How far from the image's side a box counts as at it.
_USUAL_TRAFFIC, _PRIOR_OBJECTS = 0.1, 0.6  # Entries and exits for each second that one is in view.
_INSIDE_TRAFFIC = 0.2  # What a start or an end counts for, away from the edges.
_TRAFFIC_SECONDS = 0.5  # A track counts as traffic once it has been confident for this long.
_LAST_RESORT = 0.01
_HANDOVER_SECONDS, _HANDOVER_IOU = 0.4, 0.3
_SAME_CLASS = 0.3  # The least probability that two pieces' classes agree.
_LONG_TRACK = 40  # In boxes.


class Constants(NamedTuple):
    """What `experiments.plus.fit` searches."""

    model: LinkModel = LinkModel()
    logit_penalty: float = 0.59
    length_power: float = 0.33
    tracker_bonus: float = 0.65  # For a link that the tracker made.
    return_weight: float = 9.3
    return_rarity: float = 1.1  # From this rarity on, a return needs less than another link does.


FITTED = Constants()


class Boxes(NamedTuple):
    """The boxes that tracks took in a window, in order of frame.

    Attributes:
        track: Which track each belongs to, from 0 without gaps.
        steady: The box as a camera that never moved would have seen it.
    """

    frame: Indices
    slot: Indices
    track: Indices
    box: Float[np.ndarray, "n 4"]
    steady: Float[np.ndarray, "n 4"]
    score: Float[np.ndarray, " n"]
    class_probs: Float[np.ndarray, "n classes"]

    def take(self, rows: Any) -> Boxes:
        return Boxes._make(field[rows] for field in self)

    def per_track(self, reduce: np.ufunc, values: np.ndarray, start: float = 0) -> np.ndarray:
        totals = np.full((self.track.max(initial=-1) + 1, *values.shape[1:]), start, values.dtype)
        reduce.at(totals, self.track, values)
        return totals

    def columns(self, tracks: Indices, frames: int) -> Iterator[Int[np.ndarray, "frames group"]]:
        """Yields `tracks` as columns of rows, or UNMATCHED, in groups of one size for `jit`."""
        for start in range(0, len(tracks), _TRACKS_AT_ONCE):
            group = tracks[start : start + _TRACKS_AT_ONCE]
            column = np.full(self.track.max() + 1, UNMATCHED)
            column[group] = np.arange(len(group))
            rows = np.flatnonzero(column[self.track] != UNMATCHED)
            table = np.full((frames, _TRACKS_AT_ONCE), UNMATCHED)
            table[self.frame[rows], column[self.track[rows]]] = rows
            yield table


class Pairs(NamedTuple):
    """The links to choose from, each from the last box of one piece to the first of another.

    Attributes:
        end, start: Those boxes' rows.
        gaps: What their odds follow from.
        same_class: The probability that the pieces' classes agree.
        is_linked: Whether the two are linked now.
        may_return: Whether they end and start two settled tracks, away from the image's sides.
        rarity: How seldom objects enter or leave, as the logarithm of a ratio to the usual.
    """

    end: Indices
    start: Indices
    gaps: Gaps
    same_class: Float[np.ndarray, " n"]
    is_linked: Bool[np.ndarray, " n"]
    may_return: Bool[np.ndarray, " n"]
    rarity: Float[np.ndarray, " n"]


def relink(found: Boxes, trace: Any, settings: Mapping[str, Any], first_frame: int) -> Indices:
    """Returns each box's track, as the row of its first box. Links before `first_frame` stay."""
    track = np.unique(found.track, return_index=True)[1][found.track]
    rows, kept = believed(found, settings)
    for _ in range(_ROUNDS if len(rows) else 0):
        first = joined(*cut(kept, trace, settings, first_frame), FITTED)
        if (track[rows] == rows[first]).all():
            break
        track[rows] = rows[first]
        kept = kept._replace(track=np.unique(first, return_inverse=True)[1])
    track[rows] = rows[_handed_over(kept, np.cumsum(trace.interval), first_frame)]
    return track


def _handed_over(found: Boxes, times: Float[np.ndarray, " frames"], first_frame: int) -> Indices:
    """Returns each box's track, as the row of its first box, once handovers are joined.

    A duplicate's track may take over an object just before the old track ends. No link can join the
    two, as they share frames, so the new one takes the place of the old one's last boxes.
    """
    rows = np.arange(len(found.frame))
    track = found.per_track(np.minimum, rows, len(rows))[found.track]
    ending = found.per_track(np.maximum, found.frame)[found.track]
    is_settled = np.bincount(found.track)[found.track] >= _SETTLED_HITS
    is_fading = is_settled & (times[ending] - times[found.frame] < _HANDOVER_SECONDS)
    is_fading &= track != rows
    for new in np.flatnonzero(is_settled & (track == rows) & (found.frame >= first_frame)):
        start, stop = np.searchsorted(found.frame, found.frame[new] + [0, 1])
        others = rows[start:stop]
        fits = is_fading[others] & (ending[others] + _SETTLED_HITS / 2 < ending[new])
        fits &= found.class_probs[others] @ found.class_probs[new] >= _SAME_CLASS
        overlap = fits * np.asarray(boxes.iou(found.box[others], found.box[new]))
        if overlap.max() > _HANDOVER_IOU:
            old = others[overlap.argmax()]
            rest = (found.track == found.track[old]) & (rows >= old)
            track[found.track == found.track[new]] = track[old]
            track[rest], is_fading[rest] = old, False
    return track


def believed(found: Boxes, settings: Mapping[str, Any]) -> tuple[Indices, Boxes]:
    """Returns the rows and boxes of the tracks that were ever confident. The rest is clutter."""
    peak = found.per_track(np.maximum, found.score)[found.track]
    rows = np.flatnonzero(peak >= settings["confident_score"])
    return rows, found.take(rows)._replace(
        track=np.unique(found.track[rows], return_inverse=True)[1]
    )


def cut(
    found: Boxes, trace: Any, settings: Mapping[str, Any], first_frame: int
) -> tuple[Indices, Pairs | None]:
    """Returns the row before each box in its piece, or its own, and the links in doubt."""
    order, own = np.argsort(found.track, kind="stable"), np.arange(len(found.track))
    follows = np.diff(found.track[order]) == 0
    before, after = own.copy(), own.copy()
    before[order[1:][follows]], after[order[:-1][follows]] = order[:-1][follows], order[1:][follows]

    is_cut = _cuts(found, before, after, np.cumsum(trace.observed)[found.frame])
    is_start = (is_cut[before] | (before == own)) & (found.frame >= first_frame)
    is_end = is_cut & ((after == own) | is_start[after])
    left, right = found.box[:, ::2].T
    margin = np.minimum(left, trace.image_size[found.frame, 0] - right) / (right - left + TINY)
    may_hide = (margin > _MARGIN) & (np.bincount(found.track)[found.track] >= _SETTLED_HITS)
    vanishes, appears = may_hide & (after == own), may_hide & (before == own)
    end, start = _pairs(found, (is_end, is_start), (vanishes, appears), after, trace)
    if (after[end] == start).all():  # The tracker's links have no rival.
        return before, None

    at_side = np.exp(-np.maximum(margin, 0) / _SIDE_WIDTHS)
    forward, backward = (
        _followed(found, trace.interval, settings["score_ceiling"], sign)._replace(at_side=at_side)
        for sign in (1, -1)
    )
    votes = found.per_track(np.add, class_votes(found.score, found.class_probs))  # type: ignore[arg-type]
    probs = votes / (votes.sum(axis=1, keepdims=True) + TINY)
    times = np.cumsum(trace.interval)[found.frame]
    rarity = _rarity(found, probs.argmax(axis=1), trace, settings["confident_score"])
    gaps = Gaps(
        jax.tree.map(lambda field: field[..., end], forward),
        jax.tree.map(lambda field: field[..., start], backward),
        seconds=times[start] - times[end],
        same_track=found.track[end] == found.track[start],
    )
    return np.where(is_start, own, before), Pairs(
        end,
        start,
        gaps,
        same_class=np.einsum("nk,nk->n", probs[found.track[end]], probs[found.track[start]]),
        is_linked=after[end] == start,
        may_return=vanishes[end] & appears[start],
        rarity=rarity[found.track[start]],
    )


def joined(before: Indices, pairs: Pairs | None, constants: Constants) -> Indices:
    """Makes the best links. Returns each box's track, as the row of its first box."""
    first = before.copy()
    if pairs is not None:
        end, start = best_pairs(pairs.end, pairs.start, _worth(pairs, constants))
        first[start] = end
    while (first[first] != first).any():
        first = first[first]
    return first


def _worth(pairs: Pairs, constants: Constants) -> Float[np.ndarray, " n"]:
    end, start, seconds, _ = pairs.gaps
    gains = constants.model.log_odds(pairs.gaps)
    gains -= constants.logit_penalty * logit_change(end.logit, start.logit)
    # Where few objects come and go, one that appears in mid-view was likely hidden there.
    hoped = gains + constants.return_weight * (pairs.rarity - constants.return_rarity)
    soon, returning = gains * (seconds <= _MAX_GAP_SECONDS), hoped * pairs.may_return
    new = np.maximum(soon, _LAST_RESORT * returning)
    # The tracker's links give way only to better ones, so a fast or parked object keeps its id.
    kept = np.maximum(gains + constants.tracker_bonus, _LAST_RESORT)
    # Where a duplicate's track takes over an object, the id should follow the one that lasts.
    lengths = np.minimum([end.hits, start.hits], _LONG_TRACK).prod(axis=0) / _LONG_TRACK**2
    worth = np.where(pairs.is_linked, kept, new * (pairs.same_class >= _SAME_CLASS))
    return worth * lengths**constants.length_power


def _rarity(
    found: Boxes, labels: Indices, trace: Any, confident: float
) -> Float[np.ndarray, " tracks"]:
    """How seldom objects of each track's class enter or leave, for how many are in view.

    0 is usual. Away from the edges, a start or an end may be only a break in a track.
    """
    seconds = found.per_track(np.add, (found.score >= confident) * trace.interval[found.frame])
    low, high, rows = found.box[:, :2], found.box[:, 2:], np.arange(len(found.frame))
    margins = np.minimum(low, trace.image_size[found.frame] - high).min(axis=1)
    counts = np.where(margins < _MARGIN * (high - low)[:, 0], 1, _INSIDE_TRAFFIC)
    first, last = found.per_track(np.minimum, rows, len(rows)), found.per_track(np.maximum, rows)
    enters = counts[first] * (found.frame[first] > found.frame[0] + 3)
    leaves = counts[last] * (found.frame[last] < found.frame[-1] - 3)
    in_view, traffic = (
        np.bincount(labels, each)[labels] / trace.interval.sum()
        for each in (seconds, (enters + leaves) * (seconds > _TRAFFIC_SECONDS))
    )
    return np.log((in_view + _PRIOR_OBJECTS) / (traffic / _USUAL_TRAFFIC + _PRIOR_OBJECTS))


def _cuts(found: Boxes, before: Indices, after: Indices, seen: Indices) -> Bool[np.ndarray, " n"]:
    """Which boxes end a piece. `seen` counts the frames that the detector saw, up to each box."""
    vanishes, appears = seen[after] != seen + 1, seen[before] != seen - 1
    is_cut = vanishes.copy()
    for rows in np.split(np.arange(len(seen)), np.flatnonzero(np.diff(found.frame)) + 1):
        if not len(changing := rows[vanishes[rows] | appears[rows]]):
            continue
        near = np.asarray(boxes.iou(found.box[changing, None], found.box[rows])) > _CUT_IOU
        is_cut[rows[near[vanishes[changing]].any(axis=0)]] = True
        crossed = rows[near[appears[changing]].any(axis=0)]
        is_cut[before[crossed][before[crossed] != crossed]] = True
    return is_cut


def _pairs(
    found: Boxes, pieces: _Ends, hidden: _Ends, after: Indices, trace: Any
) -> Int[np.ndarray, "2 pairs"]:
    """Each end with the start that it had, and with the others that come soon and near after it."""
    (ends, starts), (vanishes, appears) = map(np.flatnonzero, pieces), hidden
    time, shot = (np.cumsum(x)[found.frame] for x in (trace.interval, trace.cut))
    x, width = found.steady[:, ::2].mean(axis=1), found.steady[:, 2] - found.steady[:, 0]
    linked = ends[after[ends] != ends]
    pairs = [np.stack([linked, after[linked]])]
    for group in np.split(ends, np.flatnonzero(np.diff(found.frame[ends])) + 1):
        end = group[:, None]
        gap = time[starts] - time[end]
        longest = np.where(vanishes[end] & appears[starts], _MAX_HIDDEN_SECONDS, _MAX_GAP_SECONDS)
        possible = (gap > 0) & (gap <= longest) & (shot[starts] == shot[end])
        possible &= (x[starts] - x[end]) ** 2 < _MAX_DISTANCE**2 * width[starts] * width[end]
        row, column = np.nonzero(possible & (after[end] != starts))
        pairs.append(np.stack([group[row], starts[column]]))
    return np.hstack(pairs)


def _followed(found: Boxes, intervals: np.ndarray, ceiling: float, sign: int) -> End:
    """Each box as the end of its track so far, going forwards, or backwards for a `sign` of -1."""
    steps = intervals if sign > 0 else np.roll(intervals, -1)
    tables = list(found.columns(np.arange(found.track.max() + 1), len(intervals)))

    def of_group(table: np.ndarray) -> End:
        frame, column = np.nonzero(is_taken := table != UNMATCHED)
        given = found.steady[table], found.score[table] * is_taken, steps
        end = follow(*(x[::sign] for x in given), np.float32(ceiling))
        return jax.tree.map(lambda x: np.asarray(x)[::sign][frame, ..., column], end)

    order = np.argsort(np.concatenate([table[table != UNMATCHED] for table in tables]))
    end = jax.tree.map(lambda *groups: np.concatenate(groups)[order].T, *map(of_group, tables))
    by_filter, by_line = (x._replace(velocity=sign * x.velocity) for x in (end.filter, end.line))
    return end._replace(filter=by_filter, line=by_line)


def best_pairs(left: Indices, right: Indices, gain: np.ndarray) -> tuple[Indices, Indices]:
    """The matching of greatest total gain. It is sparse, so memory follows the pairs."""
    from scipy import sparse  # Late: it is slow to import.

    good = gain > 0
    lefts, row = np.unique(left[good], return_inverse=True)
    rights, column = np.unique(right[good], return_inverse=True)
    pairs = sparse.coo_array((gain[good] + 1, (row, column)), (len(lefts), len(rights)))
    # A private column for each row stands for staying unmatched.
    graph = sparse.hstack([pairs, sparse.eye_array(len(lefts))], format="csr")
    row, column = sparse.csgraph.min_weight_full_bipartite_matching(graph, maximize=True)
    return lefts[row[column < len(rights)]], rights[column[column < len(rights)]]
