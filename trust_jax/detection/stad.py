"""STAD as a global layer (section B.4), and per track as TrackSTAD (4.5 and 4.6)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.detection.compose import Layer
from trust_jax.detection.hybrid import HybridSettings, class_prototypes, hybrid, hybrid_dim
from trust_jax.detection.scene import Scene, Seeds
from trust_jax.detection.slots import SlotSettings, update_marked
from trust_jax.filters.arrays import select, to_sphere
from trust_jax.filters.assignment import UNMATCHED, pair_in_order, put, take
from trust_jax.filters.fusion import FusionSettings, fuse
from trust_jax.filters.mixture import Mixture, MixtureSettings
from trust_jax.settings import Settings, number, size
from trust_jax.types import DetectorSpec


class StadSettings(Settings):
    update_score: float = number(search=(0.2, 0.95))  # tau_upd


class SampleSettings(Settings):
    max_samples: int = size(
        32, within=(1, 4096)
    )  # The best boxes of a frame that STAD learns from.


class GlobalStad(NamedTuple):
    mixture: Mixture
    started: Bool[Array, ""]


def global_stad(mixture: type[Mixture], mixture_settings: type[MixtureSettings]) -> Layer:
    """One mixture for the whole stream: it scores every query, then learns from the confident."""

    def start(own: Any, sampling: SampleSettings, prototypes: Array) -> Mixture:
        uniform = jnp.ones(len(prototypes)) / len(prototypes)
        return mixture.start(own, prototypes, uniform, sampling.max_samples)

    def init(spec: DetectorSpec, own: Any, sampling: SampleSettings, *_: Settings) -> GlobalStad:
        blank = jnp.zeros((spec.num_classes, hybrid_dim(spec)))
        return GlobalStad(start(own, sampling, blank), jnp.array(False))

    def step(
        state: GlobalStad,
        scene: Scene,
        own: Any,
        sampling: SampleSettings,
        settings: StadSettings,
        hybrid_settings: HybridSettings,
        fusion: FusionSettings,
    ) -> tuple[GlobalStad, Scene]:
        frame = scene.frame
        belief = select(
            state.started,
            state.mixture.predict(own, scene.clock.interval),
            start(own, sampling, class_prototypes(hybrid_settings, frame)),
        )
        features = hybrid(hybrid_settings, frame.features, frame.class_probs)
        fused = fuse(fusion, frame.class_probs, belief.classify(own, features))
        scene = scene.with_probs(fused).with_candidates()

        confident = scene.confident_candidates(settings.update_score)
        best = pair_in_order(jnp.ones(sampling.max_samples, bool), confident)
        rows = take(scene.candidates, best, UNMATCHED)
        samples = take(features, rows), take(frame.class_probs, rows), rows != UNMATCHED
        return GlobalStad(belief.update(own, *samples), state.started | frame.observed), scene

    groups = (mixture_settings, SampleSettings, StadSettings, HybridSettings, FusionSettings)
    return Layer("stad", groups, init, step, needs_features=True)


def track_stad(mixture: type[Mixture], mixture_settings: type[MixtureSettings]) -> Layer:
    """One mixture per track slot. It follows the tracks layer in a chain."""

    def init(spec: DetectorSpec, own: Any, slots: SlotSettings, *_: Settings) -> Mixture:
        prototypes = jnp.zeros((slots.max_tracks, spec.num_classes, hybrid_dim(spec)))
        return jax.vmap(lambda blank: mixture.start(own, blank, blank[:, 0], 1))(prototypes)

    def step(
        beliefs: Mixture,
        scene: Scene,
        own: Any,
        _: SlotSettings,
        settings: StadSettings,
        hybrid_settings: HybridSettings,
        fusion: FusionSettings,
    ) -> tuple[Mixture, Scene]:
        assert scene.matches is not None
        frame, matches = scene.frame, scene.matches
        probs = scene.of_candidates(frame.class_probs)
        features = hybrid(hybrid_settings, scene.of_candidates(frame.features), probs)
        confident = scene.confident_candidates(settings.update_score)
        seeds = scene.seeds or Seeds(features, probs)
        text = class_prototypes(hybrid_settings, frame)

        def observe(
            held: tuple[Mixture, Any], candidate: Array, born: Array
        ) -> tuple[Mixture, Float[Array, " classes"]]:
            belief, rows = held[0], candidate[None]
            # Each class starts from its own embedding, drawn to the seed as far as it is likely.
            prior = seeds.probs[candidate]
            prototypes = to_sphere(text + prior[:, None] * (seeds.features[candidate] - text))
            updated = belief.update(own, features[rows], probs[rows], confident[rows])
            # p^trk comes from before the update, or this box would count twice in the fusion.
            track_probs = belief.classify(own, features[rows])[0]
            return select(born, mixture.start(own, prototypes, prior, 1), updated), track_probs

        beliefs = jax.vmap(lambda belief: belief.predict(own, scene.clock.interval))(beliefs)
        so_far = take(scene.detections.class_probs, scene.matched_queries)
        beliefs, track_probs = update_marked(
            matches.candidate != UNMATCHED,
            observe,
            (beliefs, so_far),
            matches.candidate,
            matches.born,
        )
        continued = jnp.where(matches.born, UNMATCHED, scene.matched_queries)
        fused = put(scene.detections.class_probs, continued, fuse(fusion, so_far, track_probs))
        return beliefs, scene.with_probs(fused)

    groups = (mixture_settings, SlotSettings, StadSettings, HybridSettings, FusionSettings)
    return Layer("track_stad", groups, init, step, needs_features=True)
