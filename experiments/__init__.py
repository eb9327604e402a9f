"""One absl script per table or benchmark; run each as `python -m experiments.NAME`."""
