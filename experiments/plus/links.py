"""Fits the odds of offline links by maximum likelihood, on pieces of track whose objects are known.

Half of the videos hold thousands of links, but too few whole tracks for HOTA to steer so many
constants.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

from experiments.plus.constants import Fit
from experiments.plus.stages import Sets
from experiments.plus.trials import Trial
from trust_jax import run, smooth
from trust_jax.data.labels.table import Role
from trust_jax.detection import boxes
from trust_jax.detection.offline import linking, window
from trust_jax.detection.offline.link_model import Gaps, LinkModel

_WEIGHTS = {"MOT17": 1, "DanceTrack": 1, "KITTI": 2, "Clips": 0.5}  # KITTI has few links.
_RIVALS = 4  # For each end and each start. Nearly all other pairs are hopeless.
_VOTERS, _MIN_KNOWN = 8, 0.3  # The boxes at a piece's end that name its object, if it has one.
_LONG_PIECE = 30  # In boxes. A wrong link costs more as its pieces grow, up to this.
_WRONG_LABELS, _PRIOR_WEIGHT = 0.003, 1e-4


class Side(NamedTuple):
    """For each pair, the choice that its end, or its start, has among its pairs and no link."""

    chooser: Any
    is_right: Any
    may_stay_alone: Any
    weight: Any


def _objects(video: Trial, found: linking.Boxes, first_frame: int) -> np.ndarray:
    """The labelled object of each box, or -1."""
    labels, objects = video.labels, np.full(len(found.frame), -1)
    identity = np.unique(labels.track_id, return_inverse=True)[1]
    for frame in np.unique(found.frame):
        own = np.flatnonzero(found.frame == frame)
        true = np.flatnonzero((labels.frame == frame + first_frame) & (labels.role == Role.OBJECT))
        overlap = np.asarray(boxes.iou(found.box[own, None], labels.box[true]))
        pair = scipy.optimize.linear_sum_assignment(overlap * (overlap > 0.5), maximize=True)
        row, column = (x[overlap[pair] > 0.5] for x in pair)
        objects[own[row]] = identity[true[column]]
    return objects


def _piece_ends(before: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """For each box, its piece's last object and first object, or -1, and its piece's length."""
    piece, result = linking.joined(before, None, linking.FITTED), np.full((3, len(before)), -1)
    for first in np.unique(piece):
        known = objects[rows := piece == first][objects[rows] >= 0]
        result[2, rows] = rows.sum()
        if len(known) >= _MIN_KNOWN * rows.sum():
            result[:2, rows] = [[np.bincount(x[:_VOTERS]).argmax()] for x in (known[::-1], known)]
    return result


def _windows(video: Trial, fit: Fit) -> list[tuple[linking.Pairs, np.ndarray]]:
    """The pairs that `smooth` first meets in each window, with `_piece_ends`."""
    seen, starts = [], iter(range(-window.PAST, len(video.recording), window.BLOCK))

    def noting_pairs(found: linking.Boxes, trace: Any, settings: Any, first: int) -> np.ndarray:
        (rows, kept), start = linking.believed(found, settings), next(starts)
        before, pairs = linking.cut(kept, trace, settings, first) if len(rows) else (rows, None)
        if pairs:
            seen.append((pairs, _piece_ends(before, _objects(video, kept, start))))
        return np.unique(found.track, return_index=True)[1][found.track]

    with mock.patch.object(window, "relink", noting_pairs):
        smooth(run(fit.adapter(), video.recording)[1])
    return seen


def _examples(fit: Fit, sets: Sets) -> Iterator[tuple[Gaps, Side, Side]]:
    boxes_so_far = 0
    for name, set_weight in _WEIGHTS.items():
        for pairs, (tail, head, length) in (x for v in sets[name] for x in _windows(v, fit)):
            odds, ends = fit.links.model.log_odds(pairs.gaps), (pairs.end, pairs.start)
            objects = tail[pairs.end], head[pairs.start]
            is_same = (objects[0] == objects[1]) & (objects[0] >= 0)
            # Of an object's later pieces, only the next needs a link.
            true = linking.best_pairs(*ends, is_same / (0.01 + pairs.gaps.seconds))
            kept = pairs.may_return | np.isin(
                ends[0] * len(tail) + ends[1], np.dot([len(tail), 1], true)
            )
            sides = []
            for own, linked, known, other in zip(ends, true, objects, objects[::-1], strict=True):
                order = np.lexsort((-odds, own))
                kept[order] |= (
                    np.arange(len(own)) - np.searchsorted(own[order], own[order]) < _RIVALS
                )
                is_alone = ~np.isin(own, linked)
                weight = set_weight * (known >= 0) * np.minimum(length[own], _LONG_PIECE)
                is_right = is_same | (is_alone & (other < 0))
                sides.append(Side(own + boxes_so_far, is_right, is_alone, weight))
            rows = np.flatnonzero(
                (kept & (pairs.same_class >= linking._SAME_CLASS)) | pairs.is_linked
            )
            yield jax.tree.map(lambda x, rows=rows: x[..., rows], (pairs.gaps, *sides))
            boxes_so_far += len(tail)


def _total(values: jax.Array, side: Side) -> jax.Array:
    """For each pair, the sum over all the pairs of its chooser."""
    return jax.ops.segment_sum(values, side.chooser, len(values))[side.chooser]


def loss(model: LinkModel, gaps: Gaps, ends: Side, starts: Side) -> jax.Array:
    """The mean negative log-probability of a right choice, with each piece linked at most once.

    The probabilities come from belief propagation (Williams and Lau, 2014).
    """
    odds = jnp.exp(model.log_odds(gaps).clip(-30, 14))
    for_end = odds
    for _ in range(4):
        for_start = odds / (1 + jnp.maximum(_total(for_end, ends) - for_end, 0))
        for_end = odds / (1 + jnp.maximum(_total(for_start, starts) - for_start, 0))

    def surprise(own: jax.Array, side: Side) -> jax.Array:
        right = (_total(own * side.is_right, side) + side.may_stay_alone) / (1 + _total(own, side))
        weights = side.weight / _total(jnp.ones_like(own), side)
        return -jnp.average(jnp.log(right + _WRONG_LABELS), weights=weights)

    return (surprise(for_end, ends) + surprise(for_start, starts)) / 2


def fitted(fit: Fit, sets: Sets) -> Fit:
    """Runs L-BFGS on the logarithms of the model's constants, which are all positive."""
    gaps, *sides = jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *_examples(fit, sets))
    sides = [x._replace(chooser=np.unique(x.chooser, return_inverse=True)[1]) for x in sides]
    start, unravel = ravel_pytree(jax.tree.map(np.log, fit.links.model))

    @jax.jit
    @jax.value_and_grad
    def objective(logs: jax.Array, *examples: Any) -> jax.Array:
        prior = _PRIOR_WEIGHT * jnp.sum((logs - start) ** 2)
        return loss(unravel(jnp.exp(logs)), *examples) + prior

    examples = jax.device_put((gaps, *sides))
    best = scipy.optimize.minimize(objective, start, examples, method="L-BFGS-B", jac=True).x
    model = jax.tree.map(float, unravel(jnp.exp(best)))
    return fit._replace(links=fit.links._replace(model=model))
