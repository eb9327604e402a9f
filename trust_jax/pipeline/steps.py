"""What a method's answers pass through on their way to a results folder."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from trust_jax.detection.offline.window import Window
from trust_jax.types import Detections, Image


class Step(NamedTuple):
    """One frame's result, on the host.

    Attributes:
        time: Seconds, in float64.
        detector_scores: Each query's score before adaptation.
        detections: The method's answer, without its `class_probs`.
        image: None when replaying, and after smoothing.
        state: The method's state after this frame; None inside a scanned chunk.
    """

    time: float
    detector_scores: Float[np.ndarray, " queries"]
    detections: Detections
    image: Image | None = None
    state: Any = None


class Backlog(NamedTuple):
    """The frames of an offline run that the method has seen and the smoother still holds."""

    window: Window = Window()
    times: tuple[float, ...] = ()
    detector_scores: tuple[Float[np.ndarray, " queries"], ...] = ()


class Batch(NamedTuple):
    """Steps that are ready to be written and, if `state` is not None, how to go on after them."""

    steps: Iterable[Step]
    state: Any = None
    backlog: Backlog | None = None


def at_once(steps: Iterable[Step]) -> Iterator[Batch]:
    """Passes each step on as it comes."""
    return (Batch([step], step.state) for step in steps)


def with_hindsight(steps: Iterable[Step], backlog: Backlog) -> Iterator[Batch]:
    """The offline pass. It drops the pictures: decoding them again costs less than holding them."""
    for step in steps:
        window, finished = backlog.window.push(step.detections)
        times = (*backlog.times, step.time)
        scores = (*backlog.detector_scores, step.detector_scores)
        backlog = Backlog(window, times[len(finished) :], scores[len(finished) :])
        yield Batch(map(Step, times, scores, finished), step.state, backlog)
    # Without a state, so that a longer run goes on from before the video seemed to end.
    yield Batch(map(Step, backlog.times, backlog.detector_scores, backlog.window.flush()))
