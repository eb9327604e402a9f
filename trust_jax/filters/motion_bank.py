"""Box filtering whose motion noise suits each track, from a still crowd to oncoming traffic.

Each track runs several Kalman filters, from sluggish to agile, and averages them by how well each
has been predicting its boxes. The gain that predicts best also filters best, so the detector's
noise level need not be known. Coordinates are the centre and the logarithm of the size, which
therefore stays positive. Variances are in units of the measurement's.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from trust_jax.filters import kalman
from trust_jax.filters.arrays import TINY
from trust_jax.filters.running import RunningMean

Coordinates = Float[Array, "*frames 4 tracks"]
PerModel = Float[Array, "*frames models 4 tracks"]

# Variance of the velocity per second. Sizes change more abruptly than centres do.
VELOCITY_NOISE = np.outer([1, 30, 900, 27_000], [1, 1, 4, 4]).astype(np.float32)[..., None]
# The exponent gives each model the same start on its own time scale, noise ** (-1/3).
START_VELOCITY_VARIANCE = 7 * VELOCITY_NOISE ** (2 / 3)
ERROR_SECONDS = 1.0

_MAX_ERROR = 0.1  # One wrong match must not decide the model.
_BORROWED_BOXES = 4  # A track starts with this many boxes' worth of the stream's errors.


def measurement_noise(score: Float[Array, "*n"], usual: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """A box that scores under its track's `usual` is placed less well."""
    return ((usual + 0.05) / (score + 0.05)) ** 1.3


def prediction_errors(predicted: PerModel, measured: Coordinates) -> PerModel:
    """Squared errors, relative to the box's size."""
    size = jnp.exp(measured[..., 2:, :])
    unit = jnp.concatenate([size, jnp.ones_like(size)], axis=-2)
    relative = (predicted - measured[..., None, :, :]) / unit[..., None, :, :]
    return jnp.minimum(relative**2, _MAX_ERROR)


def blend(values: PerModel, errors: PerModel, stream_error: PerModel) -> Coordinates:
    """Averages over the models, by the inverse fourth power of their summed errors."""
    weights = (errors + _BORROWED_BOXES * stream_error + 1e-6) ** -4
    weights /= weights.sum(axis=-3, keepdims=True)
    return jnp.sum(weights * values, axis=-3)


class MotionBank(NamedTuple):
    models: kalman.Motion
    errors: PerModel
    stream_error: RunningMean

    @classmethod
    def start(cls, tracks: int) -> "MotionBank":
        zeros = jnp.zeros((*VELOCITY_NOISE.shape[:2], tracks))
        return cls(kalman.start(zeros, 1, 1), zeros, RunningMean(zeros[..., :1], jnp.zeros(())))

    @property
    def position(self) -> Coordinates:
        return blend(self.models.position, self.errors, self.stream_error.mean)

    @property
    def velocity(self) -> Coordinates:
        return blend(self.models.velocity, self.errors, self.stream_error.mean)

    def predict(self, seconds: Float[Array, "#tracks"]) -> "MotionBank":
        return self._replace(models=kalman.predict(self.models, seconds, 0, VELOCITY_NOISE))

    def shift(self, offset: Float[Array, " 2"]) -> "MotionBank":
        """Moves every centre, as the camera did."""
        moved = self.models.position + jnp.pad(offset, (0, 2))[:, None]
        return self._replace(models=self.models._replace(position=moved))

    def update(
        self,
        measured: Coordinates,
        noise: Float[Array, " tracks"],
        weight: Float[Array, " tracks"],
        born: Bool[Array, " tracks"],
        seconds: Float[ArrayLike, ""],
    ) -> "MotionBank":
        """Takes in one frame's boxes, `seconds` after the last.

        Args:
            measured: The boxes.
            noise: Their variances.
            weight: How far each box counts in judging the models; 0 where a track has none.
            born: The tracks that start afresh from their box.
            seconds: Older errors fade over this time.
        """
        kept = jnp.exp(-jnp.asarray(seconds) / ERROR_SECONDS)
        weight = jnp.where(born, 0, weight)
        errors = weight * prediction_errors(self.models.position, measured)
        started = kalman.start(jnp.broadcast_to(measured, errors.shape), 1, START_VELOCITY_VARIANCE)
        updated = kalman.update(self.models, measured, noise)
        motion = kalman.where(born, started, kalman.where(weight > 0, updated, self.models))
        pooled_weight = jnp.sum(weight**2)
        pooled = jnp.sum(weight * errors, axis=-1, keepdims=True) / (pooled_weight + TINY)
        return MotionBank(
            motion,
            jnp.where(born, 0, kept * self.errors + errors),
            self.stream_error.add(pooled, pooled_weight, kept),
        )
