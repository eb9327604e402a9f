"""Wrote the states in `states.tar.xz`. It runs under each old release, not under today's code.

With PYTHONPATH at a `git archive` of each commit, in one empty folder:

    python write.py 1    # 7359e6b
    python write.py 2    # d29c617, which also notes how it carries on from both versions
    tar cJf states.tar.xz 1 2 model *.npz
"""

import sys
from pathlib import Path

import jax
import numpy as np

import trust_jax
from experiments.segmentation.reference import write_random_segformer
from tests.detection.synthetic import SPEC, stack, street
from tests.segmentation.helpers import picture
from trust_jax.detection.methods import METHODS
from trust_jax.filters import exposure
from trust_jax.segmentation.methods import METHODS as PRESETS

SAVED_AFTER = 10
STEPPED = ("steady", "tent", "ttap")  # The other presets are saved before their first image.


def write(name, like, state, step, inputs, answer=lambda output: {"output": output}):
    """Saves `state` after `inputs[0]`; release 2 then answers `inputs[1]` from both files."""
    for given in inputs[0]:
        state, _ = step(state, given)
    trust_jax.save_state(f"{version}/{name}.npz", state)
    for saved in ("1", "2") if version == "2" and inputs[1] else ():
        state, outputs = trust_jax.load_state(f"{saved}/{name}.npz", like), []
        for given in inputs[1]:
            state, output = step(state, given)
            outputs.append(answer(output))
        np.savez(f"{saved}/{name}.next.npz", **stack(outputs))


def rows(found):
    return {name: getattr(found, name) for name in ("boxes", "scores", "track_ids", "valid")}


jax.config.update("jax_disable_most_optimizations", True)
version = sys.argv[1]
Path(version).mkdir(exist_ok=True)
frames, images = street(SAVED_AFTER + 4)[0], [picture(seed) // 4 for seed in range(3)]
np.savez("frames.npz", **stack(frames[SAVED_AFTER:])._asdict())
np.savez("images.npz", images=images[2:])

for name in [*METHODS, "trust.paper"]:
    method, _, scoring = name.partition(".")
    fixed = {"scoring": scoring or "objectness"}
    numbers = {"nms_iou": 0.45} | ({"miss_doubt": 0.9} if method == "trust_plus" else {})
    adapter = trust_jax.make_adapter(method, **fixed, **numbers)
    like = trust_jax.make_adapter(method, **fixed).init(SPEC)
    inputs = frames[:SAVED_AFTER], frames[SAVED_AFTER:]
    write(name, like, adapter.init(SPEC), adapter.step, inputs, rows)

inputs = images[:2], images[2:]
write("exposure", exposure.init(), exposure.init(target_mean=0.3), exposure.step, inputs)

if version == "1":
    write_random_segformer(Path("model"), "two-stage", (40, 24), 5)
for name in PRESETS:
    adapter = trust_jax.make_segmentation_adapter(name)
    like = adapter.init(trust_jax.load_segmenter("model"))
    write(f"segmentation.{name}", like, like, adapter.step, inputs if name in STEPPED else ([], []))
