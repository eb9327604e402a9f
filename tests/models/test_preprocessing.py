import json

import numpy as np
import pytest
import transformers
from transformers.image_transforms import get_size_with_aspect_ratio

from trust_jax.errors import InputError
from trust_jax.models.checkpoint import ModelCheckpoint
from trust_jax.models.config import Config
from trust_jax.models.preprocessing import FitSides, Preprocessor


def preprocessor(short_side=None, **options):
    return Preprocessor.from_config(Config(options, "test"), short_side)


def test_sizes_round_as_transformers_does():
    shapes = [(800, 1280), (402, 1332), (375, 1242), (800, 800)]
    shapes += np.random.default_rng(0).integers(20, 4000, (5000, 2)).tolist()
    for shape in shapes:
        assert FitSides(800, 1333)(*shape) == get_size_with_aspect_ratio(shape, 800, 1333)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 50, "max_size": 70},
        {"size": {"height": 31, "width": 90}, "resample": 3},
        {"size": {"max_height": 50, "max_width": 200}},
        {"do_resize": False, "image_mean": [0.5, 0.4, 0.1], "image_std": [0.3, 0.2, 1]},
        {"do_resize": False, "do_normalize": False, "rescale_factor": 0.01},
        {"do_resize": False, "do_rescale": False},
    ],
)
def test_pixels_match_transformers(image, options):
    expected = transformers.DetrImageProcessorPil(**options)(image)["pixel_values"][0]
    ours = preprocessor(**options)
    actual = ours.normalise(ours.resize(image)).transpose(2, 0, 1)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


def test_padding_needs_do_pad_and_gives_way_to_a_chosen_size():
    padded = {"pad_size": {"height": 600, "width": 700}, "resample": None}
    assert preprocessor(**padded).pad_size == (600, 700)
    assert preprocessor(**padded, do_pad=False).pad_size == (0, 0)
    assert preprocessor(480, **padded).pad_size == (0, 0)


def test_settings_nested_in_a_processor_win_as_in_transformers(edited):
    folder = edited("small")
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 500}))
    expected = transformers.GroundingDinoImageProcessorPil.from_pretrained(folder).size
    actual = Preprocessor.from_config(ModelCheckpoint(folder).image_processor_config()).target_shape
    assert actual == FitSides(expected.shortest_edge, expected.longest_edge)


@pytest.mark.parametrize(("size", "shape"), [(480, (480, 853)), (1600, (1500, 2666))])
def test_size_replaces_the_short_side(size, shape):
    assert preprocessor(size).target_shape(720, 1280) == shape


@pytest.mark.parametrize(
    "options",
    [
        {"size": {"max_height": 9}},
        {"pad_size": {"height": 900}},
        {"pad_size": {"height": 9000, "width": 9000}},
        {"image_std": [1, 0, 1]},
        {"resample": 9},
    ],
)
def test_unsupported_settings_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        preprocessor(**options)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "not float32"),
        (np.zeros((8, 8), np.uint8), r"not uint8 \[8, 8\]"),
        (np.zeros((3, 8, 8), np.uint8), r"not uint8 \[3, 8, 8\]"),
        ("frame.png", "not str"),
        (np.zeros((0, 8, 3), np.uint8), "not 8x0"),
        (np.zeros((8, 20_000, 3), np.uint8), "1 to 16384 pixels"),
        (np.zeros((1, 9000, 3), np.uint8), "as 1333x0"),
    ],
)
def test_bad_images_are_refused(image, message):
    with pytest.raises(InputError, match=message):
        preprocessor().resize(image)
