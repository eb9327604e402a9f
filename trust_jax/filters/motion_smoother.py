"""The motion bank with hindsight: an RTS smoother per model, judged by leave-one-out error."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from trust_jax.filters import kalman
from trust_jax.filters.motion_bank import (
    START_VELOCITY_VARIANCE,
    VELOCITY_NOISE,
    Coordinates,
    blend,
    prediction_errors,
)
from trust_jax.filters.running import RunningMean, two_sided_sum

PerTrack = Float[Array, "frames tracks"]

_ERROR_SECONDS = 2.0


def smooth_motion(
    measured: Coordinates, noise: PerTrack, weight: PerTrack, intervals: Float[Array, " frames"]
) -> tuple[Coordinates, Coordinates]:
    """Returns each track's path, and where its other boxes alone put it in each frame.

    The arguments are those of `MotionBank.update`, over frames. Paths cover every frame: they run
    straight before a track's first box and after its last.
    """
    path = rts(measured, noise, weight > 0, intervals)
    own = measured[:, None]
    # The smoother is linear, so a box's own pull on the path can be divided out.
    pull = jnp.minimum(path.position_variance / noise[:, None, None], 0.999)
    left_out = own + (path.position - own) / (1 - pull)

    times, weight = jnp.cumsum(intervals), weight[:, None, None]
    errors = weight * jnp.where(weight > 0, prediction_errors(left_out, measured), 0)
    summed = functools.partial(two_sided_sum, times=times, seconds=_ERROR_SECONDS)
    stream_error = RunningMean(
        *(summed(jnp.sum(weight * x, axis=-1, keepdims=True)) for x in (errors, weight))
    ).mean
    errors = summed(errors)
    return blend(path.position, errors, stream_error), blend(left_out, errors, stream_error)


def rts(
    measured: Coordinates,
    noise: PerTrack,
    seen: Bool[Array, "frames tracks"],
    intervals: Float[Array, " frames"],
) -> kalman.Motion:
    """Smooths under every model of the bank. `intervals[t]` leads up to frame t."""
    shape = (len(VELOCITY_NOISE), *measured.shape[1:])
    started = jnp.cumsum(seen, axis=0) > 0

    def forward(motion: kalman.Motion, frame: tuple) -> tuple[kalman.Motion, kalman.Motion]:
        box, variance, has_box, was_started, seconds = frame
        motion = kalman.predict(motion, seconds, 0, VELOCITY_NOISE)
        motion = kalman.where(has_box, kalman.update(motion, box, variance), motion)
        fresh = kalman.start(jnp.broadcast_to(box, shape), variance, START_VELOCITY_VARIANCE)
        motion = kalman.where(was_started, motion, fresh)
        return motion, motion

    def backward(later: kalman.Motion, frame: tuple) -> tuple[kalman.Motion, kalman.Motion]:
        filtered, is_started, seconds = frame
        predicted = kalman.predict(filtered, seconds, 0, VELOCITY_NOISE)
        before_birth = later._replace(position=later.position - seconds * later.velocity)
        smoothed = kalman.smooth(filtered, predicted, later, seconds)
        smoothed = kalman.where(is_started, smoothed, before_birth)
        return smoothed, smoothed

    was_started = jnp.cumsum(seen, axis=0) > seen
    blank = kalman.start(jnp.zeros(shape), 1, 1)
    last, filtered = jax.lax.scan(forward, blank, (measured, noise, seen, was_started, intervals))
    # A step of no time from the last frame to itself lets one scan cover every frame.
    ahead = jnp.append(intervals[1:], 0)
    return jax.lax.scan(backward, last, (filtered, started, ahead), reverse=True)[1]
