"""Seeded synthetic drift, which turns any labelled clip into a drift benchmark.

Nothing moves, so a clip's labels stay true. A level runs from 0 (mild) to 1 (severe).
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
from jaxtyping import Float
from PIL import ImageDraw, ImageFilter

from trust_jax.errors import InputError, unknown_name

if TYPE_CHECKING:  # It imports JAX, which --help need not wait for.
    from trust_jax.types import Image

_Pixels = Float[np.ndarray, "height width 3"]
"""From 0 to 1."""


def drifting(
    frames: Iterable[tuple[float, Image]],
    kind: str,
    num_frames: int,
    *,
    profile: str = "ramp",
    seed: int = 0,
) -> Iterator[tuple[float, Image]]:
    """Returns a stream of (time, image) under drift.

    Args:
        frames: As `read_video` yields them.
        kind: One of `DRIFTS`.
        num_frames: How long the drift takes. Later frames stay at its last level.
        profile: "ramp" deepens to the end. "out_and_back" peaks halfway, as SHIFT does.
        seed: With the frame's number, it fixes that frame's noise.
    """
    _check_name("drift", kind, DRIFTS)
    _check_name("drift profile", profile, PROFILES)

    def level(index: int) -> float:
        return PROFILES[profile](min(index / max(num_frames - 1, 1), 1.0))

    return (
        (time, apply_drift(image, kind, level(index), np.random.default_rng([seed, index])))
        for index, (time, image) in enumerate(frames)
    )


def apply_drift(image: Image, kind: str, level: float, rng: np.random.Generator) -> Image:
    """Returns one image as it would look under `kind` of drift at `level`."""
    _check_name("drift", kind, DRIFTS)
    if not 0 <= level <= 1:
        raise InputError(f"A drift level lies between 0 and 1, not at {level}.")
    pixels = DRIFTS[kind](image, float(level), rng)
    return np.rint(np.clip(pixels, 0, 1) * 255).astype(np.uint8)


def _fog(image: Image, level: float, rng: np.random.Generator) -> _Pixels:
    """Koschmieder's law, with the top third of the image far away and the bottom near."""
    depth = np.interp(np.linspace(0, 1, len(image)), [1 / 3, 1], [1, 0.35]).astype(np.float32)
    transmission = np.exp(-(0.6 + 2.2 * level) * depth)[:, None, None]
    scene = _blurred(image, 0.3 + 1.2 * level)
    return 0.78 + transmission * (scene - 0.78) + 0.012 * _normal(image, rng)


def _night(image: Image, level: float, rng: np.random.Generator) -> _Pixels:
    """Less light, shot and read noise, then a camera's gain, which restores only part."""
    gain = 0.35 * 0.1**level
    light = _unit(image) ** 1.4 * gain
    return (light + np.sqrt(0.0012 * light + 0.00003) * _normal(image, rng)) / gain**0.55


def _rain(image: Image, level: float, rng: np.random.Generator) -> _Pixels:
    """A duller, softer scene behind slanted streaks."""
    height, width, _ = image.shape
    count = round(level * height * width / 400)
    starts = rng.uniform([0, -0.06 * height], [width, height], (count, 2))
    ends = starts + height * rng.uniform(0.02, 0.06, (count, 1)) * [0.2, 1.0]
    streaks = PIL.Image.new("L", (width, height))
    draw = ImageDraw.Draw(streaks)
    for line, opacity in zip(np.hstack([starts, ends]), rng.integers(60, 160, count), strict=True):
        draw.line(line.tolist(), fill=int(opacity))
    cover = _blurred(np.asarray(streaks), 0.6)[..., None]
    scene = 0.45 + (1 - 0.4 * level) * (_blurred(image, level) - 0.45)
    return scene + cover * (0.85 - scene)


def _snow(image: Image, level: float, rng: np.random.Generator) -> _Pixels:
    """A paler scene behind soft flakes."""
    height, width, _ = image.shape
    count = round(level * height * width / 150)
    centres = rng.uniform(0, [width, height], (count, 2))
    radii = height * rng.uniform(0.001, 0.005, count)
    flakes = PIL.Image.new("L", (width, height))
    draw = ImageDraw.Draw(flakes)
    for centre, radius, opacity in zip(centres, radii, rng.integers(120, 256, count), strict=True):
        draw.circle(centre.tolist(), radius, fill=int(opacity))
    cover = 1 - (1 - 0.3 * level) * (1 - _blurred(np.asarray(flakes), 0.7)[..., None])
    return _unit(image) + cover * (0.95 - _unit(image))


def _noise(image: Image, level: float, rng: np.random.Generator) -> _Pixels:
    return _unit(image) + 0.2 * level * _normal(image, rng)


def _blur(image: Image, level: float, rng: np.random.Generator) -> _Pixels:
    return _blurred(image, 4 * level)


def _unit(image: np.ndarray) -> _Pixels:
    return image / np.float32(255)


def _blurred(image: np.ndarray, sigma: float) -> _Pixels:
    return _unit(np.asarray(PIL.Image.fromarray(image).filter(ImageFilter.GaussianBlur(sigma))))


def _normal(image: Image, rng: np.random.Generator) -> _Pixels:
    return rng.standard_normal(image.shape, np.float32)


def _check_name(kind: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise unknown_name(kind, name, known)


DRIFTS: dict[str, Callable[[Image, float, np.random.Generator], _Pixels]] = {
    "fog": _fog,
    "night": _night,
    "rain": _rain,
    "snow": _snow,
    "noise": _noise,
    "blur": _blur,
}

PROFILES: dict[str, Callable[[float], float]] = {
    "ramp": lambda progress: progress,
    "out_and_back": lambda progress: 1 - abs(2 * progress - 1),
}
