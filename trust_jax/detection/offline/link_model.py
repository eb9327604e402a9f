"""The odds that one piece of track continues another.

Each piece is followed to its end, and backwards to its start, in two ways. The tracker's filter
knows an object's latest motion, and a line through its recent boxes is less misled by the last few,
which an occlusion distorts. Two pieces are compared halfway through the gap between them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from trust_jax.detection import boxes
from trust_jax.detection.plus.matching import PredictionNoise, Sideways, per_coordinate, vagueness
from trust_jax.detection.plus.scores import to_logit
from trust_jax.filters.multiple_model import MultipleModel, measurement_noise, units
from trust_jax.filters.running import RunningLine, RunningMean

_MEAN_SECONDS, _LINE_SECONDS = 0.67, 0.4
_LINE_RIDGE = 0.004  # In squared seconds.


class Belief(NamedTuple):
    """What a track's boxes on one side of a box, and that box, say of its object."""

    position: Any
    velocity: Any
    error: Any  # The mean squared error so far, in box sizes.
    newness: Any  # 1 at the first box, when the velocity is unknown, and then towards 0.


class End(NamedTuple):
    """The last or the first box of a piece. The last axis of each array runs over such boxes."""

    filter: Belief
    line: Belief
    logit: Any  # The mean of its recent scores'.
    hits: Any  # How many boxes its track has on that side.
    strength: Any
    at_side: Any  # 1 at the image's left or right side, where objects come and go, and 0 inside.


class Gaps(NamedTuple):
    """What links may bridge, each from the end of one piece to the start of another."""

    end: End
    start: End
    seconds: Float[np.ndarray, " n"]
    same_track: Bool[np.ndarray, " n"]  # Whether the two are in one track now.


class Forecast(NamedTuple):
    """How one kind of `Belief` is carried across a gap, and how much a misfit there counts."""

    noise: PredictionNoise
    damping: Sideways  # Of the velocity, per second.
    freedom: float
    weight: float

    def misfit(self, end: Belief, start: Belief, gap: Any) -> tuple[Any, Any]:
        """Returns a Student's t penalty for the distance between the two, and its variance."""
        unit = units((end.position + start.position) / 2)
        travel = gap / 2 / (1 + per_coordinate(self.damping, gap) * gap)
        apart = end.position - start.position + travel * (end.velocity + start.velocity)
        variance = sum(
            self.noise.variance(side.error, side.velocity / unit, side.newness, gap, gap)
            for side in (end, start)
        )
        distance = ((apart / unit) ** 2 / variance).sum(axis=0)
        return self.weight * gap.__array_namespace__().log1p(distance / self.freedom), variance


class LinkModel(NamedTuple):
    """`experiments.plus.links` fits these by maximum likelihood."""

    filter: Forecast = Forecast(
        PredictionNoise(
            error_growth=3.6,
            jitter=0.0053,
            speed_error=0.09,
            drift=(0.016, 0.018),
            first_drift=(0.14, 0.79),
        ),
        damping=(0.21, 7.8),
        freedom=9.3,
        weight=0.98,
    )
    line: Forecast = Forecast(
        PredictionNoise(
            error_growth=5.1,
            jitter=0.017,
            speed_error=0.069,
            drift=(0.018, 0.011),
            first_drift=(0.54, 0.14),
        ),
        damping=(0.13, 0.13),
        freedom=5.7,
        weight=1.2,
    )
    bias: float = 4.8
    vagueness: float = 0.23
    gap_penalty: float = 0.54
    side_penalty: float = 0.77
    strength_weight: float = 1.2
    same_track: float = 0.36

    def log_odds(self, gaps: Gaps) -> Any:
        """Of each link, against its two pieces' ending and starting there. JAX can trace it."""
        end, start, gap, same_track = gaps
        by_filter, variance = self.filter.misfit(end.filter, start.filter, gap)
        by_line, _ = self.line.misfit(end.line, start.line, gap)
        return (
            self.bias
            - by_filter
            - by_line
            - self.vagueness * vagueness(variance)
            - self.gap_penalty * gap
            - self.side_penalty * (end.at_side + start.at_side)
            + self.strength_weight * (end.strength + start.strength)
            + self.same_track * same_track
        )


@jax.jit
def follow(
    given: Float[Array, "frames tracks 4"],
    scores: Float[Array, "frames tracks"],
    intervals: Float[Array, " frames"],
    ceiling: Float[Array, ""],
) -> End:
    """Returns each track's `End` in each frame, without `at_side`. A score of 0 is a miss."""

    def step(carry: tuple, frame: tuple) -> tuple[tuple, End]:
        (motion, means, line), (measured, score, hits, seconds) = carry, frame
        strength, born = jnp.minimum(score / ceiling, 1), (hits == 1) & (score > 0)
        noise = measurement_noise(strength, means.mean[1])
        motion = motion.predict(seconds).update(measured, noise, strength, born, seconds)
        kept = jnp.exp(-seconds / _MEAN_SECONDS)
        means = means.add(jnp.stack([to_logit(score), strength]), score > 0, kept)
        line = line.add(measured, strength**3, seconds, jnp.exp(-seconds / _LINE_SECONDS))
        position, velocity, residual = line.fit(_LINE_RIDGE)
        newness = _LINE_RIDGE / (line.time_variance + _LINE_RIDGE)
        by_filter = Belief(motion.position, motion.velocity, motion.error, 1 / hits**2)
        by_line = Belief(position, velocity, residual / units(position) ** 2, newness[0])
        return (motion, means, line), End(by_filter, by_line, means.mean[0], hits, strength, None)

    tracks = scores.shape[1]
    means = RunningMean(jnp.zeros((2, tracks)), jnp.zeros(tracks))
    start = MultipleModel.start(tracks), means, RunningLine.start((4, tracks))
    hits = jnp.cumsum(scores > 0, axis=0, dtype=scores.dtype)
    frames = boxes.to_coordinates(given), scores, hits, intervals
    return jax.lax.scan(step, start, frames)[1]
