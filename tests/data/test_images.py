import struct
import zlib

import av
import numpy as np
import PIL.Image
import pytest

from trust_jax import InputError
from trust_jax.data.images import ToneMap, read_image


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
    with pytest.raises(InputError, match="several images"):
        read_image(tmp_path / "a.tif")


SCENE = np.random.default_rng(0).integers(0, 256, (24, 32, 3)).astype(np.uint16)


def save_deep(path, pixels):
    """Writes 16-bit grey or colour, which Pillow cannot."""
    grey, order = pixels.ndim == 2, "le" if path.suffix == ".tiff" else "be"
    frame = av.VideoFrame.from_ndarray(pixels.copy(), ("gray16" if grey else "rgb48") + order)
    encoder = av.CodecContext.create(
        "pgm" if grey and path.suffix == ".ppm" else path.suffix[1:], "w"
    )
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    path.write_bytes(bytes(encoder.encode(frame)[0]))
    return path


@pytest.mark.parametrize("suffix", ["png", "tiff", "ppm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_16_bit_file_is_scaled_by_the_bits_that_it_uses(tmp_path, bits, suffix):
    counts = (SCENE << (bits - 8)) + (2 ** (bits - 8) - 1)
    np.testing.assert_array_equal(read_image(save_deep(tmp_path / f"a.{suffix}", counts)), SCENE)
    grey = read_image(save_deep(tmp_path / f"a.{suffix}", counts[..., 0]))
    np.testing.assert_array_equal(grey, SCENE[..., [0, 0, 0]])


def test_a_dark_image_that_was_widened_to_16_bits_stays_dark(tmp_path):
    dark = SCENE // 8
    np.testing.assert_array_equal(read_image(save_deep(tmp_path / "a.png", dark * 257)), dark)


@pytest.mark.parametrize(("low", "high"), [(7600, 8110), (29_000, 31_000), (-900, -300)])
def test_a_narrow_band_of_counts_is_stretched_despite_dead_pixels(tmp_path, low, high):
    counts = np.tile(np.linspace(low, high, 160).astype("i4" if low < 0 else "u2"), (120, 1))
    counts[0, :2] = -2000 if low < 0 else 0, 65_535
    PIL.Image.fromarray(counts).save(tmp_path / "a.tif")
    row = read_image(tmp_path / "a.tif")[1, :, 0].astype(int)
    assert row[0] < 20 and row[-1] > 235 and (np.diff(row) > 0).all()


def test_a_sequence_gets_a_new_window_only_when_the_old_one_loses_its_scene():
    tone_map, thermal = ToneMap(), 7600 + 2 * SCENE
    assert not tone_map(0 * SCENE).any()
    first = tone_map(thermal).astype(int)
    assert 8 <= (tone_map(thermal + 20) - first).mean() <= 10
    np.testing.assert_array_equal(tone_map(thermal + 3000), first)
    np.testing.assert_array_equal(tone_map(SCENE << 8), SCENE)
    np.testing.assert_array_equal(tone_map(SCENE << 2), SCENE >> 6)
    np.testing.assert_array_equal(tone_map(thermal), first)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_is_turned_like_8_bit(tmp_path, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    PIL.Image.fromarray(SCENE.astype(np.uint8)).save(tmp_path / "8.png", exif=exif)
    data, chunk = save_deep(tmp_path / "16.png", SCENE << 4).read_bytes(), exif.tobytes()[6:]
    chunk = struct.pack(
        f">I4s{len(chunk)}sI", len(chunk), b"eXIf", chunk, zlib.crc32(b"eXIf" + chunk)
    )
    (tmp_path / "16.png").write_bytes(data[:33] + chunk + data[33:])
    np.testing.assert_array_equal(read_image(tmp_path / "16.png"), read_image(tmp_path / "8.png"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("inks", "backdrop"), [((0, 0), 255), ((255, 255), 0), ((0, 255), 128)])
def test_transparency_becomes_a_backdrop_that_shows_the_rest(tmp_path, mode, inks, backdrop):
    pixels = np.uint8([[(inks[0], 255), (inks[1], 255), (inks[0], 0)]])
    image = PIL.Image.fromarray(pixels).convert("RGBA")
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png")[0].tolist() == [[v] * 3 for v in (*inks, backdrop)]
