import jax
import numpy as np
import pytest

from trust_jax.filters import multiple_model
from trust_jax.filters.running import RunningMean, two_sided_sum

FRAMES, INTERVAL = 80, 0.1


def still_and_swerving():
    """True and measured [frames, 4, 2] coordinates of a still box and a swerving one."""
    truth = np.zeros((FRAMES, 4, 2), np.float32)
    truth[:, 2:] = np.log(60)
    truth[:, 0, 1] = 80 * np.sin(2 * INTERVAL * np.arange(FRAMES))
    noise = np.random.default_rng(0).normal(size=truth.shape) * [[2], [2], [0.03], [0.03]]
    return truth, np.float32(truth + noise)


def errors(path, truth):
    return np.sqrt(np.mean((np.asarray(path) - truth)[20:, 0] ** 2, axis=0))


def test_one_bank_calms_a_still_box_and_keeps_up_with_a_swerving_one():
    truth, measured = still_and_swerving()
    ones = np.ones(2, np.float32)

    def step(bank, frame):
        bank = bank.predict(INTERVAL).update(frame[0], ones, ones, frame[1], INTERVAL)
        return bank, (bank.position, bank.models.position)

    born = np.tile(np.arange(FRAMES)[:, None] == 0, 2)
    _, (path, each) = jax.lax.scan(step, multiple_model.MultipleModel.start(2), (measured, born))
    raw, (still, swerving) = errors(measured, truth), errors(path, truth)
    assert still < 0.9 * raw[0] and swerving < 1.05 * raw[1]
    assert errors(each[:, 0], truth)[1] > 5 * swerving  # No one model does both.
    assert errors(each[:, -1], truth)[0] > 1.1 * still

    weights = np.ones((FRAMES, 2), np.float32)
    intervals = np.full(FRAMES, INTERVAL)
    smoothed, _ = jax.jit(multiple_model.smooth_motion)(measured, weights, weights, intervals)
    assert (errors(smoothed, truth) < 0.8 * errors(path, truth)).all()


def test_rts_equals_conditioning_the_joint_gaussian():
    rng = np.random.default_rng(0)
    intervals, noise = rng.uniform(0.05, 0.3, 12), rng.uniform(0.5, 2, 12)
    measured, seen = rng.normal(0, 3, 12), ~np.isin(np.arange(12), [0, 1, 5, 6, 11])
    path = jax.jit(multiple_model.rts)(
        np.tile(measured[:, None, None], (4, 1)), noise[:, None], seen[:, None], intervals
    )

    # From the first box on: its position, a drawn velocity, and integrated Brownian motion.
    t = intervals[2:].cumsum() - intervals[2]
    low, high, later = np.minimum.outer(t, t), np.maximum.outer(t, t), seen[2:] & (t > 0)
    for model, rate in enumerate(multiple_model.VELOCITY_NOISE[:, 0, 0]):
        prior = noise[2] + multiple_model.START_VELOCITY_VARIANCE[model, 0, 0] * low * high
        prior += rate * low**2 * (high / 2 - low / 6)
        gain = prior[:, later] @ np.linalg.inv(prior[later][:, later] + np.diag(noise[2:][later]))
        mean = measured[2] + gain @ (measured[2:][later] - measured[2])
        np.testing.assert_allclose(path.position[2:, model, 0, 0], mean, atol=5e-3)
        variance = np.diag(prior - gain @ prior[later])
        np.testing.assert_allclose(path.position_variance[2:, model, 0, 0], variance, rtol=5e-3)


def test_a_two_sided_sum_is_a_forward_and_a_backward_running_sum():
    rng = np.random.default_rng(0)
    values, times = rng.normal(size=9), rng.uniform(0, 0.5, 9).cumsum()

    def running(order):
        total = RunningMean(0, 0)
        for now, before in zip(order, [order[0], *order], strict=False):
            total = total.add(values[now], 1, np.exp(-abs(times[now] - times[before]) / 0.7))
            yield total.total

    expected = np.add(list(running(range(9))), list(running(range(8, -1, -1)))[::-1]) - values
    assert two_sided_sum(values, times, 0.7) == pytest.approx(expected, abs=1e-5)
