"""Wrote `version_3.npz`, with PYTHONPATH at a `git archive` of 71b2263."""

import numpy as np

import trust_jax
from tests.detection.synthetic import SPEC, street

adapter = trust_jax.make_adapter(max_tracks=16)
state = adapter.init(SPEC)
for frame in street(10)[0]:
    state, _ = adapter.step(state, frame)
trust_jax.save_state("version_3.npz", state)
np.savez_compressed("version_3.npz", **dict(np.load("version_3.npz")))
