"""The bookkeeping that all trackers share: a fixed number of slots, with births and deaths."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from trust_jax.detection.info import Candidates, Tracks
from trust_jax.detection.layer import CommonSettings, Context
from trust_jax.filters.assignment import UNMATCHED, invert, pair_in_order, put, take
from trust_jax.settings import number, size
from trust_jax.types import Detections, Trace

_EMPTY_ROW = Detections(0, 0, 0, 0, UNMATCHED, UNMATCHED, False)  # type: ignore[arg-type]
_TRACED = (
    *("min_score", "duplicate_weight", "confident_score", "score_ceiling", "id_score"),
    *("history_seconds", "class_seconds", "disagreement_penalty", "idle_penalty"),
)


def traced_settings(settings: Any) -> dict[str, Any]:
    """Returns those of a method's settings that offline smoothing reads."""
    return {name: getattr(settings, name) for name in _TRACED if hasattr(settings, name)}


class SlotSettings(CommonSettings):
    max_tracks: int = size(100, within=(1, 4096))
    track_seconds: float = number(1.0, within=(0, 1e3), search=(0.3, 3))  # Life without a box.


class Slots(NamedTuple):
    """Which track each slot holds."""

    keys: Int[Array, " tracks"]  # Tracks are numbered in order of birth; UNMATCHED when free.
    hits: Int[Array, " tracks"]
    idle: Float[Array, " tracks"]  # Seconds for which the detector has missed the track.
    next_key: Int[Array, ""]

    @classmethod
    def start(cls, settings: SlotSettings) -> Slots:
        keys = jnp.full(settings.max_tracks, UNMATCHED)
        return cls(keys, jnp.zeros_like(keys), jnp.zeros(keys.shape), jnp.zeros((), jnp.int32))

    @property
    def live(self) -> Bool[Array, " tracks"]:
        return self.keys != UNMATCHED

    def without(self, ended: Bool[Array, " tracks"]) -> Slots:
        return self._replace(keys=jnp.where(ended, UNMATCHED, self.keys))

    def without_expired(self, seconds: Float[ArrayLike, "#tracks"], context: Context) -> Slots:
        overdue = self.idle + context.clock.interval > seconds * (1 + 1e-3)  # Allows for rounding.
        return self.without(context.frame.observed & overdue)

    def update(
        self,
        found: Detections,
        context: Context,
        matched: Int[Array, " tracks"],
        may_start: Bool[Array, " candidates"],
    ) -> tuple[Slots, Detections, Tracks]:
        """Counts hits and misses, and starts a track for each unmatched candidate that may.

        Returns the new slots, the detections with track ids and an empty row per slot, and
        `Tracks` whose boxes are still the detector's.
        """
        settings, clock = context.settings, context.clock
        newcomers = may_start & (invert(matched, len(may_start)) == UNMATCHED)
        births = pair_in_order(~self.live, newcomers)
        born = births != UNMATCHED
        candidates = jnp.where(born, births, matched)
        seen = candidates != UNMATCHED
        slots = Slots(
            keys=jnp.where(born, self.next_key + jnp.cumsum(born) - 1, self.keys),
            hits=jnp.where(self.live, self.hits, 0) + seen,
            idle=jnp.where(seen | ~self.live, 0, self.idle + clock.observed_interval),
            next_key=self.next_key + born.sum(),
        )
        queries = take(context[Candidates].queries, candidates, UNMATCHED)
        trace = Trace(
            keys=slots.keys,
            queries=queries,
            boxes=take(found.boxes, queries),
            scores=take(found.scores, queries),
            class_probs=take(found.class_probs, queries),
            camera_zoom=jnp.zeros(2),
            camera_shift=jnp.zeros(2),
            cut=jnp.array(False),
            image_size=context.frame.image_size,
            interval=clock.interval,
            observed=clock.observed,
            settings=traced_settings(settings),
        )
        overflow = newcomers.sum() > born.sum()
        tracks = Tracks(trace, candidates, born, slots.hits, slots.idle, trace.boxes, overflow)

        def extended(rows: Array, empty: Any) -> Array:
            padding = [(0, len(born))] + [(0, 0)] * (rows.ndim - 1)
            return jnp.pad(rows, padding, constant_values=empty)

        found = found._replace(track_ids=put(found.track_ids, queries, slots.keys))
        return slots, jax.tree.map(extended, found, _EMPTY_ROW), tracks
