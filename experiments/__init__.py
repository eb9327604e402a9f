"""One absl script per table or benchmark; run each as `python -m experiments.NAME`."""

from trust_jax.environment import share_the_gpu

share_the_gpu()  # Here, as it runs before any script can start JAX.
