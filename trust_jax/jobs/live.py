"""Keeps up with a camera: every frame gets boxes, while the detector runs at its own pace.

A state is immutable, so a late answer needs no special treatment. The method goes back to its state
before the frame that the detector took, takes the answer there, and steps through the frames since.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import TYPE_CHECKING, Any

import jax

from trust_jax.devices import on_host
from trust_jax.jobs.passes import Found, Planner, Shot
from trust_jax.types import Detections, FrameOutputs

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector

Step = Callable[[Any, FrameOutputs], tuple[Any, Detections]]
Adapted = tuple[Shot, FrameOutputs, Detections, Any]
"""A frame, the detector's outputs, the method's detections and its next state."""


def run_live(
    detector: Detector,
    step: Step,
    state: Any,
    frames: Iterable[Shot],
    planner: Planner,
    fps: float,
) -> Iterator[Adapted]:
    """Yields each frame as it comes. Its outputs are those of the pass that has just ended, if any.

    A frame waits for its own pass only if the detector is quicker than the camera. The first waits
    too, while everything compiles.
    """
    since: deque[Found] = deque()  # The frames after the one that is in the network.
    step, pass_seconds = on_host()(step), 0.0

    def caught_up(state: Any, planner: Planner) -> Any:
        while since:
            shot, skipped = since.popleft()
            state, _ = step(state, skipped)
            planner.is_due(shot, skipped)
        return state

    def answer(shot: Shot, state: Any, planner: Planner) -> tuple[Any, ...]:
        nonlocal pass_seconds
        started = monotonic()
        outputs = planner.run(detector, shot)
        state, detections = jax.block_until_ready(step(state, outputs))
        pass_seconds = monotonic() - started
        return outputs, detections, caught_up(state, planner), planner

    # Passes are at least K frames apart, but any frame may have one.
    spacing, planner.every = (1, "auto") if planner.every == "auto" else (planner.every, 1)
    running: Future | None = None
    allowed_from = 0
    with ThreadPoolExecutor(max_workers=1) as pool:
        for shot in frames:
            outputs = skipped = planner.unseen(detector, shot)
            if running and running.done():
                outputs, _, state, theirs = running.result()
                state = caught_up(state, theirs)
                planner.schedule, running = theirs.schedule, None
            is_due = planner.is_due(shot, skipped)
            if running:
                since.append((Shot(shot.number, shot.time), skipped))
            elif is_due and shot.number >= allowed_from:
                allowed_from = shot.number + spacing
                if pass_seconds < 1 / fps:
                    outputs, detections, state, _ = answer(shot, state, planner)
                    yield shot, outputs, detections, state
                    continue
                running = pool.submit(answer, shot, state, dataclasses.replace(planner))
            state, detections = step(state, skipped)
            yield shot, outputs, detections, state
    if running:
        running.result()  # It comes too late to be shown, but its error must not be lost.
