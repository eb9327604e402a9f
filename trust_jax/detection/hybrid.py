"""Hybrid features: a query's direction beside its class probabilities (section B.2)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from trust_jax.filters.arrays import to_sphere
from trust_jax.settings import Settings, number
from trust_jax.types import DetectorSpec, FrameOutputs


class HybridSettings(Settings):
    hybrid_weight: float = number(0.0, search=(0, 0.7))  # alpha_mix


def hybrid_dim(spec: DetectorSpec) -> int:
    return spec.feature_dim + spec.num_classes


def hybrid(
    settings: HybridSettings, features: Float[Array, "n dim"], probs: Float[Array, "n classes"]
) -> Float[Array, "n dim+classes"]:
    weight = settings.hybrid_weight
    parts = [(1 - weight) * to_sphere(features), weight * to_sphere(probs)]
    return to_sphere(jnp.concatenate(parts, axis=-1))


def class_prototypes(
    settings: HybridSettings, frame: FrameOutputs
) -> Float[Array, "classes dim+classes"]:
    return hybrid(settings, frame.class_embeddings, jnp.eye(len(frame.class_embeddings)))
