"""Layers that reduce each object to one candidate."""

import jax
import jax.numpy as jnp

from trust_jax.detection.compose import Layer
from trust_jax.detection.scene import Scene
from trust_jax.filters.arrays import TINY, to_simplex
from trust_jax.filters.assignment import put, take

NMS = Layer("nms", (), lambda spec: (), lambda state, scene: (state, scene.with_candidates()))


def _merge(state: tuple[()], scene: Scene) -> tuple[tuple[()], Scene]:
    """Gives each candidate the evidence of the boxes that it suppressed."""
    found = scene.detections
    share = found.scores / take(scene.of_candidates(found.scores), scene.groups, 1)
    groups = scene.groups, len(scene.candidates)

    # Only a near rival may move a box.
    weighted = share[:, None] ** 4 * jnp.column_stack([found.boxes, jnp.ones_like(share)])
    sums = jax.ops.segment_sum(weighted, *groups)
    merged = put(found.boxes, scene.candidates, sums[:, :4] / (sums[:, 4:] + TINY))
    # Each class has its best box speak for it, so that many weak boxes cannot outvote a strong one.
    best = jax.ops.segment_max(share[:, None] * found.class_probs, *groups)
    probs = put(found.class_probs, scene.candidates, to_simplex(jnp.maximum(best, 0)))
    found = found._replace(boxes=merged, class_probs=probs, labels=probs.argmax(axis=-1))
    return state, scene._replace(detections=found)


MERGE_DUPLICATES = Layer("merge", (), lambda spec: (), _merge)
