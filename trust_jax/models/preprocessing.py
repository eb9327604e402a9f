"""Resizing and normalisation, as a checkpoint's image processor specifies them."""

import dataclasses
import numbers
from typing import Self

import numpy as np
import PIL.Image
from jaxtyping import Array, Float, UInt8

from trust_jax.data.images import check_image
from trust_jax.errors import InputError
from trust_jax.models.config import Config
from trust_jax.types import Image

SHORT_SIDES = range(32, 2049)
"""What `size` may be."""
MAX_NETWORK_PIXELS = 2048 * 4096
"""The largest image, after resizing, that a network is run on."""


@dataclasses.dataclass(frozen=True)
class FitSides:
    """Scales the short side to `short`, or less if the long side would pass `long`."""

    short: int
    long: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        # The rounding is transformers', so that both libraries see the same pixels.
        short, long = sorted((height, width))
        target = self.long * short / long if long / short * self.short > self.long else self.short
        if round(target) != short:
            short, long = round(target), int(target * long / short)
        return (long, short) if width < height else (short, long)


@dataclasses.dataclass(frozen=True)
class FixedShape:
    """Stretches every image to one shape."""

    height: int
    width: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        return self.height, self.width


@dataclasses.dataclass(frozen=True)
class FitBox:
    """Scales an image until it just fits this height and width."""

    height: int
    width: int

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        scale = min(self.height / height, self.width / width)
        return int(height * scale), int(width * scale)


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Resizes on the host and normalises on the device, so that only bytes travel between them.

    Attributes:
        pad_size: The height and width that the network pads a smaller image to, and masks.
    """

    target_shape: FitSides | FitBox | FixedShape | None
    resample: PIL.Image.Resampling
    gain: tuple[float, ...]
    offset: tuple[float, ...]
    pad_size: tuple[int, int] = (0, 0)

    @classmethod
    def from_config(cls, config: Config, size: int | None = None) -> Self:
        """Reads an image processor's settings; `size` replaces its short side and any padding."""
        config.require(do_center_crop=False)
        gain = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
        mean, std = np.zeros(3), np.ones(3)
        if config.get("do_normalize", True):
            mean = np.array(config.get("image_mean", (0.485, 0.456, 0.406)))
            std = np.array(config.get("image_std", (0.229, 0.224, 0.225)))
        if not (len(mean) == len(std) == 3 and std.all()):
            raise config.error("image_mean and image_std need three values, and no std may be 0.")
        resample = config.values["resample"] if "resample" in config else _BILINEAR
        if resample not in list(PIL.Image.Resampling):
            raise config.error(f"resample={resample!r} is not one of Pillow's filters.")
        target_shape = _read_target_shape(config)
        pad_size = _read_pad_size(config)
        if size is not None:
            target_shape, pad_size = _with_short_side(target_shape, size), (0, 0)
        return cls(target_shape, resample, tuple(gain / std), tuple(-mean / std), pad_size)

    def resize(self, image: Image) -> Image:
        """Checks an image and returns a copy at the size that the network sees."""
        check_image(image)
        height, width = self.resized_shape(*image.shape[:2])
        return np.asarray(PIL.Image.fromarray(image).resize((width, height), self.resample))

    def resized_shape(self, *shape: int) -> tuple[int, int]:
        """The height and width at which the network sees an image of this height and width."""
        height, width = self.target_shape(*shape) if self.target_shape else shape
        if not 0 < height * width <= MAX_NETWORK_PIXELS:
            raise InputError(
                f"A {shape[1]}x{shape[0]} image would reach the network as {width}x{height}, "
                f"outside 1 to {MAX_NETWORK_PIXELS:,} pixels. Crop it or choose another size."
            )
        return height, width

    def normalise(self, pixels: UInt8[Array, "height width 3"]) -> Float[Array, "height width 3"]:
        return pixels * np.array(self.gain, np.float32) + np.array(self.offset, np.float32)


_USUAL_SIDES = FitSides(800, 1333)
_BILINEAR = PIL.Image.Resampling.BILINEAR


def _read_target_shape(config: Config) -> FitSides | FitBox | FixedShape | None:
    if not config.get("do_resize", True):
        return None
    if not isinstance(config.values.get("size"), dict):  # As older versions saved it.
        return FitSides(
            config.get("size", _USUAL_SIDES.short), config.get("max_size", _USUAL_SIDES.long)
        )
    size = config.section("size")
    if "shortest_edge" in size and "longest_edge" in size:
        return FitSides(size.get("shortest_edge", 800), size.get("longest_edge", 1333))
    if "max_height" in size and "max_width" in size:
        return FitBox(size.get("max_height", 800), size.get("max_width", 1333))
    if "height" in size and "width" in size:
        return FixedShape(size.get("height", 800), size.get("width", 1333))
    raise size.error(
        "give shortest_edge and longest_edge, max_height and max_width, or height and width."
    )


def _read_pad_size(config: Config) -> tuple[int, int]:
    if "pad_size" not in config or not config.get("do_pad", True):
        return 0, 0
    size = config.section("pad_size")
    height, width = size.get("height", 800), size.get("width", 1333)
    if "height" not in size or "width" not in size or height * width > MAX_NETWORK_PIXELS:
        raise size.error(f"give a height and a width, of at most {MAX_NETWORK_PIXELS:,} pixels.")
    return height, width


def checked_side(name: str, side: int | None, allowed: range) -> int | None:
    """Returns an optional length in pixels, if it is a whole number in the allowed range."""
    if side is None:
        return None
    if not isinstance(side, numbers.Integral) or side not in allowed:
        raise InputError(
            f"{name} must be a whole number from {allowed[0]} to {allowed[-1]}, not {side!r}."
        )
    return int(side)


def _with_short_side(saved: FitSides | FitBox | FixedShape | None, size: int) -> FitSides:
    sides = saved if isinstance(saved, FitSides) else _USUAL_SIDES
    # The cap on the long side grows with a larger size, which it would otherwise undo.
    return FitSides(size, max(sides.long, sides.long * size // sides.short))
