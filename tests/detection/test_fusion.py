import numpy as np
from scipy import special, stats

from trust_jax.detection.trust.fusion import FusionSettings, fuse, scale_odds

FIRST, SECOND = np.random.default_rng(0).dirichlet(np.full(5, 0.3), (2, 50))


def test_entropy_fusion_equals_the_equation():
    weights = np.exp(-stats.entropy([FIRST, SECOND], axis=-1))[..., None]
    expected = (weights[0] * FIRST + weights[1] * SECOND) / weights.sum(axis=0)
    np.testing.assert_allclose(fuse(FusionSettings(), FIRST, SECOND), expected, atol=1e-6)


def test_convex_fusion_equals_the_equation():
    fused = fuse(FusionSettings(fusion="convex", convex_weight=0.2), FIRST, SECOND)
    np.testing.assert_allclose(fused, 0.2 * SECOND + 0.8 * FIRST, atol=1e-6)


def test_scale_odds_shifts_the_logit_and_keeps_the_ends():
    scores, ratios = np.float32(np.random.default_rng(0).uniform([0, 0.1], [1, 6], (99, 2))).T
    expected = special.expit(special.logit(scores) + np.log(ratios))
    np.testing.assert_allclose(scale_odds(scores, ratios), expected, rtol=1e-5)
    np.testing.assert_array_equal(scale_odds(scores, np.float32(1)), scores)
    np.testing.assert_allclose(scale_odds(np.float32([0, 1]), np.float32(0.3)), [0, 1], atol=1e-6)
