"""Reads the motion of the camera, and of each box, out of a frame's optical flow."""

from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, ArrayLike, Float

from trust_jax.detection import boxes
from trust_jax.errors import InputError
from trust_jax.filters.arrays import TINY
from trust_jax.filters.multiple_model import Steering
from trust_jax.types import MOTION_GRID, PixelMotion

Size = Float[Array, " 2"]
Points = Float[Array, "2 *points"]

CELL_CENTRES: Any = ((np.indices(MOTION_GRID).T + 0.5) / MOTION_GRID).T[::-1].astype(np.float32)
"""The x and the y of each cell, in image widths and heights."""

ADRIFT = 0.95
"""Above this `1 - BoxMotion.quality`, the pixels do not hold on to a box."""

# A box is sampled in its middle half, since its corners are mostly background.
_IN_BOX: Any = np.mgrid[-0.25:0.25:5j, -0.25:0.25:5j].astype(np.float32).reshape(2, -1, 1)
_CAMERA_CELLS = np.s_[1::3, 1::3]
_MAX_MISMATCH = 0.6  # Flow that explains the pixels no better than this is ignored.
_ROUNDS, _PIXEL_NOISE = 3, 0.1
_LEAST_NOISE, _SCATTER_NOISE, _MAX_VARIANCE = 0.05, 3e4, 1e12


class Similarity(NamedTuple):
    """A point p moves by shift + growth p + turn p', where p' is p turned by a right angle."""

    shift: Float[Array, "2 ..."]
    growth: Float[Array, " *fits"]
    turn: Float[Array, " *fits"]

    def at(self, points: Points) -> Points:
        """How far it moves each point."""
        (x, y), (dx, dy) = points, self.shift
        return jnp.stack(
            [dx + self.growth * x - self.turn * y, dy + self.growth * y + self.turn * x]
        )

    def without_growth(self) -> Similarity:
        return self._replace(growth=jnp.zeros(()))


class BoxMotion(NamedTuple):
    """What the pixels inside each box did.

    Attributes:
        change: Of its coordinates: the centre, and the logarithm of the size.
        noise: The variance that it adds to the box each second, in units of the detector's.
        quality: From 0 to 1, how well the flow explains the box's pixels.
    """

    change: Float[Array, "4 boxes"]
    noise: Float[Array, " boxes"]
    quality: Float[Array, " boxes"]


def sound(motion: PixelMotion) -> PixelMotion:
    """In float32. A cell with a malformed value counts as unexplained, as do all at a cut."""
    shapes = [(*MOTION_GRID, 2), MOTION_GRID, MOTION_GRID, (*MOTION_GRID, 3), ()]
    chex.assert_shape(list(motion), shapes, exception_type=InputError)
    flow, mismatch, textured, colour, cut = (jnp.asarray(field, jnp.float32) for field in motion)
    colour = jnp.nan_to_num(colour).clip(0, 255).astype(jnp.uint8)
    is_sound = (cut == 0) & jnp.all(jnp.abs(flow) <= 1, axis=-1) & (mismatch >= 0)
    mismatch = jnp.where(is_sound, jnp.minimum(mismatch, 1), 1)
    return PixelMotion(
        jnp.where(is_sound[..., None], flow, 0), mismatch, textured > 0, colour, cut > 0
    )


def camera_trust(motion: PixelMotion) -> Float[Array, ""]:
    """1 where the flow explains the image, and 0 where it has lost track or has little to go by."""
    enough = jnp.clip(8 * motion.textured.mean(dtype=jnp.float32) - 2, 0, 1)
    return enough * jnp.clip(4 - 8 * motion.mismatch.mean(), 0, 1)


def apparent_interval(motion: PixelMotion) -> Float[Array, ""]:
    """Up to a second, for images that differ more than two frames of ordinary video can."""
    parallax = jnp.abs(motion.flow - motion.flow.mean(axis=(0, 1))).sum(axis=-1).mean()
    return jnp.clip(parallax / 0.015 - 1, 0, 1) * jnp.clip(10 * motion.mismatch.mean() - 2, 0, 1)


def of_camera(motion: PixelMotion, size: Size) -> Similarity:
    """The pan, zoom and roll that most of the image agrees on."""
    points: Any = CELL_CENTRES[:, *_CAMERA_CELLS].reshape(2, -1) * size[:, None]
    moves = (motion.flow[_CAMERA_CELLS] * size).reshape(-1, 2).T
    fit, *_ = _fit(points, moves, _weights(motion)[_CAMERA_CELLS].ravel(), turns=True)
    return Similarity._make(camera_trust(motion) * each for each in fit)


def of_boxes(motion: PixelMotion, size: Size, before: Float[Array, "boxes 4"]) -> BoxMotion:
    """Follows boxes from the frame before into this one."""
    offsets = _IN_BOX * boxes.sizes(before).T[:, None]
    x, y = (boxes.centres(before).T[:, None] + offsets) / size[:, None, None]
    cells = [y * MOTION_GRID[0] - 0.5, x * MOTION_GRID[1] - 0.5]
    dx, dy, weights = (
        map_coordinates(field, cells, order=1, mode="nearest")
        for field in (motion.flow[..., 0], motion.flow[..., 1], _weights(motion))
    )
    weights *= (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)
    half_cell = jnp.sqrt(size.prod() / np.prod(MOTION_GRID)) / 2
    moves = jnp.stack([dx * size[0], dy * size[1]])
    fit, scatter, inliers = _fit(offsets, moves, weights, stiffness=half_cell)
    # What is left over stretches each axis apart, as when a car shows more of its side.
    stretch = jnp.sum(inliers * offsets * (moves - fit.at(offsets)), axis=1)
    stretch /= jnp.sum(inliers * offsets**2, axis=1) + half_cell**2
    growth, quality = jnp.log1p(jnp.clip(fit.growth + stretch, -0.5, 0.5)), weights.mean(axis=0)
    # Points that disagree are on two objects, as where one person passes another.
    noise = _LEAST_NOISE + _SCATTER_NOISE * scatter / (boxes.area(before) + 1)
    return BoxMotion(jnp.vstack([fit.shift, growth]), noise / (quality**2 + 1e-9), quality)


def steering(change: Array, noise: Array, seconds: Array, missed_for: Array) -> Steering:
    """Turns a `BoxMotion` into a measurement of velocity.

    A missed object may be hidden, and its box's pixels then belong to whatever hides it.
    """
    is_usable = (missed_for == 0) & (seconds > 0)
    variance = jnp.where(is_usable, jnp.minimum(noise / seconds, _MAX_VARIANCE), _MAX_VARIANCE)
    return jnp.where(is_usable[..., None, :], change / seconds[..., None], 0), variance


def _weights(motion: PixelMotion) -> Float[Array, "rows columns"]:
    return motion.textured * jnp.maximum(1 - motion.mismatch / _MAX_MISMATCH, 0) ** 2


def _fit(
    points: Points, moves: Points, given: Array, stiffness: ArrayLike = 0, turns: bool = False
) -> tuple[Similarity, Float[Array, " *fits"], Float[Array, "points ..."]]:
    """Iteratively reweighted least squares. Returns the fit, its mean square error and the weights.

    Points that spread less than `stiffness` cannot show a growth, so it is shrunk towards 0.
    """
    weights = given = given + 1e-6
    for _ in range(_ROUNDS):
        weights /= weights.sum(axis=0)
        centre, mean = (jnp.sum(weights * each, axis=1) for each in (points, moves))
        (x, y), (dx, dy) = points - centre[:, None], moves - mean[:, None]
        extent = jnp.sum(weights * (x**2 + y**2), axis=0) + jnp.square(stiffness) + TINY
        growth = jnp.sum(weights * (x * dx + y * dy), axis=0) / extent
        turn = jnp.sum(weights * (x * dy - y * dx), axis=0) / extent if turns else jnp.zeros(())
        fit = Similarity(Similarity(mean, growth, turn).at(-centre), growth, turn)
        errors = jnp.sum((moves - fit.at(points)) ** 2, axis=0)
        scatter = jnp.sum(weights * errors, axis=0)
        weights = given / (errors + scatter / 4 + _PIXEL_NOISE)
    return fit, scatter, weights / weights.sum(axis=0)
