"""Joins layers into a method."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from trust_jax.detection.frames import Clock, mask_malformed
from trust_jax.detection.health import Health
from trust_jax.detection.info import Candidates, Tracks
from trust_jax.detection.layer import CommonSettings, Context, Layer
from trust_jax.errors import InputError
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.settings import Settings, checked, checked_settings, union
from trust_jax.types import Adapter, Detections, DetectorSpec, FrameOutputs

MAX_STATE_BYTES = 2**32
"""The largest state that a method may keep. A step needs about three times as much memory."""

_TRACKED_DUPLICATE_WEIGHT = 0.1  # Below any usual threshold, so that a tracker shows objects once.


class ChainState(NamedTuple):
    """Everything that a chain remembers of a video."""

    settings: Any
    layers: dict[str, Any]  # Each layer's state, by its name.
    clock: Clock
    health: Health
    class_embeddings: Float[Array, "*kept classes dim"]  # The first observed frame's.
    started: Bool[Array, ""]


def chain(*layers: Layer, **settings: Any) -> Adapter:
    """Returns the method that passes each frame's detections through `layers`, in order.

    Args:
        *layers: Built-in layers, or your own.
        **settings: Values in place of the layers' defaults. Numbers become leaves of the state,
            so chains that differ only in those share one compiled step.

    Raises:
        InputError: For layers in a wrong order, an unknown setting or a value out of range.
            `init` raises it when the method does not suit the detector or would be too large.
    """
    _check_order(layers)
    chosen = checked_settings("setting", settings_class(layers).fields(), settings)
    if "max_tracks" in chosen:
        least = CommonSettings.max_candidates
        chosen.setdefault("max_candidates", max(chosen["max_tracks"], least))
    return Adapter(functools.partial(_init, layers, chosen), _jitted_step(layers))  # type: ignore[arg-type]


def settings_class(layers: tuple[Layer, ...]) -> type[Settings]:
    """Returns the class that has every setting of a chain of `layers`."""
    groups: list[Any] = [layer.settings for layer in layers]
    return union(CommonSettings, *groups)


def _check_order(layers: tuple[Layer, ...]) -> None:
    providers: dict[type, str] = {}
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise InputError(
                f"chain takes each Layer as an argument, not a {type(layer).__name__}."
            )
        if any(type(kinds) is not tuple for kinds in (layer.needs, layer.provides, layer.before)):
            raise InputError(f"Layer {layer.name!r} must list infos in tuples, such as (Tracks,).")
        if layer.name in (earlier.name for earlier in layers[:index]):
            raise InputError(f"Two layers are named {layer.name!r}. Rename or remove one.")
        for kind in set(layer.needs) - providers.keys():
            later = [repr(x.name) for x in layers if kind in getattr(x, "provides", ())]
            place = later[0] if later else "a layer that provides them"
            raise InputError(f"Layer {layer.name!r} needs {kind.__name__}: put it after {place}.")
        for kind in providers.keys() & layer.before:
            raise InputError(f"Layer {layer.name!r} must come before {providers[kind]!r}.")
        for kind in providers.keys() & layer.provides:
            both = f"{providers[kind]!r} and {layer.name!r}"
            raise InputError(f"Layers {both} both provide {kind.__name__}. Remove one.")
        providers |= dict.fromkeys(layer.provides, layer.name)


def _init(layers: tuple[Layer, ...], chosen: dict[str, Any], spec: DetectorSpec) -> ChainState:
    for layer in layers:
        if layer.needs_features and not spec.feature_dim:
            raise InputError(f"Layer {layer.name!r} needs query features; this detector has none.")
    settings = jax.tree.map(np.float32, _settings_for(layers, chosen, spec))
    leaves = jax.tree.leaves(_first_state.eval_shape(layers, spec, settings))
    if (size := sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)) > MAX_STATE_BYTES:
        raise InputError(
            f"With {spec.num_classes:,} classes and {spec.feature_dim:,} features, this method's "
            f"state would take {size / 2**30:,.1f} GiB; the limit is {MAX_STATE_BYTES // 2**30} "
            "GiB. Use fewer classes, a lower capacity such as max_tracks, or the default method."
        )
    return _first_state(layers, spec, settings)


def _settings_for(layers: tuple[Layer, ...], chosen: dict[str, Any], spec: DetectorSpec) -> Any:
    """Fills in the defaults that follow the detector's `ScoreScale`."""
    scale, values = dataclasses.asdict(spec.score_scale), dict(chosen)
    if any(Tracks in layer.provides for layer in layers):
        scale["duplicate_weight"] = min(scale["duplicate_weight"], _TRACKED_DUPLICATE_WEIGHT)
    for name, field in settings_class(layers).fields().items():
        if name not in chosen and "within" in field.metadata and field.default in scale:
            try:
                values[name] = checked(field, scale[field.default])
            except InputError as error:
                raise InputError(f"{spec.score_scale} does not suit: {error}") from error
    return settings_class(layers)(**values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_state(layers: tuple[Layer, ...], spec: DetectorSpec, settings: Settings) -> ChainState:
    # Where no layer reads the embeddings, an empty leading axis keeps only their shape.
    kept = () if any(layer.needs_features for layer in layers) else (0,)
    state = ChainState(
        settings=settings,
        layers={layer.name: layer.init(spec, settings) for layer in layers},
        clock=Clock.start(),
        health=Health._make(jnp.zeros((), jnp.int32) for _ in Health._fields),
        class_embeddings=jnp.zeros((*kept, spec.num_classes, spec.feature_dim)),
        started=jnp.array(False),
    )
    return _typed_like(state, state)


@functools.cache
def _jitted_step(layers: tuple[Layer, ...]) -> Callable[..., tuple[ChainState, Detections]]:
    @jax.jit
    def step(state: ChainState, frame: FrameOutputs) -> tuple[ChainState, Detections]:
        settings = state.settings
        if state.layers.keys() != {layer.name for layer in layers}:
            raise InputError("This state belongs to another method. Use this adapter's init.")
        frame, malformed = mask_malformed(frame, *state.class_embeddings.shape[-2:])
        embeddings = jnp.where(state.started, state.class_embeddings, frame.class_embeddings)
        frame, clock = frame._replace(class_embeddings=embeddings), state.clock.tick(frame)
        detections = raw = _raw_detections(frame, settings)

        states: dict[str, Any] = {}
        infos: dict[type, Any] = {}
        for layer in layers:
            context = Context(settings, frame, raw, clock, {x: infos[x] for x in layer.needs})
            result = layer.step(state.layers[layer.name], detections, context)
            kinds = (Detections, *layer.provides)
            if type(result) is not tuple or tuple(map(type, result[1:])) != kinds:
                names = ", ".join(kind.__name__ for kind in kinds)
                raise InputError(f"The step of {layer.name!r} must return (state, {names}).")
            states[layer.name], detections, *provided = result
            infos |= zip(layer.provides, provided, strict=True)
            # Later layers see only scores, so a box that this one dropped must lose its own.
            detections = detections._replace(
                scores=jnp.where(detections.valid, detections.scores, 0)
            )

        overflows = (infos[x].overflow if x in infos else False for x in (Candidates, Tracks))
        health = jax.tree.map(jnp.add, state.health, Health._make([malformed, *overflows]))
        started = state.started | frame.observed
        next_state = ChainState(settings, states, clock, health, embeddings, started)
        return _typed_like(next_state, state), _output(detections, settings, infos)

    return step


def _raw_detections(frame: FrameOutputs, settings: CommonSettings) -> Detections:
    valid, probs, queries = frame.scores > 0, frame.class_probs, jnp.arange(len(frame.scores))
    scores = probs.max(axis=-1) if settings.scoring == "paper" else frame.scores
    untracked = jnp.full_like(queries, UNMATCHED)
    return Detections(frame.boxes, scores, probs.argmax(axis=-1), probs, untracked, queries, valid)


def _output(detections: Detections, settings: CommonSettings, infos: dict[type, Any]) -> Detections:
    """Lowers the duplicates' scores, applies `min_score`, and attaches what `smooth` needs."""
    scores = detections.scores
    if Candidates in infos:
        suppressed = infos[Candidates].suppressed
        suppressed = jnp.pad(suppressed, (0, len(scores) - len(suppressed)))
        scores *= jnp.where(suppressed, settings.duplicate_weight, 1)
    valid = (scores > 0) & (scores >= settings.min_score)
    trace = infos[Tracks].trace if Tracks in infos else None
    return detections._replace(scores=jnp.where(valid, scores, 0), valid=valid, trace=trace)


def _typed_like(state: ChainState, like: ChainState) -> ChainState:
    """A leaf that changed its dtype, or became weakly typed, would break a scan or recompile."""

    def convert(new: Any, old: Any) -> Array:
        return jax.lax.convert_element_type(new, jnp.result_type(old))

    return jax.tree.map(convert, state, like)
