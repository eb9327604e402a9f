"""Undoes fog and darkness before a network sees the picture, and leaves good footage alone.

Fog lays a veil over the scene, which lifts its black level, most where it is far away. Darkness
lowers its white level and crowds its tones near black. Each step measures these levels on a
fixed lattice of samples and maps them back to the full range.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from trust_jax.errors import unknown_name
from trust_jax.settings import Settings, checked, number

Pixels = UInt8[Array, "height width 3"]

_STEP = 1 / 255
_HAND_OVER = 0.06  # How far past its threshold a level must be for the full correction.


class ExposureSettings(Settings):
    """Levels run from 0 to 1. docs/exposure.md explains each setting."""

    fog_level: float = number(0.16)
    dark_level: float = number(0.28)
    target_brightness: float = number(0.42, within=(0.1, 0.9))
    max_gain: float = number(10.0, within=(1, 255))


class Levels(NamedTuple):
    black: Float[Array, ""]
    white: Float[Array, ""]
    brightness: Float[Array, ""]


class ExposureState(NamedTuple):
    settings: ExposureSettings
    levels: Levels


def init(**settings: Any) -> ExposureState:
    """Returns the state before the first frame. The keywords are `ExposureSettings`."""
    fields = ExposureSettings.fields()
    for name in settings.keys() - fields.keys():
        raise unknown_name("exposure setting", name, fields)
    chosen = ExposureSettings(**{key: checked(fields[key], settings[key]) for key in settings})
    return jax.tree.map(jnp.float32, ExposureState(chosen, Levels(0, 1, 0.5)))


@jax.jit
def step(
    state: ExposureState, image: Pixels, time: float | None = None
) -> tuple[ExposureState, Pixels]:
    """Returns the next state and the corrected picture."""
    settings = state.settings
    samples = image[:: -(-image.shape[0] // 64), :: -(-image.shape[1] // 64)] * _STEP
    black, white = jnp.quantile(samples, jnp.array([0.005, 0.995]))
    levels = Levels(black, white, samples.mean())
    excess = jnp.maximum(black - settings.fog_level, settings.dark_level - levels.brightness)
    strength = jnp.clip(excess / _HAND_OVER, 0, 1) * (white - black > 0.05)
    span = jnp.maximum(white - black, 1 / settings.max_gain)
    mean = jnp.clip((levels.brightness - black) / span, 0.01, 0.99)
    gamma = jnp.clip(jnp.log(settings.target_brightness) / jnp.log(mean), 0.4, 1)
    tones = jnp.arange(256) * _STEP
    curve = tones + strength * (jnp.clip((tones - black) / span, 0, 1) ** gamma - tones)
    return state._replace(levels=levels), jnp.rint(255 * curve).astype(jnp.uint8)[image]
