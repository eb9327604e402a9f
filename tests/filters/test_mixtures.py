import dataclasses

import jax
import mpmath
import numpy as np
import pytest

from tests.detection import reference
from trust_jax.filters.gaussian import GaussianMixture, GaussianSettings, smooth_oldest
from trust_jax.filters.vmf import VmfMixture, VmfSettings, mean_resultant_length

FORMS = {
    "vmf": (VmfMixture, VmfSettings(window=4, max_class_share=0.3), reference.Vmf),
    "gaussian": (GaussianMixture, GaussianSettings(), reference.Gaussian),
    "gaussian_rts": (GaussianMixture, GaussianSettings(smoothing_lag=3), reference.Gaussian),
}


@pytest.mark.parametrize("dim", [3, 16, 256, 262, 512, 768, 4096])
def test_bessel_ratio_equals_mpmath(dim):
    concentrations = np.logspace(-3, 4, 15, dtype=np.float32)
    exact = [
        float(mpmath.besseli(dim / 2, float(k)) / mpmath.besseli(dim / 2 - 1, float(k)))
        for k in concentrations
    ]
    np.testing.assert_allclose(mean_resultant_length(dim, concentrations), exact, rtol=1e-4)


def test_rts_equals_conditioning_the_joint_gaussian():
    rng = np.random.default_rng(0)
    drift, observed, noise = rng.uniform(0.1, 1, 6), rng.normal(size=6), 0.7
    means, variances, mean, variance = [], [], 0, 0
    for added, value in zip(drift, observed, strict=True):
        gain = (variance + added) / (variance + added + noise)
        mean, variance = mean + gain * (value - mean), (1 - gain) * (variance + added)
        means.append([[mean]])
        variances.append([variance])

    prior = np.minimum.outer(drift.cumsum(), drift.cumsum())
    gain = prior @ np.linalg.inv(prior + noise * np.eye(6))
    mean, variance = smooth_oldest(np.array(means), np.array(variances), drift[:, None])
    assert mean.item() == pytest.approx((gain @ observed)[0])
    assert variance.item() == pytest.approx((prior - gain @ prior)[0, 0])


def turning_stream(frames=60, samples=12):
    """Two classes whose features each turn by 80 degrees, towards the other's start."""
    rng = np.random.default_rng(0)
    for angle in np.linspace(0, np.radians(80), frames):
        centres = np.zeros((2, 8))
        centres[:, :2] = [[np.cos(angle), np.sin(angle)], [-np.cos(angle), -np.sin(angle)]]
        labels = rng.integers(2, size=samples)
        features = reference.unit(centres[labels] + 0.1 * rng.normal(size=(samples, 8)))
        told = np.where(rng.uniform(size=samples) < 0.1, 1 - labels, labels)
        probs = np.where(np.eye(2)[told], 0.8, 0.2)
        yield centres, labels, features, probs, rng.uniform(size=samples) < rng.choice([0, 1, 0.8])


@pytest.mark.parametrize("form", FORMS)
def test_equals_the_equations_and_follows_drift(form):
    kind, settings, oracle_kind = FORMS[form]
    stream = list(turning_stream())
    start, prior = stream[0][0], np.array([0.5, 0.5])
    mixture = kind.start(settings, np.float32(start), np.float32(prior), 12)
    oracle = oracle_kind(dataclasses.asdict(settings), start, prior)

    @jax.jit
    def step(mixture, features, probs, used):
        mixture = mixture.predict(settings, 0.1)
        return mixture.update(settings, features, probs, used), mixture.classify(settings, features)

    mistakes = []
    for _, labels, features, probs, used in stream:
        mixture, posterior = step(mixture, features, probs, used)
        oracle.predict(0.1)
        np.testing.assert_allclose(posterior, oracle.classify(features), atol=1e-4)
        oracle.update(features[used], probs[used])
        mistakes.append(posterior.argmax(axis=1) != labels)

    prototypes = mixture.directions if form == "vmf" else mixture.means[-1]
    final = stream[-1][0]
    assert (start * final).sum(axis=1).max() < 0.2
    assert (prototypes * final).sum(axis=1).min() > 0.95
    assert np.mean(mistakes) < 0.01  # The detector is wrong on a tenth.
