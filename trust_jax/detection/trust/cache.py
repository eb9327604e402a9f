"""The global cache: BCA+ (sections 4.3 and B.3), and Enhanced BCA+ with a lifecycle (4.7)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.info import Candidates
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.nms import suppress
from trust_jax.detection.trust.fusion import FusionSettings, fuse, hybrid, trusted, with_probs
from trust_jax.filters.arrays import einsum, select, to_simplex, to_sphere
from trust_jax.filters.assignment import UNMATCHED, group_greedily, pair_in_order
from trust_jax.settings import number, size
from trust_jax.types import Detections, DetectorSpec

MAX_CLUSTER_SIZE = 50
CONFIRMING_HITS = 3


class CacheSettings(FusionSettings):
    cache_size: int = size(25, within=(1, 4096))  # M_max
    cache_score: float = number("confident", search=(0.2, 0.95))  # tau_1
    match_similarity: float = number(0.9, search=(0.6, 0.98))  # tau_2
    cluster_similarity: float = number(0.8, search=(0.6, 0.98))  # tau_2^init
    vote_similarity: float = number(0.9, within=(-1, 1), search=(0, 0.95))
    scale_weight: float = number(0.1, search=(0, 0.5))  # omega_s
    cache_sharpness: float = number(10.0, within=(0, 1e4), search=(2, 100))  # tau_logit


class LifecycleSettings(CacheSettings):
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


class Seeds(NamedTuple):
    """What a new track would start from: each candidate's cache entry, or itself (section 4.6)."""

    features: Float[Array, "candidates dim"]
    probs: Float[Array, "candidates classes"]


def similarity(settings: CacheSettings, a: Entries, b: Entries) -> Float[Array, "a b"]:
    by_feature = einsum("ad,bd->ab", a.features, b.features)
    by_scale = 1 - jnp.linalg.norm(a.scales[:, None] - b.scales, axis=-1) / math.sqrt(2)
    return by_feature + settings.scale_weight * (by_scale - by_feature)


def _init(spec: DetectorSpec, settings: CacheSettings) -> Cache:
    widths = (spec.feature_dim + spec.num_classes, 2, spec.num_classes)
    zeros = jnp.zeros(settings.cache_size)
    entries = Entries._make(jnp.zeros((settings.cache_size, width)) for width in widths)
    return Cache(entries, zeros, zeros, zeros)


def _step(
    cache: Cache, found: Detections, context: Context[CacheSettings]
) -> tuple[Cache, Detections, Candidates, Seeds]:
    settings, frame = context.settings, context.frame
    features = hybrid(settings, frame.features, frame.class_probs)
    queries = Entries(features, boxes.sizes(frame.boxes) / frame.image_size, frame.class_probs)
    filled = cache.counts > 0
    similarities = similarity(settings, queries, cache.entries)
    closeness = similarities.max(axis=-1, where=filled, initial=-jnp.inf)

    # A softmax must choose some entry, so the cache abstains on a box that resembles none.
    weights = jax.nn.softmax(settings.cache_sharpness * similarities, where=filled)
    fused = fuse(settings, found.class_probs, einsum("qm,mc->qc", weights, cache.entries.probs))
    votes = closeness >= settings.vote_similarity
    found = with_probs(settings, found, select(votes, fused, found.class_probs))
    candidates = suppress(found, settings)

    new = jax.tree.map(candidates.take, queries)
    nearest = jnp.argmax(jnp.where(filled, candidates.take(similarities), -jnp.inf), axis=-1)
    known = candidates.take(closeness) >= settings.match_similarity
    remembered = Seeds(cache.entries.features[nearest], cache.entries.probs[nearest])
    seeds = select(known, remembered, Seeds(new.features, new.probs))

    confident = trusted(context, candidates, settings.cache_score)
    new_slots = _new_slots(settings, new, confident & ~known, filled)
    # Without room for a new entry, a box updates its nearest one.
    fallback = jnp.where(confident & filled.any(), nearest, UNMATCHED)
    slots = jnp.where(new_slots == UNMATCHED, fallback, new_slots)
    return _absorb(cache, new, slots), found, candidates, seeds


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
    _, clusters = group_greedily(jnp.float32(novel & ~filled.any()), joins, settings.cache_size)
    return jnp.where(filled.any(), pair_in_order(novel, ~filled), clusters)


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
    cache: Cache, found: Detections, context: Context[LifecycleSettings]
) -> tuple[Cache, Detections, Candidates, Seeds]:
    lifetime = context.settings.entry_seconds
    passed = jnp.where(cache.counts > 0, context.clock.interval, 0)
    cache = cache._replace(age=cache.age + passed, idle=cache.idle + passed)
    cache, found, candidates, seeds = _step(cache, found, context)
    unconfirmed = (cache.counts < CONFIRMING_HITS) & (cache.age > lifetime / 2)
    stale = context.frame.observed & (unconfirmed | (cache.idle > lifetime))
    return select(stale, jax.tree.map(jnp.zeros_like, cache), cache), found, candidates, seeds


BCA_PLUS = Layer(
    "cache", _step, _init, CacheSettings, provides=(Candidates, Seeds), needs_features=True
)
"""Fuses each box's classes with those of similar cached boxes, runs NMS, and updates the cache."""

ENHANCED_BCA_PLUS = BCA_PLUS._replace(step=_step_with_lifecycle, settings=LifecycleSettings)
"""`BCA_PLUS` whose entries expire when they are idle or were never confirmed."""
