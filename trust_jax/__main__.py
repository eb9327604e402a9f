"""`python -m trust_jax` is the `trust-jax` program."""

import sys

from trust_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
