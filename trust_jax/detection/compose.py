"""A method is a chain of layers, each of which edits the `Scene` and keeps a state of its own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from trust_jax.detection.frames import Clock, mask_malformed
from trust_jax.detection.health import Health
from trust_jax.detection.scene import Scene, SceneSettings
from trust_jax.errors import InputError
from trust_jax.settings import Settings, union
from trust_jax.types import Detections, DetectorSpec, FrameOutputs

MAX_STATE_BYTES = 2**32
"""The largest state that a method may keep. A step needs about three times as much memory."""


class Layer(NamedTuple):
    """One part of a method.

    Attributes:
        name: The key of its state in `MethodState.layers` and in saved files.
        settings: The groups of settings that `init` and `step` take as their last arguments.
        init: (spec, *settings) -> state.
        step: (state, scene, *settings) -> (state, scene).
        needs_features: Whether it is pointless without the detector's query features.
    """

    name: str
    settings: tuple[type[Settings], ...]
    init: Callable[..., Any]
    step: Callable[..., tuple[Any, Scene]]
    needs_features: bool = False


class MethodState(NamedTuple):
    """Everything that a method remembers of a video."""

    settings: Settings
    layers: dict[str, Any]
    clock: Clock
    health: Health
    class_embeddings: Float[Array, "*kept classes dim"]  # The first observed frame's.
    started: Bool[Array, ""]


def settings_class(layers: tuple[Layer, ...]) -> type[Settings]:
    groups: list[Any] = [group for layer in layers for group in layer.settings]
    return union(SceneSettings, *groups)


def init(layers: tuple[Layer, ...], spec: DetectorSpec, values: Mapping[str, Any]) -> MethodState:
    """Returns the state before the first frame, with the settings given by `values`."""
    settings = jax.tree.map(np.float32, settings_class(layers).pick(values))
    leaves = jax.tree.leaves(_init.eval_shape(layers, spec, settings))
    if (size := sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)) > MAX_STATE_BYTES:
        raise InputError(
            f"With {spec.num_classes:,} classes and {spec.feature_dim:,} features, this method's "
            f"state would take {size / 2**30:,.1f} GiB; the limit is {MAX_STATE_BYTES // 2**30} "
            "GiB. Use fewer classes, a lower capacity such as max_tracks, or the default method."
        )
    return _init(layers, spec, settings)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init(layers: tuple[Layer, ...], spec: DetectorSpec, settings: Settings) -> MethodState:
    # Where no layer reads the embeddings, an empty leading axis keeps only their shape.
    kept = () if any(layer.needs_features for layer in layers) else (0,)
    state = MethodState(
        settings=settings,
        layers={layer.name: layer.init(spec, *_own(layer, settings)) for layer in layers},
        clock=Clock.start(),
        health=Health._make(jnp.zeros((), jnp.int32) for _ in Health._fields),
        class_embeddings=jnp.zeros((*kept, spec.num_classes, spec.feature_dim)),
        started=jnp.array(False),
    )
    return _typed_like(state, state)


@functools.cache
def chain(
    layers: tuple[Layer, ...],
) -> Callable[[MethodState, FrameOutputs], tuple[MethodState, Detections]]:
    """Returns the jitted step of `layers`: the same one each time, so that it compiles once."""

    @jax.jit
    def step(state: MethodState, frame: FrameOutputs) -> tuple[MethodState, Detections]:
        frame, malformed = mask_malformed(frame, *state.class_embeddings.shape[-2:])
        embeddings = jnp.where(state.started, state.class_embeddings, frame.class_embeddings)
        scene = Scene.of(
            SceneSettings.pick(vars(state.settings)),
            frame._replace(class_embeddings=embeddings),
            state.clock.tick(frame),
            state.health._replace(malformed=state.health.malformed + malformed),
        )
        remembered = {}
        for layer in layers:
            remembered[layer.name], scene = layer.step(
                state.layers[layer.name], scene, *_own(layer, state.settings)
            )
        started = state.started | frame.observed
        following = MethodState(
            state.settings, remembered, scene.clock, scene.health, embeddings, started
        )
        return _typed_like(following, state), scene.answer()

    return step


def _own(layer: Layer, settings: Settings) -> list[Any]:
    return [group.pick(vars(settings)) for group in layer.settings]


def _typed_like(state: MethodState, like: MethodState) -> MethodState:
    """A leaf that changed its dtype, or became weakly typed, would break a scan or recompile."""
    return jax.tree.map(lambda new, old: jax.lax.convert_element_type(new, old.dtype), state, like)
