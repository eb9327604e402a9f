"""Layers that follow the paper's tracker, and change what is output for its tracks."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from trust_jax.detection.info import Tracks, with_track_rows
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.slots import SlotSettings
from trust_jax.filters.arrays import select
from trust_jax.filters.assignment import put, take
from trust_jax.types import Detections, DetectorSpec

_SCORE_WINDOW = 5
_BONUS_HITS = 3

_Recent = Float[Array, "tracks window"]


def _no_scores(spec: DetectorSpec, settings: SlotSettings) -> _Recent:
    return jnp.zeros((settings.max_tracks, _SCORE_WINDOW))


def _rescore(recent: _Recent, found: Detections, context: Context) -> tuple[_Recent, Detections]:
    tracks = context[Tracks]
    scores = take(found.scores, tracks.trace.queries)
    earlier = jnp.where(tracks.born[:, None], 0, recent[:, 1:])
    recent = select(tracks.seen, jnp.column_stack([earlier, scores]), recent)
    mean = recent.sum(axis=1) / jnp.clip(tracks.hits, 1, _SCORE_WINDOW)
    tracked = jnp.minimum(0.7 * scores + 0.3 * mean + 0.1 * (tracks.hits >= _BONUS_HITS), 1)
    return recent, found._replace(scores=put(found.scores - 0.05, tracks.trace.queries, tracked))


PAPER_RESCORING = Layer("paper_rescoring", _rescore, _no_scores, SlotSettings, needs=(Tracks,))
"""The authors' rescoring, which their figures depend on and their paper leaves out."""


class LastSeen(NamedTuple):
    """Each track's output in the latest observed frame; the score is 0 if it had none."""

    scores: Float[Array, " tracks"]
    class_probs: Float[Array, "tracks classes"]


def _nothing_seen(spec: DetectorSpec, settings: SlotSettings) -> LastSeen:
    probs = jnp.zeros((settings.max_tracks, spec.num_classes))
    return LastSeen(probs[:, 0], probs)


def _fill(last: LastSeen, found: Detections, context: Context) -> tuple[LastSeen, Detections]:
    tracks, clock = context[Tracks], context.clock
    queries = tracks.trace.queries
    now = LastSeen(take(found.scores, queries), take(found.class_probs, queries))
    last = select(clock.observed, now, last)
    shown = ~clock.observed & ~clock.is_stale(context.settings.track_seconds)
    rows = tracks.predicted_rows(shown * last.scores, last.class_probs, tracks.trace.keys)
    return last, with_track_rows(found, rows)


FILL_SKIPPED = Layer("fill_skipped", _fill, _nothing_seen, SlotSettings, needs=(Tracks,))
"""Outputs the tracks' predicted boxes in frames that the detector skipped."""
