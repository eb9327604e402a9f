"""The evidence that a box continues a track. docs/methods.md has the equations.

Arrays may be JAX's or NumPy's. Their first axis runs over a box's four coordinates, each in units
of its size.
"""

from typing import Any, NamedTuple

_USUAL_VARIANCE = 0.05**2
_MAX_LOGIT_CHANGE = 3

Sideways = tuple[float, float]
"""A value for a box's sideways motion, and one for its other three coordinates."""


def per_coordinate(values: Sideways, like: Any) -> Any:
    return like.__array_namespace__().asarray([[values[0]], *[[values[1]]] * 3])


def logit_change(before: Any, after: Any) -> Any:
    """A score falls as its object goes behind another, so it tells two crossing objects apart."""
    return abs(after - before).clip(max=_MAX_LOGIT_CHANGE)


def vagueness(variance: Any) -> Any:
    """A vague prediction fits any box, so its fit counts for this much less."""
    return variance.__array_namespace__().log(variance / _USUAL_VARIANCE).sum(axis=0)


class PredictionNoise(NamedTuple):
    """How fast a prediction loses its certainty, in the tracker and in offline linking."""

    error_growth: float  # Of the recent error, per second without a box.
    jitter: float
    speed_error: float  # The share of the predicted travel that may be wrong.
    drift: Sideways  # Per square root of a second without a box.
    first_drift: Sideways  # The same for a new track, whose velocity is unknown.

    def variance(self, error: Any, speed: Any, newness: Any, missed: Any, elapsed: Any) -> Any:
        """Of a prediction `elapsed` seconds ahead, of which the track was `missed` for some."""
        return (
            error * (1 + self.error_growth * missed)
            + self.jitter**2
            + (self.speed_error * speed * elapsed) ** 2
            + per_coordinate(self.drift, error) ** 2 * missed
            + per_coordinate(self.first_drift, error) ** 2 * newness * elapsed
        )


class MatchModel(NamedTuple):
    """The weights of a match's gain."""

    freedom: float  # The degrees of freedom of the Student's t distribution of errors.
    bias: float
    each_error: tuple[float, float, float, float]
    joint_error: float
    vagueness: float
    overlap: float
    distance: float
    logit_change: float
    other_class: float

    def gain(
        self, squares: Any, variance: Any, overlap: Any, logit_change: Any, same_class: Any
    ) -> Any:
        """Log odds, in effect: positive where the boxes are worth matching.

        Args:
            squares: The squared differences of their coordinates.
            variance: What is expected of those.
            overlap: Their IoU.
            logit_change: The size of the difference between their scores' logits.
            same_class: The probability that their classes agree.
        """
        xp = overlap.__array_namespace__()
        errors = [squares[i] * (1 / (self.freedom * variance[i])) for i in range(4)]
        return (
            self.bias
            - sum(weight * xp.log(1 + x) for weight, x in zip(self.each_error, errors, strict=True))
            - self.joint_error * xp.log(1 + sum(errors))
            - self.vagueness * vagueness(variance)
            + self.overlap * overlap
            - self.distance * xp.sqrt(squares[0] + squares[1])
            - self.logit_change * logit_change
            - self.other_class * (1 - same_class)
        )
