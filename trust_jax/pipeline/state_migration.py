"""Brings the arrays of a saved state of version 1 up to date."""

from collections.abc import Mapping

import numpy as np

from trust_jax.data import npz

_FIXED_DARK_RANGE = np.float32(0.05)


def from_version_1(
    stored: Mapping[str, npz.AnyArray], expected: Mapping[str, np.ndarray]
) -> dict[str, npz.AnyArray]:
    """Returns `stored` with the names and shapes of `expected`, if it is the same method's."""
    migrated = dict(stored)
    for name, leaf in expected.items():
        # The exposure stage's hand-over to darkness had a fixed width.
        if name.endswith(".settings.dark_range"):
            migrated.setdefault(name, np.asarray(_FIXED_DARK_RANGE))
        # Every method kept the class embeddings, whether it read them or not.
        if (
            name.endswith(".class_embeddings")
            and name in stored
            and leaf.shape[1:] == stored[name].shape
        ):
            migrated[name] = leaf
    return migrated
