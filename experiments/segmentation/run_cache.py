"""Runs methods on streams, once: every finished run is kept on disk, and the tables share them."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging

from experiments.segmentation.streams import LabelledStream, Suite, open_suite
from trust_jax.data.storage import read_json_object, write_json
from trust_jax.evaluation.mask_protocols import run_continual
from trust_jax.models.segmenter import Segmenter, load_segmenter
from trust_jax.segmentation.methods import make_segmentation_adapter, method_settings
from trust_jax.segmentation.presets import METHODS
from trust_jax.segmentation.state import State

Report = dict[str, Any]

VERSION = 2
RATE_TRIALS = (1, 10, 100)
"""Multiples of its preset's learning rate that every method that learns gets to try."""


@dataclasses.dataclass(frozen=True)
class RunCache:
    """A model, the data, and how many frames of each stream to use (None for all)."""

    model: str
    data: Path
    folder: Path
    frames: int | None = None
    size: tuple[int, int] | None = None

    @functools.cached_property
    def segmenter(self) -> Segmenter:
        return load_segmenter(self.model, size=self.size)

    @functools.cached_property
    def suite(self) -> Suite:
        """The streams at their full length."""
        return open_suite(self.data, self.segmenter.spec.label_scheme)

    @property
    def weather(self) -> dict[str, LabelledStream]:
        return {name: s.shortened(self.frames) for name, s in self.suite.weather.items()}

    @property
    def shifts(self) -> dict[str, LabelledStream]:
        return self.weather | {n: s.shortened(self.frames) for n, s in self.suite.others.items()}

    @property
    def fog(self) -> LabelledStream:
        return next(iter(self.weather.values()))

    def start(self, method: str, settings: Mapping[str, Any]) -> State:
        return make_segmentation_adapter(method, **settings).init(self.segmenter)

    def run(
        self,
        method: str,
        settings: Mapping[str, Any],
        streams: Sequence[LabelledStream],
        rounds: int = 1,
        **protocol: Any,
    ) -> list[Report]:
        """Returns `run_continual`'s reports. `protocol` is as for `run_stream`."""
        recipe = method_settings(METHODS[method].links, settings).in_effect()
        what = repr((VERSION, self._fingerprint, recipe, list(streams), rounds, protocol))
        path = self.folder / f"{method}-{hashlib.sha256(what.encode()).hexdigest()[:20]}.json"
        if not path.exists():
            logging.info("Running %s %s %s", method, dict(settings), protocol)
            reports = run_continual(self.start(method, settings), streams, rounds, **protocol)
            write_json(path, {"version": VERSION, "reports": list(reports)})
        return read_json_object(path)["reports"]

    def tuned(self, method: str, **protocol: Any) -> dict[str, float]:
        """Returns the best of `RATE_TRIALS` on the tuning stream, as settings."""
        preset = method_settings(METHODS[method].links, {})
        if not preset.learns:
            return {}
        stream = self.suite.tuning.shortened(self.frames)
        trials = [{"learning_rate": float(f"{preset.learning_rate * k:g}")} for k in RATE_TRIALS]
        return max(trials, key=lambda t: self.run(method, t, [stream], **protocol)[0]["miou"])

    def online(self, method: str, stream: LabelledStream, **protocol: Any) -> Report:
        """One pass from the source model, at the tuned rate."""
        return self.run(method, self.tuned(method, **protocol), [stream], **protocol)[0]

    @functools.cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.segmenter.spec.files).encode())
        for tensor in jax.tree.leaves(self.segmenter):
            digest.update(np.asarray(tensor).tobytes())
        return digest.hexdigest()
