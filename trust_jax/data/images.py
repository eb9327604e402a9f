"""Still pictures and folders of them, as upright 8-bit RGB."""

from decimal import Decimal
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
import PIL.Image
import PIL.ImageOps
from natsort import natsorted, ns

from trust_jax.errors import InputError

if TYPE_CHECKING:  # It imports JAX, which `evaluate` and `export` need not wait for.
    from trust_jax.types import Image

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
MAX_PIXELS = 80_000_000
MAX_SIDE = 16_384


def read_image(source: Path | IO[bytes]) -> "Image":
    """Decodes a picture of any colour mode and turns it as its EXIF data says."""
    name = source if isinstance(source, Path) else getattr(source, "name", "The image")
    try:
        with PIL.Image.open(source) as picture:
            check_frame_size(name, *picture.size)
            # A phone's JPEG (MPO) may carry a preview or a depth map after the picture.
            if getattr(picture, "is_animated", False) and picture.format != "MPO":
                raise InputError(f"{name} holds several pictures. Save each in a file of its own.")
            upright = PIL.ImageOps.exif_transpose(picture)
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read as an image: {error}") from error
    if upright.mode == "F":
        raise InputError(f"{name} has floating-point pixels. Save it with 8 or 16 bits.")
    if upright.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
        upright = PIL.Image.fromarray((np.asarray(upright) >> 8).clip(0, 255).astype(np.uint8))
    return np.array(upright.convert("RGB"))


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


def check_frame_size(source: object, width: int, height: int) -> None:
    """Refuses a frame past the limits, before it is decoded."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"{source} is {width}x{height}; the limit is {MAX_PIXELS:,} pixels, "
            f"and {MAX_SIDE:,} a side."
        )
