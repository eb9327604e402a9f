"""A multiple-model Kalman filter and smoother for boxes, which finds each track's motion noise.

Each track runs several Kalman filters, from sluggish to agile, and averages them by how well each
has been predicting its boxes. The gain that predicts best also filters best, so the detector's
noise level need not be known. Coordinates are the centre and the logarithm of the size, which
therefore stays positive. Variances are in units of the measurement's.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from trust_jax.filters import kalman
from trust_jax.filters.arrays import TINY
from trust_jax.filters.running import RunningMean, two_sided_sum

Coordinates = Float[Array, "*frames 4 tracks"]
PerModel = Float[Array, "*frames models 4 tracks"]
PerTrack = Float[Array, "frames tracks"]
Steering = tuple[Coordinates, PerTrack]
"""Each track's measured velocity from each frame to the next, and its variance."""

# Variance of the velocity per second. Sizes change more abruptly than centres do.
VELOCITY_NOISE = np.outer([1, 30, 900, 27_000], [1, 1, 4, 4]).astype(np.float32)[..., None]
# The exponent gives each model the same start on its own time scale, noise ** (-1/3).
START_VELOCITY_VARIANCE = 7 * VELOCITY_NOISE ** (2 / 3)

NOISE_POWER = 3.0

_FILTER_SECONDS, _SMOOTHER_SECONDS = 1.0, 2.0  # How long a model's errors count against it.
_STEERED_DRIFT = 5.0  # Variance per second: flow errs in the same way from frame to frame.
_MAX_ERROR = 0.1  # One wrong match must not decide the model.
_PRIOR_BOXES = 4  # The stream's mean error is each track's prior, and counts as this many boxes.


def measurement_noise(score: Float[Array, "*n"], usual: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """A box's variance: it grows as the box's score falls below its track's `usual`."""
    return ((usual + 0.05) / (score + 0.05)) ** NOISE_POWER


_FARTHEST = 1e6  # In pixels.
_LOWEST = np.array([[-_FARTHEST], [-_FARTHEST], [-10], [-10]], np.float32)
_HIGHEST = np.array([[_FARTHEST], [_FARTHEST], [15], [15]], np.float32)


def units(coordinates: Any) -> Any:
    """The size of a box along each of its coordinates: width, height, 1 and 1."""
    xp = coordinates.__array_namespace__()
    size = xp.exp(coordinates[..., 2:, :].clip(-7, 14))
    return xp.concat([size, xp.ones_like(size)], axis=-2)


def prediction_errors(predicted: PerModel, measured: Coordinates) -> PerModel:
    """Squared errors, relative to the box's size."""
    relative = (predicted - measured[..., None, :, :]) / units(measured)[..., None, :, :]
    return jnp.minimum(relative**2, _MAX_ERROR)


def blend(values: PerModel, errors: PerModel, stream_error: PerModel) -> Coordinates:
    """Averages over the models, by the inverse fourth power of their summed errors."""
    weights = (errors + _PRIOR_BOXES * stream_error + 1e-6) ** -4
    weights /= weights.sum(axis=-3, keepdims=True)
    return jnp.sum(weights * values, axis=-3)


def _predict(motion: kalman.Motion, seconds: Array, is_steered: bool) -> kalman.Motion:
    """A measured velocity is a mean over the interval, so it may change only between intervals."""
    if not is_steered:
        return kalman.predict(motion, seconds, 0, VELOCITY_NOISE)
    motion = kalman.predict(motion, seconds, _STEERED_DRIFT, 0)
    return motion._replace(velocity_variance=motion.velocity_variance + seconds * VELOCITY_NOISE)


class MultipleModel(NamedTuple):
    """Every model's belief about every track, and its recent errors."""

    models: kalman.Motion
    errors: PerModel
    weight: Float[Array, " tracks"]  # Of the boxes in `errors`.
    stream_error: RunningMean

    @classmethod
    def start(cls, tracks: int) -> MultipleModel:
        zeros = jnp.zeros((*VELOCITY_NOISE.shape[:2], tracks))
        stream_error = RunningMean(zeros[..., :1], jnp.zeros(()))
        return cls(kalman.start(zeros, 1, 1), zeros, jnp.zeros(tracks), stream_error)

    @property
    def position(self) -> Coordinates:
        return blend(self.models.position, self.errors, self.stream_error.mean)

    @property
    def velocity(self) -> Coordinates:
        return blend(self.models.velocity, self.errors, self.stream_error.mean)

    @property
    def error(self) -> Coordinates:
        """The mean squared error of the recent predictions, relative to the box's size."""
        prior = self.stream_error.mean
        total = blend(self.errors + _PRIOR_BOXES * prior, self.errors, prior)
        return total / (self.weight + _PRIOR_BOXES)

    def slowed(self, kept: Coordinates) -> MultipleModel:
        return self._replace(models=self.models._replace(velocity=kept * self.models.velocity))

    def redirected(
        self, measured: Coordinates, leapt: Bool[Array, " tracks"], seconds: Float[Array, ""]
    ) -> MultipleModel:
        """Moves centres that `leapt` onto their boxes, at the velocity that took them there."""
        moved = leapt & (np.arange(4) < 2)[:, None]
        velocity = self.velocity + (measured - self.position) / (seconds + TINY)
        models = self.models._replace(
            position=jnp.where(moved, measured, self.models.position),
            velocity=jnp.where(moved, velocity, self.models.velocity),
        )
        return self._replace(models=models)

    def predict(
        self, seconds: Float[Array, "#tracks"], steering: Steering | None = None
    ) -> MultipleModel:
        """Moves on by `seconds`, in which `steering` may have measured the velocities."""
        models = kalman.update_velocity(self.models, *steering) if steering else self.models
        return self._replace(models=_predict(models, seconds, bool(steering)))

    def warp(self, zoom: Float[Array, " 2"], shift: Float[Array, "2 #tracks"]) -> MultipleModel:
        """Moves every box to `zoom` x box + `shift`, as the camera did."""
        factor = jnp.concatenate([zoom, jnp.ones(2)])[:, None]
        growth = jnp.broadcast_to(jnp.log(zoom)[:, None], shift.shape)
        moved = factor * self.models.position + jnp.concatenate([shift, growth])
        # A dashcam zooms in for ever. Whatever no box corrects, as a free slot, would overflow.
        moved = jnp.clip(moved, _LOWEST, _HIGHEST)
        velocity = jnp.clip(factor * self.models.velocity, -_FARTHEST, _FARTHEST)
        return self._replace(models=self.models._replace(position=moved, velocity=velocity))

    def update(
        self,
        measured: Coordinates,
        noise: Float[Array, " tracks"],
        weight: Float[Array, " tracks"],
        born: Bool[Array, " tracks"],
        seconds: Float[ArrayLike, ""],
    ) -> MultipleModel:
        """Takes in one frame's boxes, `seconds` after the last.

        Args:
            measured: The boxes.
            noise: Their variances.
            weight: How far each box counts in judging the models; 0 where a track has none.
            born: The tracks that start afresh from their box.
            seconds: Older errors fade over this time.
        """
        kept = jnp.exp(-jnp.asarray(seconds) / _FILTER_SECONDS)
        weight = jnp.where(born, 0, weight)
        errors = weight * prediction_errors(self.models.position, measured)
        started = kalman.start(jnp.broadcast_to(measured, errors.shape), 1, START_VELOCITY_VARIANCE)
        updated = kalman.update(self.models, measured, noise)
        motion = kalman.where(born, started, kalman.where(weight > 0, updated, self.models))
        pooled_weight = jnp.sum(weight**2)
        pooled = jnp.sum(weight * errors, axis=-1, keepdims=True) / (pooled_weight + TINY)
        return MultipleModel(
            motion,
            jnp.where(born, 0, kept * self.errors + errors),
            jnp.where(born, 0, kept * self.weight + weight),
            self.stream_error.add(pooled, pooled_weight, kept),
        )


def smooth_motion(
    measured: Coordinates,
    noise: PerTrack,
    weight: PerTrack,
    intervals: Float[Array, " frames"],
    steering: Steering | None = None,
    caution: Float[ArrayLike, ""] = 1.0,
) -> tuple[Coordinates, Coordinates]:
    """Returns each track's path, and where its other boxes alone put it in each frame.

    The arguments are those of `MultipleModel.update`, over frames. Paths cover all frames: they run
    straight before a track's first box and after its last.

    A detector errs alike in neighbouring frames, which flatters agile models. So for the path, each
    model's errors count `caution` times as much as those of the next more sluggish one.
    """
    path = rts(measured, noise, weight > 0, intervals, steering)
    own = measured[:, None]
    # The smoother is linear, so a leave-one-out residual is residual / (1 - leverage).
    leverage = jnp.minimum(path.position_variance / noise[:, None, None], 0.999)
    left_out = own + (path.position - own) / (1 - leverage)

    times, weight = jnp.cumsum(intervals), weight[:, None, None]
    errors = weight * jnp.where(weight > 0, prediction_errors(left_out, measured), 0)
    summed = functools.partial(two_sided_sum, times=times, seconds=_SMOOTHER_SECONDS)
    stream_error = RunningMean(
        *(summed(jnp.sum(weight * x, axis=-1, keepdims=True)) for x in (errors, weight))
    ).mean
    errors = summed(errors)
    handicap = jnp.power(caution, jnp.arange(len(VELOCITY_NOISE)))[:, None, None]
    cautious = blend(path.position, handicap * errors, handicap * stream_error)
    return cautious, blend(left_out, errors, stream_error)


def rts(
    measured: Coordinates,
    noise: PerTrack,
    seen: Bool[Array, "frames tracks"],
    intervals: Float[Array, " frames"],
    steering: Steering | None = None,
) -> kalman.Motion:
    """The Rauch-Tung-Striebel smoother under each model. `intervals[t]` leads up to frame t."""
    shape = (len(VELOCITY_NOISE), *measured.shape[1:])
    started = jnp.cumsum(seen, axis=0) > 0

    def forward(motion: kalman.Motion, frame: tuple) -> tuple[kalman.Motion, kalman.Motion]:
        box, variance, has_box, was_started, seconds, steer = frame
        motion = _predict(motion, seconds, bool(steer))
        motion = kalman.where(has_box, kalman.update(motion, box, variance), motion)
        fresh = kalman.start(jnp.broadcast_to(box, shape), variance, START_VELOCITY_VARIANCE)
        motion = kalman.where(was_started, motion, fresh)
        motion = kalman.update_velocity(motion, *steer) if steer else motion
        return motion, motion

    def backward(later: kalman.Motion, frame: tuple) -> tuple[kalman.Motion, kalman.Motion]:
        filtered, is_started, seconds, steer = frame
        predicted = _predict(filtered, seconds, bool(steer))
        earlier = later
        if steer:
            spread = later.velocity_variance + seconds * VELOCITY_NOISE
            drifted = later._replace(covariance=0 * spread, velocity_variance=spread)
            earlier = kalman.update_velocity(drifted, *steer)
        before_birth = earlier._replace(position=later.position - seconds * earlier.velocity)
        smoothed = kalman.smooth(filtered, predicted, later, seconds)
        smoothed = kalman.where(is_started, smoothed, before_birth)
        return smoothed, smoothed

    was_started = jnp.cumsum(seen, axis=0) > seen
    blank = kalman.start(jnp.zeros(shape), 1, 1)
    frames = measured, noise, seen, was_started, intervals, steering
    last, filtered = jax.lax.scan(forward, blank, frames)
    # A step of no time from the last frame to itself lets one scan cover every frame.
    ahead = jnp.append(intervals[1:], 0)
    return jax.lax.scan(backward, last, (filtered, started, ahead, steering), reverse=True)[1]
