import jax
import numpy as np
import pytest

from trust_jax.filters.running import RunningLine


@pytest.mark.parametrize(("pace", "offset"), [(0.03, 0), (60, 4000)])
def test_a_running_line_is_the_weighted_least_squares_line(pace, offset):
    rng = np.random.default_rng(0)
    steps, weights = pace * rng.uniform(0.5, 2, 40), rng.random(40) * (rng.random(40) < 0.7)
    times = np.cumsum(steps) - steps.sum()
    values = offset + 3 * times / pace + rng.normal(size=40)
    line = RunningLine.start(())
    for value, weight, step in np.float32([values, weights, steps]).T:
        line = jax.jit(RunningLine.add)(line, value, weight, step, np.exp(-step / pace / 10))

    weights *= np.exp(times / pace / 10)
    slope, present = np.polyfit(times, values, 1, w=np.sqrt(weights))
    residual = np.average((values - present - slope * times) ** 2, weights=weights)
    np.testing.assert_allclose(line.fit(0)[:2], [present, slope], rtol=1e-4, atol=1e-4)
    assert line.fit(0)[2] == pytest.approx(residual, rel=0.01)
