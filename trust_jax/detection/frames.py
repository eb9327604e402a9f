"""Frames on their way in: padding another detector's boxes, masking bad rows, keeping time."""

from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from trust_jax.detection import boxes
from trust_jax.detection.plus import flow
from trust_jax.errors import InputError
from trust_jax.filters.arrays import select, to_simplex
from trust_jax.types import NOMINAL_INTERVAL, DetectorSpec, FrameOutputs, split_time

UNKNOWN_SIDE = 2**17
"""The width and height of an image whose size is not known. No box reaches that far."""

_MAX_INTERVAL = 3600.0  # Longer than any lifetime, and its cube is still a modest float32.
_MIN_GAP = 0.5  # Seconds. A longer interval sets the pace only if the one before was as long.
_MIN_REMAINDER_CHANGE = 1e-4  # Seconds.
_PACE_MEMORY = 32  # How many rounded intervals the pace averages over.
_MAX_VIDEO_INTERVAL = 1 / 15  # Frames that claim to be further apart are believed.
_LAPSE_MEMORY = 0.95  # Per frame.
_MAX_COORDINATE = 1e6


def pad_detections(
    boxes: ArrayLike,
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    spec: DetectorSpec,
    image_size: tuple[int, int],
    time: float | None = None,
    features: ArrayLike | None = None,
) -> FrameOutputs:
    """Pads any detector's variable-length output for one frame into `FrameOutputs`.

    Args:
        boxes: [N, 4] as x0, y0, x1, y1 in pixels. N may be 0, and at most `spec.num_queries`.
        scores: [N], from 0 to 1.
        labels: [N] indices into `spec.class_names`.
        spec: Describes the detector; the same one goes to `adapter.init`.
        image_size: Width and height.
        time: Seconds from the start of the video.
        features: [N, spec.feature_dim], unless that is 0.
    """
    scores, size = _numbers("scores", scores), _numbers("image_size", image_size)
    if size.shape != (2,) or not np.all(size > 0):
        raise InputError(f"image_size must be a width and a height, not {image_size!r}.")
    count = scores.size
    if count > spec.num_queries:
        raise InputError(f"Got {count} boxes, but spec.num_queries is {spec.num_queries}.")
    if np.any((scores < 0) | (scores > 1)):
        raise InputError(f"Scores must be from 0 to 1, not {scores.min():g} to {scores.max():g}.")
    labels = np.asarray(labels)
    if not np.isin(labels, range(spec.num_classes)).all():
        raise InputError(f"Labels must be class indices from 0 to {spec.num_classes - 1}.")

    def padded(name: str, values: ArrayLike, *row_shape: int) -> np.ndarray:
        values = _numbers(name, values)
        rows = np.zeros((spec.num_queries, *row_shape), np.float32)
        if values.shape == rows[:count].shape:
            rows[:count] = values
        elif values.size or rows[:count].size:
            raise InputError(f"Expected {name} of shape {rows[:count].shape}, not {values.shape}.")
        return rows

    labels = padded("labels", labels)
    seconds, remainder = split_time(time)
    fields: list[Any] = [
        padded("boxes", boxes, 4),
        padded("scores", scores),
        np.float32(labels[:, None] == np.arange(spec.num_classes)),
        padded("features", () if features is None else features, spec.feature_dim),
        np.zeros((spec.num_classes, spec.feature_dim), np.float32),
        size,
        seconds,
        np.True_,
        remainder,
    ]
    return FrameOutputs(*fields)


def _numbers(name: str, values: ArrayLike) -> Float[np.ndarray, "..."]:
    try:
        return np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error


def mask_malformed(
    frame: FrameOutputs, classes: int, dim: int
) -> tuple[FrameOutputs, Bool[Array, ""]]:
    """Zeroes every row that is padding, unobserved or malformed, and says if any was malformed."""
    queries = len(frame.scores)
    chex.assert_shape(
        [frame.boxes, frame.class_probs, frame.features, frame.class_embeddings],
        [(queries, 4), (queries, classes), (queries, dim), (classes, dim)],
        custom_message="The frame does not fit the spec that the state was made for.",
        exception_type=InputError,
    )
    observed = jnp.asarray(frame.observed, bool)
    motion, frame = frame.motion and flow.sound(frame.motion), frame._replace(motion=None)
    frame = FrameOutputs._make(None if f is None else jnp.asarray(f, jnp.float32) for f in frame)

    # NaN fails every comparison, and spreads through every sum.
    total = frame.class_probs.sum(axis=-1)
    sound = (
        jnp.all(jnp.abs(frame.boxes) < _MAX_COORDINATE, axis=-1)
        & jnp.all(boxes.sizes(frame.boxes) > 0, axis=-1)
        & jnp.all(frame.class_probs >= 0, axis=-1)
        & (total > 0)
        & (frame.scores > 0)
        & jnp.isfinite(frame.scores + total + jnp.sum(frame.features**2, axis=-1))
    )
    present = observed & (frame.scores != 0)
    rows = (
        frame.boxes,
        jnp.minimum(frame.scores, 1),
        to_simplex(frame.class_probs),
        frame.features,
    )
    corners, scores, probs, features = select(present & sound, rows, (jnp.zeros(()),) * 4)
    masked = FrameOutputs(
        boxes=corners,
        scores=scores,
        class_probs=probs,
        features=features,
        class_embeddings=jnp.nan_to_num(frame.class_embeddings, posinf=0, neginf=0),
        image_size=jnp.fmax(frame.image_size, 1),
        time=frame.time,
        observed=observed,
        time_remainder=frame.time_remainder,
        motion=motion,
        view=None if frame.view is None else frame.view.astype(jnp.int32),
    )
    return masked, jnp.any(present & ~sound) | ~jnp.isfinite(frame.class_embeddings).all()


class Clock(NamedTuple):
    """Turns timestamps into intervals, in seconds.

    Attributes:
        time, time_remainder: The latest frame's, if it was `timed`.
        interval: From the frame before the latest to the latest.
        pace: The stream's ordinary interval, which stands in for one that cannot be measured.
        skipped: The time spent on unobserved frames just before the latest.
        observed: Whether the detector saw the latest frame.
        lapse: The interval that recent images have shown, whatever their times claim.
    """

    time: Float[Array, ""]
    time_remainder: Float[Array, ""]
    timed: Bool[Array, ""]
    interval: Float[Array, ""]
    pace: Float[Array, ""]
    skipped: Float[Array, ""]
    observed: Bool[Array, ""]
    lapse: Float[Array, ""]

    @classmethod
    def start(cls) -> Clock:
        zero, nominal = jnp.zeros(()), jnp.asarray(NOMINAL_INTERVAL)
        return cls(zero, zero, jnp.array(False), nominal, nominal, zero, jnp.array(True), zero)

    @property
    def observed_interval(self) -> Float[Array, ""]:
        """The time between this observed frame and the last; 0 if this one was skipped."""
        return jnp.where(self.observed, self.skipped + self.interval, 0)

    def is_stale(self, seconds: float) -> Bool[Array, ""]:
        """Whether the detector has been skipping frames for longer than `seconds`."""
        return ~self.observed & (self.skipped + self.interval > seconds)

    def tick(self, frame: FrameOutputs) -> Clock:
        """A time that is missing, repeated, backwards or lost in rounding keeps the pace."""
        timed = jnp.isfinite(frame.time)
        time = jnp.where(timed, frame.time, 0)
        rounding = jnp.abs(time) * jnp.finfo(jnp.float32).eps
        # After `_replace(time=...)` the remainder belongs to another time. So it counts only if
        # rounding could have left it, and it makes an interval exact only if it has moved.
        remainder = 0.0 if frame.time_remainder is None else frame.time_remainder
        remainder = jnp.where(jnp.abs(remainder) <= rounding, remainder, 0)
        moved = remainder - self.time_remainder
        measured = jnp.minimum(time - self.time + moved, _MAX_INTERVAL)
        error = jnp.where(jnp.abs(moved) > _MIN_REMAINDER_CHANGE, 0, rounding)
        usable = timed & self.timed & (measured > 2 * error)

        # Rounded intervals are right on average, and each that is not 0 bounds the true one.
        advanced, stood = time > self.time, (time == self.time) & (self.pace < error)
        pace = jnp.where(advanced, jnp.minimum(self.pace, measured + error), self.pace)
        pace += (measured - pace) * pace / jnp.maximum(error, pace) / _PACE_MEMORY
        pace = jnp.where(timed & self.timed & (advanced | stood), pace, self.pace)
        is_gap = measured > jnp.maximum(2 * self.interval, _MIN_GAP)
        pace = jnp.where(usable, jnp.where(is_gap, self.pace, measured), pace)
        interval, lapse = jnp.where(usable, measured, pace), self.lapse
        if frame.motion:  # A folder of images has made-up times, and a time lapse has false ones.
            is_doubted = (interval < _MAX_VIDEO_INTERVAL) & ~frame.motion.cut
            apparent = flow.apparent_interval(frame.motion)
            # A camera that stops shows no interval, so one that two frames agree on is remembered.
            confirmed = jnp.minimum(apparent, self.interval)
            lapse = is_doubted * jnp.maximum(_LAPSE_MEMORY * lapse, confirmed)
            interval = jnp.maximum(interval, is_doubted * jnp.maximum(apparent, lapse))
        return Clock(
            time=time,
            time_remainder=remainder,
            timed=timed,
            interval=interval,
            pace=pace,
            skipped=jnp.where(self.observed, 0, self.skipped + self.interval),
            observed=frame.observed,
            lapse=lapse,
        )
