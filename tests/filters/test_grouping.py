import jax
import jax.numpy as jnp
import numpy as np
from pycocotools import mask

from trust_jax.detection.boxes import iou
from trust_jax.filters.assignment import group_greedily


def test_grouping_by_overlap_is_nms():
    @jax.jit
    def nms(boxes, scores):
        return group_greedily(scores, lambda leader, _: iou(boxes[leader], boxes) > 0.4, 60)

    rng = np.random.default_rng(0)
    for _ in range(20):
        xywh = rng.uniform([0, 0, 20, 20], [60, 60, 50, 50], (60, 4))
        scores = rng.uniform(-0.3, 1, 60).clip(0)
        overlap = mask.iou(xywh, xywh, np.zeros(60))
        kept = []
        for box in np.argsort(-scores)[: np.count_nonzero(scores)]:
            if (overlap[box, kept] <= 0.4).all():
                kept.append(box)

        leaders, groups = nms(np.c_[xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], scores)
        assert leaders.tolist() == kept + [-1] * (60 - len(kept))
        first_suppressor = (overlap[:, kept] > 0.4).argmax(axis=1)
        np.testing.assert_array_equal(groups, np.where(scores > 0, first_suppressor, -1))


def test_items_beyond_the_capacity_join_no_group():
    leaders, groups = group_greedily(jnp.array([0.2, 0.9, 0.5]), lambda _, free: ~free, 2)
    assert leaders.tolist() == [1, 2]
    assert groups.tolist() == [-1, 0, 1]
