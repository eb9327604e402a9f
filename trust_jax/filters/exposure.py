"""Undoes dense fog and darkness before a network sees the image, and leaves good footage alone.

Fog lays a veil over the scene that lifts its black level, most where the scene is far away.
Darkness lowers the white level, crowds the tones near black and tints them. Each step measures
these levels on a lattice of samples, filters them over time, and maps them to the full range.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from trust_jax.chunks import map_chunks
from trust_jax.devices import on_host
from trust_jax.errors import InputError
from trust_jax.filters.arrays import einsum
from trust_jax.settings import Settings, checked_settings, number
from trust_jax.types import NOMINAL_INTERVAL, Image

_Pixels = UInt8[Array, "height width 3"]

_GRID = 16  # Tiles along each side of the image.
_TILE = 8  # Samples along each side of a tile.
_VEIL_TILES = 5  # A square of this many tiles a side is taken to hold something black.
_OUTLIERS = 0.05  # The share of tiles that lamps and captions may spoil.
_LEVEL = 1 / 255
_HAND_OVER = 0.05  # How far past its threshold a level must be for the full correction.
_FOOTROOM = 0.04  # Where black lands: cameras leave it a little above zero.
_MIN_GAMMA = 0.4
_MAX_TINT = 1.4
_SMOOTH_TILES = 0.6  # Enough to hide the tiles' edges.
_BAND_ROWS = 40
_MAX_FOG_BRIGHTNESS = 0.82  # Snow, paper and white backgrounds are brighter.
_MAX_FOG_CHROMA = 0.15  # Sky, water and painted walls have more colour.
_MAX_FOG_CONTRAST = 0.45  # How much darker than the median anything can be in dense fog.
_DAYLIGHT_MEDIAN, _DAYLIGHT_WHITE = 0.2, 0.7  # Dusk can have a bright sky, but not both.
_CLOCK_PERIOD = 4096.0  # Times wrap at this many seconds, so float32 resolves 0.25 ms for ever.

FOR_DETECTORS = {"dark_level": 0.0}
"""Fog only: lifting real darkness lowers a detector's accuracy."""


class ExposureSettings(Settings):
    """Levels run from 0 to 1. docs/exposure.md explains each setting."""

    fog_level: float = number(0.22)
    dark_level: float = number(0.3)
    dark_range: float = number(_HAND_OVER, within=(1e-3, 1))
    target_mean: float = number(0.4)
    max_gain: float = number(12.0, within=(1, 255))
    tolerated_noise: float = number(0.02, within=(1e-3, 1))
    memory_seconds: float = number(0.25, within=(0, 3600))


class Levels(NamedTuple):
    """What is known of the light. Fog and darkness are 0 in good footage and at most 1."""

    fog: Float[Array, ""]
    darkness: Float[Array, ""]
    black: Float[Array, "grid grid"]
    white: Float[Array, ""]
    balance: Float[Array, " 3"]
    gamma: Float[Array, ""]
    noise: Float[Array, ""]


class ExposureState(NamedTuple):
    """Its shapes do not depend on the image's size.

    Attributes:
        levels: The filtered estimate.
        layout: The last frame's tile means, which reveal a cut.
        time: The last frame's, modulo `_CLOCK_PERIOD`.
        strength: How much of the correction the last frame got; at 0 it came back untouched.
    """

    settings: ExposureSettings
    levels: Levels
    layout: Float[Array, "grid grid"]
    time: Float[Array, ""]
    strength: Float[Array, ""]


def init(**settings: Any) -> ExposureState:
    """Returns the state before the first frame. The keywords are `ExposureSettings`."""
    values = checked_settings("exposure setting", ExposureSettings.fields(), settings)
    chosen = ExposureSettings.pick(values)
    zero, one, tiles = jnp.zeros(()), jnp.ones(()), jnp.zeros((_GRID, _GRID))
    levels = Levels(zero, zero, tiles, one, jnp.ones(3), one, zero)
    # No image resembles a blank layout, so the first frame counts as a cut.
    return jax.tree.map(jnp.float32, ExposureState(chosen, levels, tiles, zero, zero))


def step(
    state: ExposureState, image: _Pixels | Image, time: float | Array | None = None
) -> tuple[ExposureState, _Pixels]:
    """Returns the next state and the corrected image. `time` is in seconds."""
    if image.dtype != jnp.uint8 or image.shape[2:] != (3,) or not image.size:
        found = f"{image.dtype} {list(image.shape)}"
        raise InputError(f"An image must be a uint8 array [height, width, 3], not {found}.")
    # Wrapped before `jit`, which would round a late time to float32.
    return _step(state, image, math.nan if time is None else time % _CLOCK_PERIOD)


@jax.jit
def _step(state: ExposureState, image: _Pixels, time: Array) -> tuple[ExposureState, _Pixels]:
    settings, now = state.settings, jnp.float32(time)
    samples, noise, darkest = _sample(image)
    grey = _tiled(samples.mean(-1))
    layout = grey.mean(-1)

    weight = _filter_gain(state, layout, now)
    levels = jax.tree.map(
        lambda old, new: (1 - weight) * old + weight * new,
        state.levels,
        _measure(settings, samples, noise, darkest),
    )
    need = jnp.clip(jnp.maximum(levels.fog, levels.darkness), 0, 1)
    strength = need * _shows_a_scene(grey, noise**2 * _GRID**2 / math.prod(image.shape[:2]))
    rows = jax.lax.cond(
        strength > 0,
        lambda: _correct(settings, levels, strength, image),
        lambda: image.reshape(len(image), -1),
    )
    return ExposureState(settings, levels, layout, now, strength), rows.reshape(image.shape)


def corrected(
    frames: Iterable[tuple[float, Image]], **settings: Any
) -> Iterator[tuple[float, Image]]:
    """Runs `step` over a stream of (time, image), as `read_video` yields them."""
    state = init(**settings)
    for time, image in frames:
        with on_host():
            state, pixels = step(state, image, time)
        yield time, np.asarray(pixels)


def _sample(
    image: _Pixels,
) -> tuple[Float[Array, "side side 3"], Float[Array, ""], Float[Array, ""]]:
    """Returns 2x2 patches' means, the noise's deviation and the darkest value, within any bars."""
    side = _GRID * _TILE
    centres = (np.arange(side, dtype=np.float32) + 0.5) / side
    rows, columns = ((centres * length).astype(np.int32) for length in image.shape[:2])
    whole = image[rows[:, None], columns].mean(-1, jnp.float32) * _LEVEL

    def between_bars(lines: Float[Array, "side side"], positions: np.ndarray) -> Array:
        is_scene = (lines.max(1) > 0.1) | (jnp.ptp(lines, axis=1) > 2.5 * _LEVEL)
        first, last = (jnp.asarray(positions[::d])[is_scene[::d].argmax()] for d in (1, -1))
        starts = first + (centres * (last - first)).astype(jnp.int32)
        return jnp.minimum(starts + np.arange(2)[:, None], last)

    top, bottom = between_bars(whole, rows)
    left, right = between_bars(whole.T, columns)
    a, b, c, d = (
        jnp.float32(image[y[:, None], x]) * _LEVEL for y in (top, bottom) for x in (left, right)
    )
    # The diagonal Haar detail is mostly noise, and the median passes over textured tiles.
    detail = _tiled(jnp.square((a - b - c + d) / 2).mean(-1)).mean(-1)
    # Every pixel counts here, as a bird or a skier can fall between the samples. The top and bottom
    # tenths do not, as cameras print their captions there.
    y, x = np.arange(len(image))[:, None], np.arange(3 * image.shape[1]) // 3
    is_inner_row = (y >= top[side // 10]) & (y <= bottom[-1 - side // 10])
    by_column = jnp.where(is_inner_row, image.reshape(len(image), -1), 255).min(0)
    darkest = jnp.where((x >= left[1]) & (x <= right[-2]), by_column, 255).min() * _LEVEL
    return (a + b + c + d) / 4, jnp.sqrt(jnp.median(detail)), darkest


def _measure(
    settings: ExposureSettings,
    samples: Float[Array, "side side 3"],
    noise: Float[Array, ""],
    darkest: Float[Array, ""],
) -> Levels:
    """Returns one frame's own levels."""
    dark_channel = _tiled(samples.min(-1)).min(-1)
    floor = jnp.quantile(dark_channel, _OUTLIERS)
    white = jnp.quantile(_tiled(samples.max(-1)).max(-1), 1 - _OUTLIERS)
    sparse = samples[1::4, 1::4]
    # Unlike the mean, this is fooled neither by deep shade at noon nor by a bright sky at dusk.
    brightness = jnp.quantile(sparse.mean(-1), 0.7)
    # Many clear scenes have a high black level too, so every sign of dense fog must be there.
    median = jnp.median(sparse.mean(-1))
    margins = [
        jnp.minimum(floor, darkest) - settings.fog_level,
        _MAX_FOG_CONTRAST - (median - darkest),
        _MAX_FOG_BRIGHTNESS - median,
        _MAX_FOG_CHROMA - jnp.median(jnp.ptp(sparse, axis=-1)),
    ]
    fog = jnp.minimum(jnp.stack(margins).min() / _HAND_OVER, 1)
    daylight = jnp.minimum(median - _DAYLIGHT_MEDIAN, white - _DAYLIGHT_WHITE) / _HAND_OVER
    darkness = (settings.dark_level - brightness) / settings.dark_range
    darkness = jnp.minimum(darkness, 1 - jnp.maximum(daylight, 0))

    # The dark channel prior (He, Sun and Tang, 2009), over windows far larger than any object.
    veil = -jax.lax.reduce_window(
        -dark_channel, -jnp.inf, jax.lax.max, (_VEIL_TILES,) * 2, (1, 1), "SAME"
    )
    black = floor + jnp.maximum(fog, 0) * (_spread(veil, _GRID, _VEIL_TILES / 3) - floor)

    sparse_black = _spread(black, len(sparse))[..., None]
    tones = jnp.clip((sparse - sparse_black) * _gain(settings, sparse_black, white), 0, 1)
    # The light of dusk and of street lamps is coloured, while a scene averages to grey.
    means = tones.mean((0, 1)) + _LEVEL
    balance = jnp.clip(means.mean() / means, 1 / _MAX_TINT, _MAX_TINT) ** jnp.maximum(darkness, 0)
    gammas = jnp.linspace(1, _MIN_GAMMA, 7, dtype=jnp.float32)
    lifted = _develop(tones * balance, gammas[:, None, None, None]).mean((1, 2, 3))
    gamma = jnp.interp(settings.target_mean, lifted, gammas)
    return Levels(fog, darkness, black, white, balance, gamma, noise)


def _filter_gain(
    state: ExposureState, layout: Float[Array, "grid grid"], now: Float[Array, ""]
) -> Float[Array, ""]:
    """Returns the filter's gain: it grows with the time passed, and is 1 at a cut."""
    interval = jnp.nan_to_num(now - state.time, nan=NOMINAL_INTERVAL)
    interval -= _CLOCK_PERIOD * jnp.round(interval / _CLOCK_PERIOD)
    kept = jnp.where(interval > 0, jnp.exp(-interval / state.settings.memory_seconds), 0)
    contrast = jnp.minimum(layout.std(), state.layout.std()) + _LEVEL
    change = jnp.abs(layout - state.layout).mean() / contrast
    return 1 - kept * (1 - _ramp(change, 0.15, 0.3))


def _shows_a_scene(
    grey: Float[Array, "grid grid samples"], tile_noise_power: Float[Array, ""]
) -> Float[Array, ""]:
    """Returns 0 for a blank frame, however noisy or unevenly lit, and 1 for a scene.

    Noise averages out within a tile, and a gradient has no curvature from one tile to the next.
    """
    curvature = sum(jnp.mean(jnp.diff(grey.mean(-1), 2, axis) ** 2) for axis in (0, 1)) / 12
    structure = jnp.maximum(curvature - tile_noise_power, 0)
    return _ramp(jnp.sqrt(structure / (grey.var(-1).mean() + _LEVEL**2)), 0.17, 0.25)


def _correct(
    settings: ExposureSettings, levels: Levels, strength: Float[Array, ""], image: _Pixels
) -> UInt8[Array, "height 3*width"]:
    """Works on rows of interleaved colours: on a CPU, any last axis of three is 10x slower."""
    height, width, _ = image.shape
    padded = jnp.pad(image, ((2, 2), (2, 2), (0, 0)), "edge").reshape(height + 4, -1)
    black_across = einsum("ij,xj->ix", levels.black, _kernel(3 * width))
    balance = jnp.tile(levels.balance, width)

    def correct_band(rows: Int[Array, " band"], kernel: Float[Array, "band grid"]) -> Array:
        band = jax.lax.dynamic_slice_in_dim(padded, rows[0], len(rows) + 4)
        pixels = jnp.float32(band[2:-2, 6:-6]) * _LEVEL
        black = einsum("yi,ix->yx", kernel, black_across)
        gain = _gain(settings, black, levels.white)
        # Wiener's rule: smooth as far as the amplified noise outweighs what a network tolerates.
        noise_power = (gain * levels.noise) ** 2
        smoothing = noise_power / (noise_power + settings.tolerated_noise**2)
        denoised = pixels + smoothing * (_blur(band) - pixels)
        tones = _develop((denoised - black) * gain * balance, levels.gamma)
        return jnp.rint((pixels + strength * (tones - pixels)) * 255).astype(jnp.uint8)

    return map_chunks(correct_band, np.arange(height), _kernel(height), chunk_size=_BAND_ROWS)


def _gain(settings: ExposureSettings, black: Array, white: Array) -> Array:
    return 1 / jnp.maximum(white - black, 1 / settings.max_gain)


def _develop(tones: Array, gamma: Array) -> Array:
    return _FOOTROOM + (1 - _FOOTROOM) * jnp.exp(gamma * jnp.log(jnp.clip(tones, 0, 1)))


def _blur(padded: UInt8[Array, "rows+4 columns+12"]) -> Float[Array, "rows columns"]:
    """The binomial filter whose deviation is one pixel, on interleaved colours."""
    rows, columns = len(padded) - 4, padded.shape[1] - 12
    taps = list(enumerate((1, 4, 6, 4, 1)))
    down = jnp.uint16(sum(tap * jnp.uint16(padded[i : i + rows]) for i, tap in taps))
    across = sum(tap * down[:, 3 * i : 3 * i + columns] for i, tap in taps)
    return jnp.float32(across) * (_LEVEL / 256)


def _spread(
    tiles: Float[Array, "grid grid"], side: int, deviation: float = _SMOOTH_TILES
) -> Float[Array, "side side"]:
    """Resamples one value per tile."""
    return einsum("yi,ij,xj->yx", _kernel(side, deviation), tiles, _kernel(side, deviation))


def _kernel(length: int, deviation: float = _SMOOTH_TILES) -> Float[np.ndarray, "length grid"]:
    """Gaussian weights from the tiles of one axis to `length` points. `deviation` is in tiles."""
    offsets = (np.arange(length)[:, None] + 0.5) * _GRID / length - 0.5 - np.arange(_GRID)
    weights = np.exp(-0.5 * (offsets / deviation) ** 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _tiled(samples: Float[Array, "side side"]) -> Float[Array, "grid grid samples"]:
    return samples.reshape(_GRID, _TILE, _GRID, _TILE).swapaxes(1, 2).reshape(_GRID, _GRID, -1)


def _ramp(value: Array, low: float, high: float) -> Array:
    return jnp.clip((value - low) / (high - low), 0, 1)
