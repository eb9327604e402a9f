"""Only the network runs on an accelerator, and the host waits for it once for each pass or batch.

A second CPU device stands in for it. That needs a process of its own, which runs this module.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import supervision

import trust_jax
from tests.fakes import SquareDetector, squares, write_video
from trust_jax.detection.methods import make_adapter
from trust_jax.filters import exposure
from trust_jax.jobs.live import run_live
from trust_jax.jobs.passes import Planner, shots
from trust_jax.jobs.record import record
from trust_jax.options import RecordOptions


def test_only_the_network_runs_on_the_accelerator(tmp_path):
    write_video(tmp_path / "v.mp4", squares(6))
    environment = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
    }
    printed = subprocess.check_output(
        [sys.executable, "-m", __name__], cwd=tmp_path, env=os.environ | environment
    )
    assert json.loads(printed) == {"views": 6, "batches": 2, "replay": 0, "live": 6, "tracker": 0}


def count_waits():
    """Counts the results of the accelerator that are fetched, in each way of running."""
    accelerator, waits, counts = jax.devices()[1], [], {}
    jax.config.update("jax_default_device", accelerator)

    def note(tree):
        arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
        waits.append(any(array.device == accelerator for array in arrays))
        return tree

    def count(name):
        counts[name] = sum(waits)
        waits.clear()

    detector, adapter = SquareDetector(), make_adapter("vanilla")
    detector.batch_size, get, correct = 4, jax.device_get, exposure.step
    record(["v.mp4"], Path("r.npz"), RecordOptions(model=detector))
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(jax, "device_get", lambda tree: get(note(tree))),
        mock.patch.object(exposure, "step", lambda *given: note(correct(*given))),
    ):
        trust_jax.detect("v.mp4", detector, "views", offline=True)
        count("views")
        trust_jax.detect("v.mp4", detector, "batches", method="vanilla", exposure=True)
        count("batches")
        trust_jax.detect("r.npz", None, "replay", method="vanilla")
        count("replay")
        frames, state = shots(trust_jax.read_video("v.mp4")), adapter.init(detector.spec)
        for *_, detections, _ in run_live(detector, adapter.step, state, frames, Planner(), 1e-9):
            note(detections)
        count("live")
        tracker = trust_jax.Tracker(["a"], method="tracking")
        for boxes in 1, 40:  # The second makes it grow.
            corners = 20.0 * np.arange(boxes)[:, None] + [0, 0, 10, 10]
            tracker.update(supervision.Detections(corners, confidence=np.ones(boxes)))
            note(tracker._packed)
        count("tracker")
    return counts


if __name__ == "__main__":
    print(json.dumps(count_waits()))
