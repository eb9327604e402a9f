"""All the fitted constants of trust_plus as one pytree, and the method under any of them."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from trust_jax import Adapter, Layer, chain
from trust_jax.detection.methods import METHODS
from trust_jax.detection.offline import linking
from trust_jax.detection.offline import rescoring as offline
from trust_jax.detection.plus import rescoring, tracker

FOLDS = Path(__file__).with_name("folds.json")
"""What `experiments.plus.fit` found on each half of the videos."""


class Fit(NamedTuple):
    """By default, the constants that the library has."""

    tracker: Any = tracker.FITTED
    causal: rescoring.Constants = rescoring.FITTED
    causal_penalty: float = rescoring.PlusRescoringSettings.disagreement_penalty
    links: linking.Constants = linking.FITTED
    offline: Any = offline.FITTED

    def named(self) -> dict[str, float]:
        """Each constant under its path, such as "tracker.match.bias"."""
        leaves = jax.tree.leaves_with_path(self)
        return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}

    def changed(self, values: Mapping[str, float]) -> Fit:
        return jax.tree.unflatten(jax.tree.structure(self), (self.named() | dict(values)).values())

    def adapter(self, *later: Layer, **settings: Any) -> Adapter:
        """trust_plus with these constants in its state, so that all fits share one step."""
        method = chain(*_LAYERS, *later, **{"disagreement_penalty": self.causal_penalty} | settings)
        own = {tracker.PLUS_TRACKER: self.tracker, rescoring.PLUS_RESCORING: self.causal}

        def init(spec: Any) -> Any:
            state = method.init(spec)
            changed = {
                layer.name: (jax.tree.map(np.float32, constants), state.layers[layer.name][1])
                for layer, constants in own.items()
            }
            return state._replace(layers=state.layers | changed)

        return method._replace(init=init)

    @contextlib.contextmanager
    def for_smoothing(self) -> Iterator[None]:
        """Makes `smooth` use these constants."""
        with (
            mock.patch.object(linking, "FITTED", self.links),
            mock.patch.object(offline, "FITTED", self.offline),
        ):
            yield


@functools.cache
def fitted_on(half: str) -> Fit:
    return Fit().changed(json.loads(FOLDS.read_bytes())[half])


def _with_constants_in_state(layer: Layer, constants: Any) -> Layer:
    def step(state: Any, *given: Any) -> tuple[Any, ...]:
        own, *results = layer.step(state[1], *given, state[0])
        return (state[0], own), *results

    return layer._replace(step=step, init=lambda *given: (constants, layer.init(*given)))


_LAYERS = (
    *METHODS["trust_plus"].layers[:-2],
    _with_constants_in_state(tracker.PLUS_TRACKER, tracker.FITTED),
    _with_constants_in_state(rescoring.PLUS_RESCORING, rescoring.FITTED),
)
