import jax
import numpy as np
import pytest
from scipy.linalg import expm

from trust_jax.filters import kalman


def discretise(seconds, position_noise, velocity_noise):
    """The 8-D transition and process noise, by Van Loan's matrix exponential."""
    drift = np.eye(8, k=4)
    diffusion = np.diag([*position_noise, *velocity_noise])
    block = expm(seconds * np.block([[-drift, diffusion], [np.zeros((8, 8)), drift.T]]))
    transition = block[8:, 8:].T
    return transition, transition @ block[:8, 8:]


def dense(motion):
    x, v, xx, xv, vv = map(np.asarray, motion)
    return np.r_[x, v], np.block([[np.diag(xx), np.diag(xv)], [np.diag(xv), np.diag(vv)]])


@pytest.mark.parametrize("seed", range(3))
def test_equals_the_dense_8d_filter_with_joseph_updates(seed):
    rng = np.random.default_rng(seed)
    position_noise, velocity_noise, noise = rng.uniform(0.1, 10, (3, 4))
    motion = kalman.start(np.float32([1500, 700, 4e4, 0.5]), 10, 1e5)
    mean, covariance = dense(motion)
    observe = np.eye(4, 8)
    for _ in range(40):
        seconds = rng.uniform(0.02, 0.5)
        transition, process = discretise(seconds, position_noise, velocity_noise)
        mean, covariance = transition @ mean, transition @ covariance @ transition.T + process
        measured = mean[:4] + rng.normal(size=4)
        gain = covariance @ observe.T @ np.linalg.inv(covariance[:4, :4] + np.diag(noise))
        keep = np.eye(8) - gain @ observe
        mean = mean + gain @ (measured - mean[:4])
        covariance = keep @ covariance @ keep.T + gain @ np.diag(noise) @ gain.T

        motion = kalman.predict(motion, seconds, position_noise, velocity_noise)
        motion = kalman.update(motion, measured, noise)
        np.testing.assert_allclose(dense(motion)[0], mean, rtol=1e-5, atol=0.05)
        np.testing.assert_allclose(dense(motion)[1], covariance, rtol=2e-3, atol=1e-6)


def test_two_short_steps_equal_one_long_one():
    motion = kalman.Motion(*np.float32([[3], [2], [1], [0.5], [4]]))
    twice = kalman.predict(kalman.predict(motion, 0.1, 2, 30), 0.25, 2, 30)
    np.testing.assert_allclose(twice, kalman.predict(motion, 0.35, 2, 30), rtol=1e-6)


def test_covariance_stays_positive_through_any_gaps():
    gaps = 10 ** np.random.default_rng(0).uniform(-3, 3.5, 5000).astype(np.float32)

    def step(motion, seconds):
        motion = kalman.update(kalman.predict(motion, seconds, 0, 1e-3), np.ones(1), 1)
        return motion, motion

    _, path = jax.lax.scan(step, kalman.start(jax.numpy.ones(1), 10, 1e5), gaps)
    assert np.isfinite(path).all()
    assert (path.position_variance > 0).all() and (path.velocity_variance > 0).all()
    assert (path.covariance**2 <= 1.001 * path.position_variance * path.velocity_variance).all()


def test_a_measured_velocity_conditions_the_dense_filter():
    motion = kalman.Motion(*np.float32([[3], [2], [1], [0.5], [4]]))
    mean, covariance = dense(motion)
    gain = covariance[:, 1] / (covariance[1, 1] + 0.7)
    found = dense(kalman.update_velocity(motion, np.float32([5]), 0.7))
    np.testing.assert_allclose(found[0], mean + gain * (5 - mean[1]), rtol=1e-6)
    np.testing.assert_allclose(found[1], covariance - np.outer(gain, covariance[1]), rtol=1e-6)
