"""STAD, which follows each class's drifting prototype: globally (B.4) or per track (4.5, 4.6)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection.info import Candidates, Tracks
from trust_jax.detection.layer import Context, Layer
from trust_jax.detection.nms import suppress
from trust_jax.detection.trust.cache import Seeds
from trust_jax.detection.trust.fusion import FusionSettings, fuse, hybrid, trusted, with_probs
from trust_jax.filters.arrays import select, to_sphere
from trust_jax.filters.assignment import UNMATCHED, pair_in_order, put, take
from trust_jax.filters.gaussian import GaussianMixture, GaussianSettings
from trust_jax.filters.mixture import Mixture
from trust_jax.filters.vmf import VmfMixture, VmfSettings
from trust_jax.settings import number, size, union
from trust_jax.types import Detections, DetectorSpec

_BLOCK = 8  # Track slots that are updated at once.


class StadSettings(FusionSettings):
    update_score: float = number("confident", search=(0.2, 0.95))  # tau_upd


class GlobalStadSettings(StadSettings):
    max_samples: int = size(32, within=(1, 4096))  # How many of a frame's boxes it learns from.


class GlobalStad(NamedTuple):
    mixture: Mixture
    started: Bool[Array, ""]


def _global_stad(mixture: type[Mixture], mixture_settings: Any) -> Layer:
    def start(settings: GlobalStadSettings, prototypes: Array) -> Mixture:
        uniform = jnp.ones(len(prototypes)) / len(prototypes)
        return mixture.start(settings, prototypes, uniform, settings.max_samples)

    def init(spec: DetectorSpec, settings: GlobalStadSettings) -> GlobalStad:
        return GlobalStad(start(settings, _no_prototypes(spec)), jnp.array(False))

    def step(
        state: GlobalStad, found: Detections, context: Context[GlobalStadSettings]
    ) -> tuple[GlobalStad, Detections, Candidates]:
        settings, frame = context.settings, context.frame
        predicted = state.mixture.predict(settings, context.clock.interval)
        belief = select(state.started, predicted, start(settings, _text_prototypes(context)))
        features = hybrid(settings, frame.features, frame.class_probs)
        fused = fuse(settings, found.class_probs, belief.classify(settings, features))
        found = with_probs(settings, found, fused)
        candidates = suppress(found, settings)

        confident = trusted(context, candidates, settings.update_score)
        best = pair_in_order(jnp.ones(settings.max_samples, bool), confident)
        rows = take(candidates.queries, best, UNMATCHED)
        samples = take(features, rows), take(frame.class_probs, rows), rows != UNMATCHED
        state = GlobalStad(belief.update(settings, *samples), state.started | frame.observed)
        return state, found, candidates

    declared = union(GlobalStadSettings, mixture_settings)
    return Layer("stad", step, init, declared, provides=(Candidates,), needs_features=True)


def _track_stad(mixture: type[Mixture], mixture_settings: Any, *, seeded: bool) -> Layer:
    def init(spec: DetectorSpec, settings: Any) -> Mixture:
        prototypes = jnp.repeat(_no_prototypes(spec)[None], settings.max_tracks, axis=0)
        return jax.vmap(lambda blank: mixture.start(settings, blank, blank[:, 0], 1))(prototypes)

    def step(
        beliefs: Mixture, found: Detections, context: Context[StadSettings]
    ) -> tuple[Mixture, Detections]:
        settings, candidates, tracks = context.settings, context[Candidates], context[Tracks]
        probs = candidates.take(context.frame.class_probs)
        features = hybrid(settings, candidates.take(context.frame.features), probs)
        confident = trusted(context, candidates, settings.update_score)
        seeds = context[Seeds] if seeded else Seeds(features, probs)
        text = _text_prototypes(context)

        def observe(
            held: tuple[Mixture, Any], candidate: Array, born: Array
        ) -> tuple[Mixture, Float[Array, " classes"]]:
            belief, rows = held[0], candidate[None]
            # In a new track, class c starts at its embedding, moved p(c) of the way to the seed.
            prior = seeds.probs[candidate]
            prototypes = to_sphere(text + prior[:, None] * (seeds.features[candidate] - text))
            updated = belief.update(settings, features[rows], probs[rows], confident[rows])
            # p^trk comes from before the update, or this box would count twice in the fusion.
            track_probs = belief.classify(settings, features[rows])[0]
            return select(born, mixture.start(settings, prototypes, prior, 1), updated), track_probs

        beliefs = jax.vmap(lambda belief: belief.predict(settings, context.clock.interval))(beliefs)
        so_far = take(found.class_probs, tracks.trace.queries)
        beliefs, track_probs = _update_marked(
            tracks.seen, observe, (beliefs, so_far), tracks.candidates, tracks.born
        )
        continued = jnp.where(tracks.born, UNMATCHED, tracks.trace.queries)
        fused = put(found.class_probs, continued, fuse(settings, so_far, track_probs))
        return beliefs, with_probs(settings, found, fused)

    needs = (Candidates, Tracks, Seeds) if seeded else (Candidates, Tracks)
    declared = union(StadSettings, mixture_settings)
    return Layer("track_stad", step, init, declared, needs, needs_features=True)


def _no_prototypes(spec: DetectorSpec) -> Float[Array, "classes dim"]:
    return jnp.zeros((spec.num_classes, spec.feature_dim + spec.num_classes))


def _text_prototypes(context: Context[FusionSettings]) -> Float[Array, "classes dim"]:
    embeddings = context.frame.class_embeddings
    return hybrid(context.settings, embeddings, jnp.eye(len(embeddings)))


def _update_marked[Tree](
    marked: Bool[Array, " tracks"], update: Callable[..., Tree], rows: Tree, *arguments: Array
) -> Tree:
    """Equals `select(marked, vmap(update)(rows, *arguments), rows)`, but skips unmarked slots.

    Most slots are empty, and TrackSTAD's EM is the costliest part of a step.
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


STAD_VMF = _global_stad(VmfMixture, VmfSettings)
"""Fuses each box's classes with one set of von Mises-Fisher prototypes, runs NMS, and learns."""

STAD_GAUSSIAN = _global_stad(GaussianMixture, GaussianSettings)
"""`STAD_VMF` with Gaussian prototypes."""

TRACK_STAD_VMF = _track_stad(VmfMixture, VmfSettings, seeded=True)
"""Fuses each tracked box's classes with its track's own prototypes, which the cache seeds."""

TRACK_STAD_GAUSSIAN = _track_stad(GaussianMixture, GaussianSettings, seeded=True)
"""`TRACK_STAD_VMF` with Gaussian prototypes."""

UNSEEDED_TRACK_STAD_VMF = _track_stad(VmfMixture, VmfSettings, seeded=False)
"""`TRACK_STAD_VMF` for a chain without a cache: a track starts from its first box."""

UNSEEDED_TRACK_STAD_GAUSSIAN = _track_stad(GaussianMixture, GaussianSettings, seeded=False)
"""`UNSEEDED_TRACK_STAD_VMF` with Gaussian prototypes."""
