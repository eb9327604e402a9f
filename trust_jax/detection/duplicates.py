"""Layers that reduce each object to one candidate."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from trust_jax.detection.compose import Layer
from trust_jax.detection.scene import Scene
from trust_jax.filters.arrays import TINY
from trust_jax.filters.assignment import put, take

NMS = Layer("nms", (), lambda spec: (), lambda state, scene: (state, scene.with_candidates()))


def _merge(state: tuple[()], scene: Scene) -> tuple[tuple[()], Scene]:
    """Gives each candidate the weighted mean of the boxes and classes that it suppressed."""
    found = scene.detections
    share = found.scores / take(scene.of_candidates(found.scores), scene.groups, 1)

    def merged(values: Array, weights: Float[Array, " queries"]) -> Array:
        rows = jnp.column_stack([weights[:, None] * values, weights])
        sums = jax.ops.segment_sum(rows, scene.groups, len(scene.candidates))
        return put(values, scene.candidates, sums[:, :-1] / (sums[:, -1:] + TINY))

    # Only a near rival may move a box, but any may speak for another class.
    probs = merged(found.class_probs, share)
    found = found._replace(
        boxes=merged(found.boxes, share**4), class_probs=probs, labels=probs.argmax(axis=-1)
    )
    return state, scene._replace(detections=found)


MERGE_DUPLICATES = Layer("merge", (), lambda spec: (), _merge)
