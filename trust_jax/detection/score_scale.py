"""Lets a method take its thresholds from the stream, for a detector whose scale nobody gave."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from trust_jax.data.score_scale import SCALES, count_scores, guess_scale
from trust_jax.settings import Settings
from trust_jax.types import Adapter, Detections, DetectorSpec, FrameOutputs, ScoreScale

_SCALES = tuple(SCALES.values())
_MEMORY = 1000  # Frames.


class ScaledState(NamedTuple):
    """A method's state, and what the stream has shown of its scores.

    Attributes:
        method: The method's own, whose settings are those for the present scale.
        counts: From `count_scores`, fading.
        rank: The present scale's index in `SCALES`.
        presets: The method's numeric settings on each scale.
    """

    method: Any
    counts: Float[Array, " 6"]
    rank: Int[Array, ""]
    presets: Float[Array, "scales settings"]

    @property
    def health(self) -> Any:
        return getattr(self.method, "health", None)

    @property
    def score_scale(self) -> ScoreScale:
        return _SCALES[int(self.rank)]

    @property
    def confident(self) -> Float[Array, ""]:
        """The score from which boxes are shown by default."""
        return jnp.array([scale.confident for scale in _SCALES])[self.rank]


def with_stream_scale(adapter: Adapter) -> Adapter:
    """Returns `adapter` with defaults that follow the scores so far, from the spec's scale on.

    Settings that were chosen are the same on every scale, so they stay.
    """

    def init(spec: DetectorSpec) -> ScaledState:
        states = [adapter.init(dataclasses.replace(spec, score_scale=each)) for each in _SCALES]
        presets = np.array([jax.tree.leaves(_groups(state)) for state in states], np.float32)
        rank = _SCALES.index(spec.score_scale)
        counts = jnp.zeros(6, jnp.float32)
        return ScaledState(states[rank], counts, jnp.int32(rank), jnp.asarray(presets))

    return Adapter(init, _jitted_step(adapter.step))


@functools.cache
def _jitted_step(own_step: Callable[..., Any]) -> Callable[..., tuple[ScaledState, Detections]]:
    @jax.jit
    def step(state: ScaledState, frame: FrameOutputs) -> tuple[ScaledState, Detections]:
        # A frame of nothing but clutter says nothing, or an empty street would lower the scale.
        shows_object = frame.observed & jnp.any(frame.scores >= state.confident)
        added = (1 - 1 / _MEMORY) * state.counts + count_scores(frame.scores[None])
        counts = jnp.where(shows_object, added, state.counts)
        rank = jnp.where(shows_object, guess_scale(counts), state.rank).astype(jnp.int32)

        values = iter(state.presets[rank])
        method = jax.tree.map(
            lambda node: jax.tree.map(lambda _: next(values), node) if _is_group(node) else node,
            state.method,
            is_leaf=_is_group,
        )
        method, detections = own_step(method, frame)
        return ScaledState(method, counts, rank, state.presets), detections

    return step


def _groups(state: Any) -> list[Settings]:
    return list(filter(_is_group, jax.tree.leaves(state, is_leaf=_is_group)))


def _is_group(node: Any) -> bool:
    return isinstance(node, Settings)
