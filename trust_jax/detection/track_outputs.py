"""Layers that follow the tracks and change what is output for them."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from trust_jax.detection.compose import Layer
from trust_jax.detection.scene import Scene
from trust_jax.detection.slots import SlotSettings
from trust_jax.filters.arrays import select
from trust_jax.filters.assignment import UNMATCHED, put, take
from trust_jax.types import DetectorSpec

_SCORE_WINDOW = 5
_BONUS_HITS = 3


def _no_scores(spec: DetectorSpec, slots: SlotSettings) -> Float[Array, "tracks window"]:
    return jnp.zeros((slots.max_tracks, _SCORE_WINDOW))


def _rescore(
    recent: Float[Array, "tracks window"], scene: Scene, _: SlotSettings
) -> tuple[Float[Array, "tracks window"], Scene]:
    """The authors' rescoring, which their figures depend on and their paper leaves out."""
    assert scene.matches is not None
    found, queries, hits = scene.detections, scene.matched_queries, scene.matches.hits
    scores = take(found.scores, queries)
    earlier = jnp.where(scene.matches.born[:, None], 0, recent[:, 1:])
    recent = select(queries != UNMATCHED, jnp.column_stack([earlier, scores]), recent)
    mean = recent.sum(axis=1) / jnp.clip(hits, 1, _SCORE_WINDOW)
    tracked = jnp.minimum(0.7 * scores + 0.3 * mean + 0.1 * (hits >= _BONUS_HITS), 1)
    rescored = put(found.scores - 0.05, queries, tracked)
    return recent, scene._replace(detections=found._replace(scores=rescored))


AUTHORS_RESCORING = Layer("paper_rescoring", (SlotSettings,), _no_scores, _rescore)


class LastSeen(NamedTuple):
    """Each track's output in the latest observed frame; the score is 0 if it had none."""

    scores: Float[Array, " tracks"]
    class_probs: Float[Array, "tracks classes"]


def _nothing_seen(spec: DetectorSpec, slots: SlotSettings) -> LastSeen:
    return LastSeen(jnp.zeros(slots.max_tracks), jnp.zeros((slots.max_tracks, spec.num_classes)))


def _fill_skipped(last: LastSeen, scene: Scene, settings: SlotSettings) -> tuple[LastSeen, Scene]:
    """Outputs the predicted boxes in frames that the detector skipped."""
    assert scene.matches is not None
    found, queries = scene.detections, scene.matched_queries
    now = LastSeen(take(found.scores, queries), take(found.class_probs, queries))
    last = select(scene.frame.observed, now, last)
    shown = ~scene.frame.observed & ~scene.clock.is_stale(settings.track_seconds)
    rows = scene.coasting(shown * last.scores, last.class_probs, scene.matches.trace.keys)
    return last, scene.with_rows(rows)


FILL_SKIPPED = Layer("fill_skipped", (SlotSettings,), _nothing_seen, _fill_skipped)
