"""Wrote `offline.tar.xz` under d29c617: an offline run's checkpoint, and how that run ends.

python write_offline.py && tar cJf offline.tar.xz checkpoint.npz ending.npz
"""

from pathlib import Path

import jax
import numpy as np
from trust_jax.pipeline.checkpoint import Checkpoint
from trust_jax.pipeline.steps import Backlog, Step, with_hindsight

from tests.detection.synthetic import SPEC, stack, street
from trust_jax import make_adapter

adapter, steps = make_adapter(), []
state = adapter.init(SPEC)
for frame in street(100)[0]:  # One of its tracks breaks, and is linked.
    state, found = adapter.step(state, frame)
    found = jax.device_get(found._replace(class_probs=None))
    steps.append(Step(float(frame.time), frame.scores, found, state=state))
*_, last, ending = with_hindsight(steps, Backlog())
Checkpoint(64, last.state, last.backlog).save(Path("checkpoint.npz"))
found = stack([step.detections for step in ending.steps])
np.savez("ending.npz", **{x: getattr(found, x) for x in ("boxes", "scores", "track_ids", "valid")})
