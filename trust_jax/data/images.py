"""Still images and folders of them, as upright 8-bit RGB."""

import contextlib
import logging
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
from jaxtyping import Integer
from natsort import natsorted, ns
from PIL.ExifTags import Base

from trust_jax.errors import InputError

if TYPE_CHECKING:  # It imports JAX, which `evaluate` and `export` need not wait for.
    from trust_jax.types import Image

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
MAX_PIXELS = 80_000_000
MAX_SIDE = 16_384

_UNREAD_IMAGES = frozenset({".dng", ".exr", ".gif", ".heic", ".heif", ".jp2", ".jxl"})
_OUTLIERS = 2e-4  # The share of pixels, at each end, that may be dead or stuck.
_FULL_RANGE = (0, 2**16)
_BACKDROPS = (255, 0, 128)  # In order of preference.
_DEEP_COLOUR_CODECS = {"PNG": "png", "PPM": "ppm", "TIFF": "tiff"}

logger = logging.getLogger(__name__)


class ToneMap:
    """Turns deep or transparent pixels into 8-bit RGB.

    It keeps its choices from one frame of a sequence to the next, so that they do not flicker.
    They depend only on the frames so far, so reading again from the start gives the same pixels.
    """

    def __init__(self) -> None:
        self._window: tuple[int, int] | None = None
        self._backdrop: int | None = None

    def __call__(self, pixels: Integer[np.ndarray, "height width channels"]) -> Image:
        """Takes grey, RGB or RGBA, with 8 bits or more."""
        colour, alpha = pixels[..., :3], pixels[..., 3:]
        if pixels.dtype != np.uint8:
            low, high = self._follow(colour[alpha[..., 0] > 0] if alpha.any() else colour)
            scaled = (colour.astype(np.float32) - low) * (256 / (high - low))
            colour = scaled.clip(0, 255).astype(np.uint8)
        if alpha.size and not alpha.min() == alpha.max() > 0:
            colour = self._flatten(colour, alpha / np.float32(np.iinfo(alpha.dtype).max))
        return colour.repeat(3, axis=2) if colour.shape[2] == 1 else np.ascontiguousarray(colour)

    def _follow(self, counts: np.ndarray) -> tuple[int, int]:
        """Returns the counts to show as black and white: the last ones, while they still fit."""
        low, high = map(int, np.quantile(counts, [_OUTLIERS, 1 - _OUTLIERS], method="nearest"))
        spread = high - low
        is_widened = counts.dtype.itemsize == 2 and not (counts % 257).any()  # From 8 bits.
        fitted = _FULL_RANGE if is_widened else _fit_window(low, high)
        if spread == 0:  # A blank frame says nothing about those that follow.
            return self._window or fitted
        if self._window:
            black, white = self._window
            is_clipped = np.mean((counts < black) | (counts >= white)) > 0.1 or spread > 2**15
            is_faint = spread < min((white - black) / 32, low)  # But not just dark.
            if not (is_clipped or is_faint):
                return self._window
        self._window = fitted
        return fitted

    def _flatten(self, colour: np.ndarray, opacity: np.ndarray) -> np.ndarray:
        """Lays the image over a backdrop that hides little of it."""
        if self._backdrop is None:
            visible = colour[opacity[..., 0] > opacity.max() / 2].astype(np.int16)
            if not visible.size:  # Some programs leave the alpha channel unused, at zero.
                return colour if colour.any() else np.full_like(colour, _BACKDROPS[0])
            hidden = [np.mean(np.abs(visible - grey).max(axis=1) < 40) for grey in _BACKDROPS]
            self._backdrop = _BACKDROPS[np.argmin(np.maximum(hidden, 0.1))]
        return np.rint(opacity * colour + (1 - opacity) * self._backdrop).astype(np.uint8)


def _fit_window(low: int, high: int) -> tuple[int, int]:
    """Returns a camera's whole range, or just the band in use if it is narrow, as in thermal."""
    limit = next((2**bits for bits in (8, 10, 12, 14, 16) if low >= 0 and high < 2**bits), 0)
    spread = high - low
    if limit and (limit == 256 or spread == 0 or spread >= min(limit // 4, 2**13)):
        return 0, limit
    margin = max(spread // 16, (257 - spread) // 2)  # A count is never more than one level.
    return low - margin, high + margin


def read_image(source: Path | IO[bytes], tone_map: ToneMap | None = None) -> Image:
    """Decodes an image of any colour mode and turns it as its EXIF data says.

    Args:
        source: A path or an open file.
        tone_map: The same one for every frame of a sequence.
    """
    name = source if isinstance(source, Path) else getattr(source, "name", "The image")
    with open_image(source, name) as image:
        # A phone's JPEG (MPO) may carry a preview or a depth map after the image.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise InputError(f"{name} holds several images. Save each in a file of its own.")
        if image.mode == "F":
            raise InputError(f"{name} has floating-point pixels. Save it with 8 or 16 bits.")
        pixels = _read_deep_colour(image)
        if pixels is None:
            upright = PIL.ImageOps.exif_transpose(image)
            if not upright.mode.startswith("I"):  # Converting would clip deep grey.
                upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
            pixels = np.atleast_3d(np.array(upright))
    return (tone_map or ToneMap())(pixels)


@contextlib.contextmanager
def open_image(source: Path | IO[bytes], name: object) -> Iterator[PIL.ImageFile.ImageFile]:
    """Opens an image within the size limits. Any failure to decode it becomes an `InputError`."""
    try:
        with PIL.Image.open(source) as image:
            check_frame_size(name, *image.size)
            yield image
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read as an image: {error}") from error


def _read_deep_colour(image: PIL.ImageFile.ImageFile) -> np.ndarray | None:
    """Decodes 16-bit colour with FFmpeg, because Pillow keeps only each value's high byte."""
    codec = _DEEP_COLOUR_CODECS.get(image.format or "")
    if not (codec and image.mode.startswith("RGB") and image.tile and image.fp):
        return None
    layout = str(image.tile[0].args)
    tags = getattr(image, "tag_v2", {})  # A TIFF's.
    if not (";16" in layout or "65535" in layout or 16 in tags.get(Base.BitsPerSample, ())):
        return None
    import av  # Late: `evaluate` and `export` need not wait for it.

    frames = []
    if Base.TileWidth not in tags:  # FFmpeg scrambles tiles.
        image.fp.seek(0)
        with contextlib.suppress(av.FFmpegError):
            decoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
            frames = decoder.decode(av.Packet(image.fp.read()))
    if not frames:  # High bytes do for a full range.
        if 0 < np.asarray(image)[..., :3].max() < 64:
            raise OSError("its 16-bit colour is too dark in this layout. Save it as a PNG.")
        return None
    pixels = frames[0].to_ndarray(format="rgba64le" if image.mode == "RGBA" else "rgb48le")
    turn = image.getexif().get(Base.Orientation)
    pixels = pixels.swapaxes(0, 1) if turn in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]


def list_files(folder: Path, suffixes: frozenset[str]) -> list[Path]:
    """Returns the visible files with one of `suffixes`, in any case, with 2.jpg before 10.jpg."""
    files = [
        file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in suffixes and not file.name.startswith(".") and not file.is_dir()
    ]
    # Names that are timestamps sort as numbers: 1.25.png before 1.5.png.
    if all(file.stem.replace(".", "", 1).isdecimal() for file in files):
        return sorted(files, key=lambda file: Decimal(file.stem))
    return natsorted(files, key=lambda file: file.stem, alg=ns.IGNORECASE)


def note_unread_images(folder: Path) -> None:
    """Warns of the images that listing by `IMAGE_SUFFIXES` leaves out."""
    if others := list_files(folder, _UNREAD_IMAGES):
        logger.warning("Skipping %d image(s) of an unread format, like %s.", len(others), others[0])


def check_frame_size(source: object, width: int, height: int) -> None:
    """Refuses a frame past the limits, before it is decoded."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"{source} is {width}x{height}; the limit is {MAX_PIXELS:,} pixels, "
            f"and {MAX_SIDE:,} a side."
        )


def check_image(image: Any, types: Any = np.ndarray, ranks: tuple[int, ...] = (3,)) -> None:
    """Refuses anything but RGB bytes in an array of `types`. A rank of 4 is a stack of images."""
    is_array = isinstance(image, types)
    if not (is_array and image.dtype == np.uint8 and image.ndim in ranks and image.shape[-1] == 3):
        found = f"{image.dtype} {list(image.shape)}" if is_array else type(image).__name__
        wanted = "[height, width, 3]" + ", or a stack of such" * (4 in ranks)
        raise InputError(f"An image must be a uint8 NumPy array {wanted}, not {found}.")
    if not all(0 < side <= MAX_SIDE for side in image.shape):
        found = "x".join(map(str, image.shape[-2::-1]))
        raise InputError(f"A uint8 image's sides must be 1 to {MAX_SIDE} pixels, not {found}.")
