"""What a program sets before it imports JAX. Importing the library sets nothing."""

import os

import platformdirs

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_FRACTIONS = {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"}


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder."""
    folder = platformdirs.user_cache_path("trust-jax", appauthor=False) / "xla"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def share_the_gpu() -> None:
    """Has JAX take memory as it needs it, and not 75% at once, unless the user has chosen."""
    if _FRACTIONS.isdisjoint(os.environ):
        os.environ.setdefault(_PREALLOCATE, "false")
