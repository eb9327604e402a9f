"""The time of a step of trust_plus (scanned, called and in a `Tracker`) and of ByteTrack.

python -m experiments.plus.speed
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import supervision
import trackers

from experiments.harness import Output
from experiments.plus import trials
from trust_jax import SATURATING, DetectorSpec, Tracker, make_adapter, pad_detections
from trust_jax.evaluation.report import markdown
from trust_jax.filters.arrays import stack

_FRAMES, _ROUNDS = 100, 9
_CAPACITIES = {20: 100, 200: 256}  # For each number of objects.


def measure() -> Output:
    rows = [[count, *_milliseconds(count, capacity)] for count, capacity in _CAPACITIES.items()]
    header = ["Objects", "trust_plus, scanned", "trust_plus, called", "Tracker.update", "ByteTrack"]
    table = markdown(header, rows)
    return Output(f"# Milliseconds a step\n\n{table}", {"milliseconds": rows}, None)


def _milliseconds(count: int, capacity: int) -> list[float]:
    rng = np.random.default_rng(0)
    paths = rng.uniform(0, 1800, (count, 2)) + np.multiply.outer(
        range(_FRAMES), rng.normal(0, 2, (count, 2))
    )
    boxes = np.tile(paths, 2) + np.array([0, 0, 40, 90]) + rng.normal(size=(_FRAMES, count, 4))
    given = list(zip(boxes, rng.uniform(0.75, 1, (_FRAMES, count)), strict=True))
    spec = DetectorSpec(("person",), capacity, 0, SATURATING)
    frames = [
        pad_detections(*each, [0] * count, spec=spec, image_size=(1920, 1920), time=t / 30)
        for t, each in enumerate(given)
    ]
    theirs = [supervision.Detections(box, confidence=score) for box, score in given]
    adapter = make_adapter(max_tracks=capacity)
    first = adapter.init(spec)

    stacked = jax.device_put(stack(frames))
    scan = jax.jit(lambda state, frames: jax.lax.scan(adapter.step, state, frames))

    def scanned() -> None:
        jax.block_until_ready(scan(first, stacked))

    def called() -> None:
        state = first
        for frame in frames:
            state, found = adapter.step(state, frame)
            jax.block_until_ready(found.scores)

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def updating(tracker: Any) -> float:
        return seconds(lambda: list(map(tracker.update, theirs)))

    # They take turns, so that a busy spell slows all. The median leaves out compilation.
    rounds = [
        [
            seconds(scanned),
            seconds(called),
            updating(Tracker(["person"])),
            updating(trackers.ByteTrackTracker()),
        ]
        for _ in range(_ROUNDS)
    ]
    return (1000 * np.median(rounds, axis=0) / _FRAMES).tolist()


if __name__ == "__main__":
    trials.main("speed", measure)
