import numpy as np
import pytest

from trust_jax.data.drift import DRIFTS, apply_drift, drifting
from trust_jax.errors import InputError

PICTURE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8).repeat(8, 0).repeat(8, 1)
GREY = np.full((90, 400, 3), 102, np.uint8)  # 0.4


def drifted(image, kind, level):
    return apply_drift(image, kind, level, np.random.default_rng(0)) / 255


def stream(kind, **options):
    frames = [(index / 10, PICTURE) for index in range(5)]
    times, images = zip(*drifting(frames, kind, 5, **options), strict=True)
    assert times == (0, 0.1, 0.2, 0.3, 0.4)
    return np.array(images)


@pytest.mark.parametrize("level", [0, 0.5, 1])
def test_fog_and_night_follow_their_formulas(level):
    fog = drifted(GREY, "fog", level)
    for rows, depth in ((fog[:30], 1), (fog[-1], 0.35)):
        transmission = np.exp(-(0.6 + 2.2 * level) * depth)
        assert rows.mean() == pytest.approx(
            0.4 * transmission + 0.78 * (1 - transmission), abs=2e-3
        )
        assert rows.std() == pytest.approx(0.012, rel=0.1)

    night, gain = drifted(GREY, "night", level), 0.35 * 0.1**level
    light = 0.4**1.4 * gain
    assert night.mean() == pytest.approx(light / gain**0.55, abs=3e-3)
    assert night.std() == pytest.approx((0.0012 * light + 0.00003) ** 0.5 / gain**0.55, rel=0.1)


@pytest.mark.parametrize("kind", DRIFTS)
def test_drift_deepens_or_comes_back_and_is_seeded(kind):
    def damage(images):
        assert (images.shape[1:], images.dtype) == (PICTURE.shape, np.uint8)
        return np.abs(images - PICTURE.astype(float)).mean(axis=(1, 2, 3))

    assert (np.diff(damage(stream(kind))) > 0).all()
    assert np.sign(np.diff(damage(stream(kind, profile="out_and_back")))).tolist() == [1, 1, -1, -1]
    assert np.array_equal(stream(kind), stream(kind))
    assert np.array_equal(stream(kind), stream(kind, seed=1)) == (kind == "blur")


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(InputError, match="'fog'"):
        drifting([], "fogg", 5)
    with pytest.raises(InputError, match="'ramp'"):
        drifting([], "fog", 5, profile="rampe")
    with pytest.raises(InputError, match="between 0 and 1"):
        drifted(GREY, "fog", 2)
