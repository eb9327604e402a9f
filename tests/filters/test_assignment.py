import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from trust_jax.filters.assignment import assign, pair_in_order


@pytest.mark.parametrize("shape", [(1, 1), (7, 12), (30, 9), (40, 40)])
def test_total_gain_equals_scipy(shape):
    rng = np.random.default_rng(0)
    gains = rng.uniform(size=(120, *shape)) - rng.uniform(0, 1, (120, 1, 1))
    gains[::3] = gains[::3].round(1)  # Ties.
    gains[1::3] += rng.uniform(size=(40, 1, shape[1])) ** 4  # Columns that every row wants.
    gains[0] = 0
    for gain, columns in zip(gains, np.asarray(jax.jit(jax.vmap(assign))(gains)), strict=True):
        rows = np.flatnonzero(columns >= 0)
        assert len(set(columns[rows])) == len(rows)
        assert (gain[rows, columns[rows]] > 0).all()
        best = gain.clip(0)[linear_sum_assignment(gain.clip(0), maximize=True)].sum()
        assert gain[rows, columns[rows]].sum() == pytest.approx(best, abs=1e-5)


def test_nan_is_never_matched():
    assert assign(np.float32([[np.nan, 0.5], [np.nan, np.nan]])).tolist() == [1, -1]


def test_pair_in_order_stops_when_either_side_runs_out():
    few, many = np.array([0, 1, 0, 1], bool), np.array([1, 0, 1, 0, 1, 1], bool)
    assert pair_in_order(few, many).tolist() == [-1, 0, -1, 2]
    assert pair_in_order(many, few).tolist() == [1, -1, 3, -1, -1, -1]
