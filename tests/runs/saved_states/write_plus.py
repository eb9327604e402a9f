"""Wrote versions 3, 4 and 5, with PYTHONPATH at 71b2263, 403ab63 and 4bca8e4."""

import numpy as np

import trust_jax
from tests.detection.synthetic import SPEC, street
from trust_jax.runs.state import VERSION

adapter, path = trust_jax.make_adapter(max_tracks=16), f"version_{VERSION}.npz"
state = adapter.init(SPEC)
for frame in street(10)[0]:
    state, _ = adapter.step(state, frame)
trust_jax.save_state(path, state)
np.savez_compressed(path, **dict(np.load(path)))
