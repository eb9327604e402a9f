"""Revisits a window's associations: it cuts tracks where they were in doubt, and rejoins them.

A cut comes at every miss, and wherever an overlapping track appears or vanishes. A filter run
forwards to a piece's end, and one run backwards to another's start, say how well the two fit. One
assignment then joins all the pieces at once.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.plus.matching import MatchModel, logit_change
from trust_jax.detection.plus.scores import class_votes, to_logit
from trust_jax.filters.arrays import TINY
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.filters.multiple_model import MultipleModel, measurement_noise, units
from trust_jax.filters.running import RunningMean

Indices = Int[np.ndarray, " n"]

MODEL = MatchModel(
    error_growth=3.1,
    jitter=0.0078,
    speed_error=0.27,
    drift=0.029,
    first_drift=(0.41, 0.059),
    freedom=5.4,
    bias=8.7,
    each_error=(0.92, 0.82, 0.23, 0.6),
    joint_error=0.41,
    vagueness=0.26,
    overlap=3.4,
    distance=0.56,
    logit_change=0.95,
    other_class=1.6,
)
_ROUNDS = 2
_TRACKS_AT_ONCE = 64
_CUT_IOU = 0.39
_MAX_GAP_SECONDS, _MAX_DISTANCE = 2.2, 8  # The distance is in widths.
_MEAN_SECONDS = 0.67
_DAMPING = np.array([[0.54], [3.6], [3.6], [3.6]])  # Per second of a gap.
_TURN_PENALTY, _TURN_SECONDS = 0.14, 0.031
_GAP_PENALTY, _SHORTNESS_PENALTY, _STRENGTH_WEIGHT = 0.56, 0.75, 1.2
_TRACKER_BONUS = 1.2  # For a link that the tracker made.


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

    def take(self, rows: Any) -> "Boxes":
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


class _Belief(NamedTuple):
    """What a track's boxes on one side of a box, and that box, say of its object."""

    position: Any
    velocity: Any
    error: Any
    logit: Any
    strength: Any
    hits: Any


def relink(found: Boxes, trace: Any, settings: Mapping[str, Any], first_frame: int) -> Indices:
    """Returns each box's track, as the row of its first box. Links before `first_frame` stay."""
    track = np.unique(found.track, return_index=True)[1][found.track]
    peak = found.per_track(np.maximum, found.score)[found.track]
    rows = np.flatnonzero(peak >= settings["confident_score"])  # The rest is clutter.
    believed = found.take(rows)
    for _ in range(_ROUNDS if len(rows) else 0):
        believed = believed._replace(track=np.unique(track[rows], return_inverse=True)[1])
        first = _rejoined(believed, trace, settings["score_ceiling"], first_frame)
        while (first[first] != first).any():
            first = first[first]
        if (track[rows] == rows[first]).all():
            break
        track[rows] = rows[first]
    return track


def _rejoined(found: Boxes, trace: Any, ceiling: float, first_frame: int) -> Indices:
    """Returns the row before each box in its new track, or its own if it is the first."""
    order, own = np.argsort(found.track, kind="stable"), np.arange(len(found.track))
    follows = np.diff(found.track[order]) == 0
    before, after = own.copy(), own.copy()
    before[order[1:][follows]], after[order[:-1][follows]] = order[:-1][follows], order[1:][follows]

    is_cut = _cuts(found, before, after, np.cumsum(trace.observed)[found.frame])
    is_start = (is_cut[before] | (before == own)) & (found.frame >= first_frame)
    is_end = is_cut & ((after == own) | is_start[after])
    end, start = _pairs(found, is_end, is_start, after, trace)
    if (after[end] == start).all():  # The tracker's links have no rival.
        return before

    forward, backward = _beliefs(found, trace.interval, ceiling)
    votes = found.per_track(np.add, class_votes(found.score, found.class_probs))  # type: ignore[arg-type]
    probs = votes / (votes.sum(axis=1, keepdims=True) + TINY)
    same_class = np.einsum("nk,nk->n", probs[found.track[end]], probs[found.track[start]])
    times = np.cumsum(trace.interval)[found.frame]
    gain = _gain(
        _Belief._make(field[..., end] for field in forward),
        _Belief._make(field[..., start] for field in backward),
        times[start] - times[end],
        same_class,
    )
    # The tracker's links give way only to better ones, so a fast or parked object keeps its id.
    kept = np.maximum(gain + _TRACKER_BONUS, 0.01)
    gain = np.where(after[end] == start, kept, gain * (same_class >= 0.3))
    end, start = _best_pairs(end, start, gain)
    before[is_start] = own[is_start]
    before[start] = end
    return before


def _cuts(found: Boxes, before: Indices, after: Indices, seen: Indices) -> Bool[np.ndarray, " n"]:
    """Which boxes end a piece. `seen` counts the frames that the detector saw, up to each box."""
    vanishes, appears = seen[after] != seen + 1, seen[before] != seen - 1
    is_cut = vanishes.copy()
    for rows in np.split(np.arange(len(seen)), np.flatnonzero(np.diff(found.frame)) + 1):
        changing = rows[vanishes[rows] | appears[rows]]
        near = np.asarray(boxes.iou(found.box[changing, None], found.box[rows])) > _CUT_IOU
        is_cut[rows[near[vanishes[changing]].any(axis=0)]] = True
        crossed = rows[near[appears[changing]].any(axis=0)]
        is_cut[before[crossed][before[crossed] != crossed]] = True
    return is_cut


def _pairs(
    found: Boxes, is_end: np.ndarray, is_start: np.ndarray, after: Indices, trace: Any
) -> Int[np.ndarray, "2 pairs"]:
    """Each end with the start that it had, and with the others that come soon and near after it."""
    ends, starts = np.flatnonzero(is_end), np.flatnonzero(is_start)
    time, shot = (np.cumsum(x)[found.frame] for x in (trace.interval, trace.cut))
    x, width = found.steady[:, ::2].mean(axis=1), found.steady[:, 2] - found.steady[:, 0]
    linked = ends[after[ends] != ends]
    pairs = [np.stack([linked, after[linked]])]
    for group in np.split(ends, np.flatnonzero(np.diff(found.frame[ends])) + 1):
        end = group[:, None]
        gap = time[starts] - time[end]
        possible = (gap > 0) & (gap <= _MAX_GAP_SECONDS) & (shot[starts] == shot[end])
        possible &= (x[starts] - x[end]) ** 2 < _MAX_DISTANCE**2 * width[starts] * width[end]
        row, column = np.nonzero(possible & (after[end] != starts))
        pairs.append(np.stack([group[row], starts[column]]))
    return np.hstack(pairs)


def _beliefs(found: Boxes, intervals: np.ndarray, ceiling: float) -> tuple[_Belief, _Belief]:
    """Filters every track forwards and backwards. The last axis of each field runs over boxes."""
    sides: tuple[list, list] = [], []
    tables = list(found.columns(np.arange(found.track.max() + 1), len(intervals)))
    for table in tables:
        given = found.steady[table], np.where(table != UNMATCHED, found.score[table], 0)
        for side, sign in zip(sides, (1, -1), strict=True):
            steps = intervals if sign > 0 else np.roll(intervals, -1)
            belief = _filter(*(x[::sign] for x in (*given, steps)), np.float32(ceiling))
            frame, column = np.nonzero(table != UNMATCHED)
            side.append([np.asarray(x)[::sign][frame, ..., column].T for x in belief])
    order = np.argsort(np.concatenate([table[table != UNMATCHED] for table in tables]))
    forward, backward = (
        _Belief._make(np.concatenate(x, axis=-1)[..., order] for x in zip(*side, strict=True))
        for side in sides
    )
    return forward, backward._replace(velocity=-backward.velocity)


@jax.jit
def _filter(
    given: Float[Array, "frames tracks 4"],
    scores: Float[Array, "frames tracks"],
    intervals: Float[Array, " frames"],
    ceiling: Float[Array, ""],
) -> _Belief:
    def step(carry: tuple, frame: tuple) -> tuple[tuple, _Belief]:
        (motion, means), (measured, score, hits, seconds) = carry, frame
        strength, born = jnp.minimum(score / ceiling, 1), (hits == 1) & (score > 0)
        noise = measurement_noise(strength, means.mean[1])
        motion = motion.predict(seconds).update(measured, noise, strength, born, seconds)
        kept = jnp.exp(-seconds / _MEAN_SECONDS)
        means = means.add(jnp.stack([to_logit(score), strength]), score > 0, kept)
        logit, usual = means.mean
        belief = _Belief(motion.position, motion.velocity, motion.error, logit, usual, hits)
        return (motion, means), belief

    tracks = scores.shape[1]
    start = MultipleModel.start(tracks), RunningMean(jnp.zeros((2, tracks)), jnp.zeros(tracks))
    frames = boxes.to_coordinates(given), scores, jnp.cumsum(scores > 0, axis=0), intervals
    return jax.lax.scan(step, start, frames)[1]


def _gain(end: _Belief, start: _Belief, gap: np.ndarray, same_class: np.ndarray) -> np.ndarray:
    """Compares two pieces halfway through the `gap` between them."""
    unit, travel = units((end.position + start.position) / 2), gap / 2 / (1 + _DAMPING * gap)
    ahead, behind = end.position + travel * end.velocity, start.position - travel * start.velocity
    variance = sum(
        MODEL.variance(side.error, side.velocity / unit, side.hits, gap, gap)
        for side in (end, start)
    )
    overlap = boxes.iou(boxes.from_coordinates(ahead), boxes.from_coordinates(behind))
    squares, change = ((ahead - behind) / unit) ** 2, logit_change(end.logit, start.logit)
    turn = ((end.velocity - start.velocity) / unit * _TURN_SECONDS) ** 2 / variance
    return (
        MODEL.gain(squares, variance, overlap, change, same_class)
        - _TURN_PENALTY * np.log1p(turn[:2]).sum(axis=0)
        - _GAP_PENALTY * np.log1p(10 * gap)
        + _SHORTNESS_PENALTY * np.log(np.minimum(end.hits, start.hits).clip(max=10) / 10)
        + _STRENGTH_WEIGHT * np.log(end.strength * start.strength + TINY)
    )


def _best_pairs(left: Indices, right: Indices, gain: np.ndarray) -> tuple[Indices, Indices]:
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
