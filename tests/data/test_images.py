import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from trust_jax import InputError
from trust_jax.data.images import read_image


def test_exif_orientation_turns_pixels_and_size(tmp_path):
    stored = np.zeros((40, 100, 3), np.uint8)
    stored[:16, :16] = 255
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # Shown after a quarter turn clockwise.
    PIL.Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg"), np.rot90(stored, -1), atol=3)


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "expected"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("1", 1, "png", (255, 255, 255)),
        ("RGBA", (10, 20, 30, 255), "png", (10, 20, 30)),
        ("P", (10, 20, 30), "png", (10, 20, 30)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16B", 100 * 257, "tif", (100, 100, 100)),
    ],
)
def test_every_mode_becomes_8_bit_rgb(tmp_path, mode, value, suffix, expected):
    PIL.Image.new(mode, (5, 3), value).save(tmp_path / f"a.{suffix}")
    image = read_image(tmp_path / f"a.{suffix}")
    assert image.dtype == np.uint8
    np.testing.assert_allclose(image, np.full((3, 5, 3), expected), atol=1)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_a_small_file_that_claims_a_huge_picture_is_refused(tmp_path, side):
    PIL.Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(InputError, match="limit"):
        read_image(path)


def test_a_stack_of_pictures_is_not_taken_for_its_first(tmp_path):
    page = PIL.Image.new("L", (4, 4))
    page.save(tmp_path / "a.tif", append_images=[page])
    with pytest.raises(InputError, match="several pictures"):
        read_image(tmp_path / "a.tif")
