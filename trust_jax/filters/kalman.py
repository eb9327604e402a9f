"""The constant-velocity Kalman filter, one coordinate at a time.

With diagonal noise, the paper's 8-D filter splits exactly into four 2-D filters, each over a
coordinate and its velocity. Written out by element they need no matrix product or solve, so the
covariance is symmetric by construction and no device rounds it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Values = Float[Array, "*coordinates"]
Broadcast = Float[Array | np.ndarray, "#*coordinates"] | float


class Motion(NamedTuple):
    """A Gaussian over each coordinate's position and its velocity per second."""

    position: Values
    velocity: Values
    position_variance: Values
    covariance: Values
    velocity_variance: Values


def start(position: Values, position_variance: Broadcast, velocity_variance: Broadcast) -> Motion:
    """Returns a belief at rest at `position`."""
    zeros = jnp.zeros_like(position)
    return Motion(position, zeros, zeros + position_variance, zeros, zeros + velocity_variance)


def where(mask: Bool[Array, "*#coordinates"], chosen: Motion, otherwise: Motion) -> Motion:
    return Motion._make(jnp.where(mask, a, b) for a, b in zip(chosen, otherwise, strict=True))


def predict(
    motion: Motion, seconds: Broadcast, position_noise: Broadcast, velocity_noise: Broadcast
) -> Motion:
    """Advances by `seconds`, while position and velocity diffuse at the given variance rates.

    The noise is integrated exactly, so two short steps equal one long one at any frame rate.
    """
    x, v, xx, xv, vv = motion
    dt, for_x, for_v = map(jnp.asarray, (seconds, position_noise, velocity_noise))
    return Motion(
        position=x + dt * v,
        velocity=v,
        position_variance=xx + dt * (for_x + 2 * xv + dt * (vv + dt * for_v / 3)),
        covariance=xv + dt * (vv + dt * for_v / 2),
        velocity_variance=vv + dt * for_v,
    )


def update(motion: Motion, measured: Values, noise: Broadcast) -> Motion:
    """Conditions on a `measured` position whose variance is `noise`."""
    x, v, xx, xv, vv = motion
    total = xx + noise
    innovation = measured - x
    # Forming 1 - gain as a ratio avoids the cancellation that the Joseph form guards against.
    kept = jnp.asarray(noise) / total
    return Motion(
        position=x + xx / total * innovation,
        velocity=v + xv / total * innovation,
        position_variance=kept * xx,
        covariance=kept * xv,
        # The Schur complement is non-negative; only rounding can take it below zero.
        velocity_variance=(jnp.maximum(vv * xx - xv**2, 0) + vv * noise) / total,
    )


def update_velocity(motion: Motion, measured: Values, noise: Broadcast) -> Motion:
    """Conditions on a `measured` velocity: the same update, with the two roles swapped."""
    x, v, xx, xv, vv = motion
    v, x, vv, xv, xx = update(Motion(v, x, vv, xv, xx), measured, noise)
    return Motion(x, v, xx, xv, vv)


def smooth(filtered: Motion, predicted: Motion, later: Motion, seconds: Broadcast) -> Motion:
    """One backward Rauch-Tung-Striebel step.

    Args:
        filtered: This frame's belief, from the past alone.
        predicted: What it predicts for the next frame, `seconds` later.
        later: The next frame's belief, given every frame.
        seconds: The time between the two frames.
    """
    x, v, xx, xv, vv = filtered
    _, _, a, b, c = predicted
    determinant = jnp.maximum(a * c - b**2, 1e-6 * a * c)

    def gain(with_position: Values, with_velocity: Values) -> tuple[Values, Values]:
        """A row of P F^T (P^-)^-1, from that row of P."""
        ahead = with_position + seconds * with_velocity
        return (
            (ahead * c - with_velocity * b) / determinant,
            (with_velocity * a - ahead * b) / determinant,
        )

    dx, dv, dxx, dxv, dvv = (new - old for new, old in zip(later, predicted, strict=True))
    for_x, for_v = gain(xx, xv), gain(xv, vv)

    def spread(left: tuple[Values, Values], right: tuple[Values, Values]) -> Values:
        return left[0] * (dxx * right[0] + dxv * right[1]) + left[1] * (
            dxv * right[0] + dvv * right[1]
        )

    return Motion(
        position=x + for_x[0] * dx + for_x[1] * dv,
        velocity=v + for_v[0] * dx + for_v[1] * dv,
        position_variance=xx + spread(for_x, for_x),
        covariance=xv + spread(for_x, for_v),
        velocity_variance=vv + spread(for_v, for_v),
    )
