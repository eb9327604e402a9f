"""Non-maximum suppression: the layers that reduce each object to one candidate."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from trust_jax.detection import boxes
from trust_jax.detection.info import Candidates, Tracks
from trust_jax.detection.layer import CommonSettings, Context, Layer
from trust_jax.detection.plus.scores import CeilingSettings, sure_score
from trust_jax.filters.arrays import TINY, sum_by, to_simplex
from trust_jax.filters.assignment import UNMATCHED, group_greedily, put, take
from trust_jax.types import Detections

_SURE_IOU, _SURE_IOU_ACROSS_CLASSES = 0.7, 0.8


def suppress(found: Detections, settings: CommonSettings, sure: Array | None = None) -> Candidates:
    """Runs greedy NMS, whatever the boxes' classes. `sure` boxes need more overlap to go."""

    def duplicates(leader: Array, _: Array) -> Array:
        limit: Any = settings.nms_iou
        if sure is not None:
            same_class = found.labels == found.labels[leader]
            limit = jnp.maximum(
                limit, sure * jnp.where(same_class, _SURE_IOU, _SURE_IOU_ACROSS_CLASSES)
            )
        return boxes.iou(found.boxes[leader], found.boxes) > limit

    leaders, groups = group_greedily(found.scores, duplicates, settings.max_candidates)
    left_over = (groups == UNMATCHED) & (found.scores > 0)
    overflow = jnp.any(left_over & (found.scores >= settings.confident_score))
    return Candidates(leaders, groups, overflow)


def _nms(state: tuple, found: Detections, context: Context) -> tuple[tuple, Detections, Candidates]:
    return state, found, suppress(found, context.settings)


def _lenient_nms(
    state: tuple, found: Detections, context: Context[CeilingSettings]
) -> tuple[tuple, Detections, Candidates]:
    settings = context.settings
    sure = found.scores >= sure_score(settings.confident_score, settings.score_ceiling)
    return state, found, suppress(found, settings, sure)


def _merge(state: tuple, found: Detections, context: Context) -> tuple[tuple, Detections]:
    candidates = context[Candidates]
    # Each box's score as a share of its candidate's, which an earlier layer may have dropped.
    leading = take(candidates.take(found.scores), candidates.groups)
    share = jnp.where(leading > 0, found.scores / leading, 0)
    groups = candidates.groups, len(candidates.queries)

    # The mean box, weighted by share^4, so that only a box of nearly the same score moves it.
    weighted = share[:, None] ** 4 * jnp.column_stack([found.boxes, jnp.ones_like(share)])
    sums = sum_by(weighted, *groups)
    merged = put(found.boxes, candidates.queries, sums[:, :4] / (sums[:, 4:] + TINY))
    # A maximum for each class, not a sum, so that many weak boxes cannot outvote a strong one.
    best = jax.ops.segment_max(share[:, None] * found.class_probs, *groups)
    probs = put(found.class_probs, candidates.queries, to_simplex(jnp.maximum(best, 0)))
    return state, found._replace(boxes=merged, class_probs=probs, labels=probs.argmax(axis=-1))


NMS = Layer("nms", _nms, provides=(Candidates,))
"""Finds the candidates. In the output, a suppressed box keeps `duplicate_weight` of its score."""

LENIENT_NMS = Layer("nms", _lenient_nms, settings=CeilingSettings, provides=(Candidates,))
"""NMS that keeps two overlapping objects apart, such as rider and mount, if both are sure."""

MERGE_DUPLICATES = Layer("merge", _merge, needs=(Candidates,), before=(Tracks,))
"""Averages each candidate's box and class probabilities with those of the boxes it suppressed."""
