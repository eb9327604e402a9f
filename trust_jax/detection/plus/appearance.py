"""The colours of a box's upper and lower halves, which tell crossing objects apart."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from trust_jax.detection import boxes
from trust_jax.filters.running import RunningMean
from trust_jax.types import MOTION_GRID, PixelMotion

MEMORY_SECONDS = 0.5

_IN_BOX: Any = np.mgrid[-0.27:0.27:4j, -0.1:0.1:2j].astype(np.float32).reshape(2, 2, 4, 1)
_WEIGHT, _USUAL_DISTANCE, _MAX_DISTANCE = 25.0, 0.06, 0.2


def colours(motion: PixelMotion, size: Array, found: Float[Array, "n 4"]) -> Float[Array, "6 n"]:
    """RGB from 0 to 1, for each half."""
    points = (
        boxes.centres(found).T[::-1, None, None] + _IN_BOX * boxes.sizes(found).T[::-1, None, None]
    )
    cells = [points[axis] / size[1 - axis] * MOTION_GRID[axis] - 0.5 for axis in (0, 1)]
    sample = jax.vmap(lambda plane: map_coordinates(plane, cells, order=1, mode="nearest"), 2)
    return sample(motion.colour / 255).mean(axis=2).reshape(6, -1)


def gain(known: RunningMean, offered: Float[Array, "6 candidates"]) -> Float[Array, "tracks n"]:
    """What colour adds to each match's gain. It is bounded, so a change of light loses no track."""
    distance = jnp.sqrt(jnp.mean((known.mean[..., None] - offered[:, None]) ** 2, axis=0))
    is_known = (known.weight[:, None] > 0) & offered.any(axis=0)
    return is_known * _WEIGHT * (_USUAL_DISTANCE - jnp.minimum(distance, _MAX_DISTANCE))
