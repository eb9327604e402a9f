import numpy as np
import pytest
import scipy.stats

from trust_jax.evaluation.bootstrap import paired_interval

DIFFERENCES = np.random.default_rng(0).normal(1, 2, 30)
CLIPS = [f"clip{i}" for i in range(30)]


def test_agrees_with_scipy():
    expected = scipy.stats.bootstrap([DIFFERENCES], np.mean, method="percentile", rng=1)
    interval = paired_interval(DIFFERENCES, CLIPS)
    assert interval == pytest.approx((DIFFERENCES.mean(), *expected.confidence_interval), abs=0.04)


def test_copies_of_a_clip_do_not_narrow_the_interval():
    copies = paired_interval(np.tile(DIFFERENCES, 3), CLIPS * 3)
    assert copies == pytest.approx(paired_interval(DIFFERENCES, CLIPS))


def test_one_scored_clip_has_no_interval():
    assert str(paired_interval([1, 2, np.nan], ["a", "a", "b"])) == "+1.50"
    assert np.isnan(paired_interval([np.nan], ["a"])).all()
