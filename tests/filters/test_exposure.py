import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from trust_jax.data.drift import apply_drift
from trust_jax.errors import InputError
from trust_jax.filters import exposure

SHAPE = (144, 192, 3)


def as_bytes(pixels):
    return np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8)


def scene(seed=0):
    """Well exposed, slightly coloured blobs, with black and white all over the picture."""
    rng = np.random.default_rng(seed)
    field = rng.normal(size=(*SHAPE[:2], 1)) + 0.2 * rng.normal(size=SHAPE)
    field = ndimage.gaussian_filter(field, (5, 5, 0))
    return np.clip(0.48 + 0.3 * field / field.std(), 0.02, 1)


def once(image, **settings):
    return np.asarray(exposure.step(exposure.init(**settings), image, 0.0)[1])


def stream(images, interval=0.04, **settings):
    frames = ((index * interval, image) for index, image in enumerate(images))
    return [image for _, image in exposure.corrected(frames, **settings)]


def distance(a, b):
    return np.abs(a.astype(float) - b).mean()


def letterboxed(image, level=0):
    boxed = image.copy()
    boxed[:30] = boxed[-30:] = boxed[:, :20] = boxed[:, -20:] = level
    return boxed


CLEAR = as_bytes(scene())
FOGGY = as_bytes(0.6 + 0.25 * scene())
DARK = as_bytes(0.2 * scene())


@pytest.mark.parametrize(
    "image",
    [
        CLEAR,
        as_bytes(0.6 * scene()),
        as_bytes(0.18 + 0.7 * scene()),
        letterboxed(as_bytes(0.6 * scene())),
        letterboxed(as_bytes(0.6 * scene()), 16),
    ],
    ids=["clear", "dim", "pale", "black bars", "video-range bars"],
)
def test_good_footage_comes_back_bit_for_bit(image):
    for result in stream([image] * 3):
        np.testing.assert_array_equal(result, image)


@pytest.mark.parametrize("kind", ["fog", "night"])
def test_drift_is_mostly_undone(kind):
    drifted = apply_drift(CLEAR, kind, 0.7, np.random.default_rng(0))
    assert distance(once(drifted), CLEAR) < 0.5 * distance(drifted, CLEAR)


@pytest.mark.parametrize("axis", [0, 1])
def test_contrast_returns_where_fog_is_thick_whichever_way_it_deepens(axis):
    transmission = np.expand_dims(np.linspace(0.15, 0.6, SHAPE[axis]), (1 - axis, 2))
    far, near = np.split(once(as_bytes(0.8 + transmission * (scene() - 0.8))), 2, axis)
    assert far.std() > 0.7 * near.std()  # One stretch for the whole picture leaves 0.54.


def bright_scene(ground, texture=0.0, thing=None, side=12):
    """A plain or textured background, with a square of the colour `thing` on it."""
    pixels = ground + texture * (scene() - 0.5)
    if thing is not None:
        pixels[61 : 61 + side, 83 : 83 + side] = thing
    return as_bytes(pixels)


BRIGHT_SCENES = {
    "white background": bright_scene(1, 0, (0.8, 0.2, 0.2), 30),
    "pale thing on white": bright_scene(0.96, 0, 0.7, 50),
    "empty snow": bright_scene(0.88, 0.2),
    "grey snow with a skier": bright_scene(0.72, 0.2, 0.1, 1),
    "grey snow with a grey car": bright_scene(0.78, 0.1, 0.3),
    "pale sky": bright_scene((0.65, 0.78, 0.92), 0.15, 0.6),
    "deep blue sky": bright_scene((0.15, 0.35, 0.8), 0.1, 1),
    "overcast sky with a bird": bright_scene(0.7, 0.15, 0.15, 2),
    "overcast street": as_bytes(
        np.where(np.arange(SHAPE[0])[:, None, None] < 30, 0.85, 0.1 + 0.45 * scene())
    ),
    "pencil on paper": as_bytes(np.where(scene()[..., :1] < 0.1, 0.45, np.full(SHAPE, 0.92))),
}


@pytest.mark.parametrize("name", BRIGHT_SCENES)
def test_clean_bright_scenes_come_back_bit_for_bit(name):
    for settings in ({}, exposure.FOR_DETECTORS, {"dark_level": 0.46}):  # The last: segmentation's.
        np.testing.assert_array_equal(once(BRIGHT_SCENES[name], **settings), BRIGHT_SCENES[name])


def test_for_detectors_darkness_is_left_alone_and_fog_is_not():
    for light in (0.35, 0.2, 0.1, 0.03):
        dark = as_bytes(light * scene())
        np.testing.assert_array_equal(once(dark, **exposure.FOR_DETECTORS), dark)
    assert once(FOGGY, **exposure.FOR_DETECTORS).std() > 3 * FOGGY.std()


def test_the_tint_of_darkness_is_removed():
    means = once(as_bytes(scene() * [0.3, 0.25, 0.2])).mean((0, 1))
    assert np.ptp(means) < 5


@pytest.mark.parametrize("image", [FOGGY, DARK], ids=["fog", "dark"])
def test_bars_and_captions_do_not_hide_drift(image):
    captioned = image.copy()
    captioned[2:10, 2:50], captioned[2:10, 2:50:4] = 0, 255
    middle = np.s_[50:110, 60:170]
    for spoiled in (letterboxed(image), captioned):
        assert distance(once(spoiled)[middle], once(image)[middle]) < 10


def test_amplified_noise_is_smoothed_by_the_binomial_filter():
    noise = np.random.default_rng(0).normal(0, 0.02, SHAPE)
    noisy = as_bytes(0.6 + 0.25 * scene() + noise)
    raw = once(noisy, tolerated_noise=1, target_mean=0).astype(float)
    expected = ndimage.gaussian_filter(raw, (1, 1, 0), mode="nearest")
    assert distance(once(noisy, target_mean=0), expected) < 0.2 * distance(raw, expected)


@pytest.mark.parametrize("level", [0, 0.05, 0.5, 1])
@pytest.mark.parametrize("noise", [0, 0.004, 0.04])
@pytest.mark.parametrize("slope", [0, 0.1])
def test_a_blank_frame_is_left_alone_even_in_a_dark_stream(level, noise, slope):
    grain = np.random.default_rng(0).normal(0, noise, (*SHAPE[:2], 1))
    blank = as_bytes(np.full(SHAPE, level) + grain + np.linspace(0, slope, SHAPE[1])[:, None])
    _, result, after = stream([DARK, blank, DARK])
    np.testing.assert_array_equal(result, blank)
    np.testing.assert_array_equal(after, once(DARK))


def test_the_gain_is_capped():
    assert once(FOGGY, max_gain=2, target_mean=0).std() == pytest.approx(2 * FOGGY.std(), rel=0.1)


@pytest.mark.parametrize(
    "fade", [lambda u: (1 - 0.7 * u) * scene(), lambda u: scene() + 0.5 * u * (0.8 - scene())]
)
def test_the_hand_over_has_no_jump(fade):
    images = [as_bytes(fade(u)) for u in np.linspace(0, 1, 120)]
    results = stream(images, memory_seconds=0)
    largest_step = max(map(distance, results, results[1:], strict=False))
    np.testing.assert_array_equal(results[0], images[0])
    assert largest_step < 0.2 * distance(results[-1], images[-1])


def test_unrelated_pictures_are_each_corrected_as_if_alone():
    images = [FOGGY, CLEAR, DARK, as_bytes(0.25 * scene(1)), as_bytes(scene(2)), FOGGY]
    for image, result in zip(images, stream(images), strict=True):
        np.testing.assert_array_equal(result, once(image))


@pytest.mark.parametrize(
    ("interval", "kept"), [(0.05, np.exp(-0.2)), (0.5, np.exp(-2)), (np.nan, np.exp(-0.4)), (-1, 0)]
)
@pytest.mark.parametrize("start", [5.0, 4095.99, 200 * 86_400.0, 1.8e9])
def test_levels_are_forgotten_by_the_second(start, interval, kept):
    paler = FOGGY + 1
    before, _ = exposure.step(exposure.init(), FOGGY, start)
    alone, _ = exposure.step(exposure.init(), paler, start)
    after, _ = exposure.step(before, paler, start + interval)
    old, new = float(before.levels.white), float(alone.levels.white)
    assert new - old == pytest.approx(1 / 255, abs=1e-5)
    assert float(after.levels.white) == pytest.approx(kept * old + (1 - kept) * new, abs=1e-5)


def test_it_scans_without_times_and_sweeps_settings_under_vmap():
    states = [exposure.init(), exposure.init(fog_level=1, dark_level=0)]
    images = np.stack([FOGGY, DARK])
    sweep = jax.jit(jax.vmap(lambda state: jax.lax.scan(exposure.step, state, images)[1]))
    on, off = sweep(jax.tree.map(lambda *leaves: jnp.stack(leaves), *states))
    np.testing.assert_allclose(np.int16(on), [once(FOGGY), once(DARK)], atol=1)
    np.testing.assert_array_equal(off, images)


def test_the_size_may_change_within_a_stream():
    images = [DARK, DARK[:1, :3], DARK]
    assert [result.shape for result in stream(images)] == [image.shape for image in images]


@pytest.mark.parametrize("image", [scene(), CLEAR[..., 0], CLEAR[..., :2], CLEAR[:0]])
def test_other_arrays_are_refused(image):
    with pytest.raises(InputError, match=r"uint8 array \[height, width, 3\]"):
        once(image)


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="Nearest: 'max_gain'"):
        exposure.init(maxgain=2)
    with pytest.raises(InputError, match="max_gain must be a number from 1"):
        exposure.init(max_gain=0)
