"""The evidence that two boxes show one object, for the tracker and for offline linking.

docs/methods.md has the equations. Arrays may be JAX's or NumPy's. Their first axis runs over a
box's four coordinates, each in units of its size.
"""

from typing import Any, NamedTuple

_USUAL_VARIANCE = 0.05**2
_MAX_LOGIT_CHANGE = 3


class MatchModel(NamedTuple):
    """The fitted constants of a prediction's variance, and the weights of a match's gain."""

    error_growth: float  # Of the recent error, per second without a box.
    jitter: float
    speed_error: float  # The share of the predicted travel that may be wrong.
    drift: float  # Per square root of a second without a box.
    first_drift: tuple[float, float]  # The same for a new track: sideways, and in other ways.
    freedom: float  # The degrees of freedom of the Student's t distribution of errors.
    bias: float
    each_error: tuple[float, float, float, float]
    joint_error: float
    vagueness: float
    overlap: float
    distance: float
    logit_change: float
    other_class: float

    def variance(self, error: Any, speed: Any, hits: Any, missed: Any, elapsed: Any) -> Any:
        """Of a prediction `elapsed` seconds ahead, of which the track was `missed` for some."""
        sideways, other = self.first_drift
        first = error.__array_namespace__().asarray([[sideways], [other], [other], [other]])
        return (
            error * (1 + self.error_growth * missed)
            + self.jitter**2
            + (self.speed_error * speed * elapsed) ** 2
            + self.drift**2 * missed
            + (first / hits) ** 2 * elapsed
        )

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
            - self.vagueness * xp.log(variance / _USUAL_VARIANCE).sum(axis=0)
            + self.overlap * overlap
            - self.distance * xp.sqrt(squares[0] + squares[1])
            - self.logit_change * logit_change
            - self.other_class * (1 - same_class)
        )


def logit_change(before: Any, after: Any) -> Any:
    """A score falls as its object goes behind another, so it tells two crossing objects apart."""
    return abs(after - before).clip(max=_MAX_LOGIT_CHANGE)
