"""The global cache: BCA+ (sections 4.3 and B.3), and Enhanced BCA+ with a lifecycle (4.7)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.compose import Layer
from trust_jax.detection.hybrid import HybridSettings, hybrid, hybrid_dim
from trust_jax.detection.scene import Scene, Seeds
from trust_jax.filters.arrays import einsum, select, to_simplex, to_sphere
from trust_jax.filters.assignment import UNMATCHED, pair_in_order
from trust_jax.filters.fusion import FusionSettings, fuse
from trust_jax.filters.grouping import group_greedily
from trust_jax.settings import Settings, number, size
from trust_jax.types import DetectorSpec

MAX_CLUSTER_SIZE = 50
CONFIRMING_HITS = 3


class CacheSettings(Settings):
    cache_size: int = size(25, within=(1, 4096))  # M_max
    cache_score: float = number(search=(0.2, 0.95))  # tau_1
    match_similarity: float = number(0.9, search=(0.6, 0.98))  # tau_2
    cluster_similarity: float = number(0.8, search=(0.6, 0.98))  # tau_2^init
    vote_similarity: float = number(0.9, within=(-1, 1), search=(0, 0.95))
    scale_weight: float = number(0.1, search=(0, 0.5))  # omega_s
    cache_sharpness: float = number(10.0, within=(0, 1e4), search=(2, 100))  # tau_logit


class LifecycleSettings(Settings):
    entry_seconds: float = number(3.0, within=(0, 1e9), search=(0.5, 30))  # age_max


class Entries(NamedTuple):
    """What the cache stores, and what a box brings to it."""

    features: Float[Array, "n dim"]  # F
    scales: Float[Array, "n 2"]  # B
    probs: Float[Array, "n classes"]  # P^cls


class Cache(NamedTuple):
    entries: Entries
    counts: Float[Array, " entries"]  # 0 marks a free slot.
    age: Float[Array, " entries"]
    idle: Float[Array, " entries"]


def similarity(settings: CacheSettings, a: Entries, b: Entries) -> Float[Array, "a b"]:
    by_feature = einsum("ad,bd->ab", a.features, b.features)
    by_scale = 1 - jnp.linalg.norm(a.scales[:, None] - b.scales, axis=-1) / math.sqrt(2)
    return by_feature + settings.scale_weight * (by_scale - by_feature)


def _init(spec: DetectorSpec, settings: CacheSettings, *_: Settings) -> Cache:
    widths = (hybrid_dim(spec), 2, spec.num_classes)
    zeros = jnp.zeros(settings.cache_size)
    entries = Entries._make(jnp.zeros((settings.cache_size, width)) for width in widths)
    return Cache(entries, zeros, zeros, zeros)


def _step(
    cache: Cache,
    scene: Scene,
    settings: CacheSettings,
    hybrid_settings: HybridSettings,
    fusion: FusionSettings,
) -> tuple[Cache, Scene]:
    frame = scene.frame
    queries = Entries(
        hybrid(hybrid_settings, frame.features, frame.class_probs),
        boxes.sizes(frame.boxes) / frame.image_size,
        frame.class_probs,
    )
    filled = cache.counts > 0
    similarities = similarity(settings, queries, cache.entries)
    closeness = similarities.max(axis=-1, where=filled, initial=-jnp.inf)

    # A softmax must choose some entry, so the cache abstains on a box that resembles none.
    weights = jax.nn.softmax(settings.cache_sharpness * similarities, where=filled)
    fused = fuse(fusion, frame.class_probs, einsum("qm,mc->qc", weights, cache.entries.probs))
    votes = closeness >= settings.vote_similarity
    scene = scene.with_probs(select(votes, fused, frame.class_probs)).with_candidates()

    found = jax.tree.map(scene.of_candidates, queries)
    nearest = jnp.argmax(jnp.where(filled, scene.of_candidates(similarities), -jnp.inf), axis=-1)
    known = scene.of_candidates(closeness) >= settings.match_similarity
    seeds = select(
        known,
        Seeds(cache.entries.features[nearest], cache.entries.probs[nearest]),
        Seeds(found.features, found.probs),
    )

    confident = scene.confident_candidates(settings.cache_score)
    new_slots = _new_slots(settings, found, confident & ~known, filled)
    # Without room for a new entry, a box updates its nearest one.
    fallback = jnp.where(confident & filled.any(), nearest, UNMATCHED)
    slots = jnp.where(new_slots == UNMATCHED, fallback, new_slots)
    return _absorb(cache, found, slots), scene._replace(seeds=seeds)


def _new_slots(
    settings: CacheSettings,
    found: Entries,
    novel: Bool[Array, " candidates"],
    filled: Bool[Array, " entries"],
) -> Int[Array, " candidates"]:
    """Gives each novel box a free slot. In an empty cache, alike boxes of a class share one."""
    labels = jnp.argmax(found.probs, axis=-1)

    def joins(leader: Int[Array, ""], free: Bool[Array, " candidates"]) -> Array:
        first = jax.tree.map(lambda rows: rows[leader, None], found)
        alike = similarity(settings, found, first)[:, 0] > settings.cluster_similarity
        wanted = free & alike & (labels == labels[leader])
        return wanted & (jnp.cumsum(wanted) <= MAX_CLUSTER_SIZE)

    # The candidates are sorted, so equal priorities keep the best first.
    clusters = group_greedily(jnp.float32(novel & ~filled.any()), joins, settings.cache_size)
    return jnp.where(filled.any(), pair_in_order(novel, ~filled), clusters.group_of)


def _absorb(cache: Cache, found: Entries, slots: Int[Array, " candidates"]) -> Cache:
    """Count-based running means, over all of a frame's boxes at once."""
    membership = jax.nn.one_hot(slots, len(cache.counts))
    added = membership.sum(axis=0)
    counts = cache.counts + added
    features, scales, probs = jax.tree.map(
        lambda old, new: cache.counts[:, None] * old + einsum("km,kd->md", membership, new),
        cache.entries,
        found,
    )
    means = Entries(
        to_sphere(features), scales / jnp.maximum(counts, 1)[:, None], to_simplex(probs)
    )
    return Cache(means, counts, cache.age, jnp.where(added > 0, 0, cache.idle))


def _step_with_lifecycle(
    cache: Cache,
    scene: Scene,
    settings: CacheSettings,
    hybrid_settings: HybridSettings,
    fusion: FusionSettings,
    lifecycle: LifecycleSettings,
) -> tuple[Cache, Scene]:
    passed = jnp.where(cache.counts > 0, scene.clock.interval, 0)
    cache = cache._replace(age=cache.age + passed, idle=cache.idle + passed)
    cache, scene = _step(cache, scene, settings, hybrid_settings, fusion)
    unconfirmed = (cache.counts < CONFIRMING_HITS) & (cache.age > lifecycle.entry_seconds / 2)
    stale = scene.frame.observed & (unconfirmed | (cache.idle > lifecycle.entry_seconds))
    return select(stale, jax.tree.map(jnp.zeros_like, cache), cache), scene


BCA_PLUS = Layer(
    "cache", (CacheSettings, HybridSettings, FusionSettings), _init, _step, needs_features=True
)
ENHANCED_BCA_PLUS = BCA_PLUS._replace(
    settings=(*BCA_PLUS.settings, LifecycleSettings), step=_step_with_lifecycle
)
