"""What the benchmarks count, as opposed to what they time."""

import jax
import jax.numpy as jnp

from experiments.benchmark_layers import count_operations


def test_operations_are_counted_through_loops_and_convolutions():
    def network(x, kernel, matrix):
        x = jax.lax.conv(x, kernel, (1, 1), "VALID")[0]  # 5 channels of 4 x 4.
        return jax.lax.fori_loop(0, 7, lambda _, x: x @ matrix, x)

    jaxpr = jax.make_jaxpr(network)(*map(jnp.ones, [(1, 2, 6, 6), (5, 2, 3, 3), (4, 4)])).jaxpr
    assert count_operations(jaxpr) == 2 * 80 * (2 * 3 * 3 + 7 * 4)
