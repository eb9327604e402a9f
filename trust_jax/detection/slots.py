"""Fixed-capacity track slots: identities, births and deaths."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from trust_jax.detection.scene import Matches, Scene
from trust_jax.filters.arrays import Tree
from trust_jax.filters.assignment import UNMATCHED, invert, pair_in_order, put, take
from trust_jax.settings import Settings, number, size
from trust_jax.types import Trace

_BLOCK = 8


class SlotSettings(Settings):
    max_tracks: int = size(100, within=(1, 4096))
    track_seconds: float = number(1.0, within=(0, 1e3), search=(0.3, 3))  # Survived without a box.


class Slots(NamedTuple):
    keys: Int[Array, " tracks"]  # UNMATCHED marks a free slot.
    hits: Int[Array, " tracks"]
    idle: Float[Array, " tracks"]  # Seconds for which the detector has missed the track.
    next_key: Int[Array, ""]

    @classmethod
    def start(cls, settings: SlotSettings) -> "Slots":
        ids = jnp.full(settings.max_tracks, UNMATCHED)
        return cls(ids, jnp.zeros_like(ids), jnp.zeros(ids.shape), jnp.zeros((), jnp.int32))

    @property
    def live(self) -> Bool[Array, " tracks"]:
        return self.keys != UNMATCHED

    def without(self, ended: Bool[Array, " tracks"]) -> "Slots":
        return self._replace(keys=jnp.where(ended, UNMATCHED, self.keys))

    def without_expired(self, seconds: Float[ArrayLike, "#tracks"], scene: Scene) -> "Slots":
        overdue = self.idle + scene.clock.interval > seconds * (1 + 1e-3)
        return self.without(scene.frame.observed & overdue)

    def admit(
        self, scene: Scene, matched: Int[Array, " tracks"], may_start: Bool[Array, " candidates"]
    ) -> tuple["Slots", Scene]:
        """Counts hits and misses, and starts a track for each unmatched candidate that may.

        Returns the new slots, and the scene with its `matches` and track ids filled in.
        """
        newcomers = may_start & (invert(matched, len(may_start)) == UNMATCHED)
        births = pair_in_order(~self.live, newcomers)
        born = births != UNMATCHED
        candidate = jnp.where(born, births, matched)
        seen = candidate != UNMATCHED
        slots = Slots(
            keys=jnp.where(born, self.next_key + jnp.cumsum(born) - 1, self.keys),
            hits=jnp.where(self.live, self.hits, 0) + seen,
            idle=jnp.where(seen | ~self.live, 0, self.idle + scene.clock.observed_interval),
            next_key=self.next_key + born.sum(),
        )
        found, queries = scene.detections, take(scene.candidates, candidate, UNMATCHED)
        trace = Trace(
            keys=slots.keys,
            queries=queries,
            boxes=take(found.boxes, queries),
            scores=take(found.scores, queries),
            class_probs=take(found.class_probs, queries),
            camera_shift=jnp.zeros(2),
            cut=jnp.array(False),
            image_size=scene.frame.image_size,
            interval=scene.clock.interval,
            observed=scene.frame.observed,
            min_score=jnp.asarray(scene.settings.min_score),
            duplicate_weight=jnp.asarray(scene.settings.duplicate_weight),
            runner_up_weight=jnp.ones(()),
        )
        overflow = newcomers.sum() > born.sum()
        return slots, scene._replace(
            detections=found._replace(track_ids=put(found.track_ids, queries, slots.keys)),
            matches=Matches(candidate, born, slots.hits, slots.idle, trace),
            health=scene.health._replace(tracks_full=scene.health.tracks_full + overflow),
        )


def update_marked(
    marked: Bool[Array, " tracks"], update: Callable[..., Tree], rows: Tree, *arguments: Array
) -> Tree:
    """Equals `select(marked, vmap(update)(rows, *arguments), rows)`, but skips unmarked slots.

    Most slots are empty, and TrackSTAD's EM is the dearest part of a step.
    """
    capacity = -(-len(marked) // _BLOCK) * _BLOCK
    blocks = pair_in_order(jnp.ones(capacity, bool), marked).reshape(-1, _BLOCK)

    def update_block(block: Int[Array, ""], rows: Tree) -> Tree:
        slots = blocks[block]
        updated = jax.vmap(update)(*jax.tree.map(lambda leaf: leaf[slots], (rows, *arguments)))
        return jax.tree.map(lambda leaf, new: put(leaf, slots, new), rows, updated)

    return jax.lax.fori_loop(0, _most_in_batch(-(-marked.sum() // _BLOCK)), update_block, rows)


@jax.custom_batching.custom_vmap
def _most_in_batch(count: Int[Array, ""]) -> Int[Array, ""]:
    """Under `vmap`, one trip count for all: a batched one would copy the whole carry each round."""
    return count


@_most_in_batch.def_vmap
def _(size: int, batched: list[bool], counts: Int[Array, " batch"]) -> tuple[Array, bool]:
    return _most_in_batch(counts.max()), False
