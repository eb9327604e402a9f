import jax
import numpy as np
import pytest
import safetensors.numpy

from trust_jax.errors import InputError

TOLERANCES = {
    "boxes": 1e-3,  # Pixels.
    "scores": 1e-5,
    "class_probs": 1e-5,
    "features": 1e-4,
    "class_embeddings": 1e-4,
}


def assert_same_answer(outputs, expected):
    for field, tolerance in TOLERANCES.items():
        actual, desired = getattr(outputs, field), getattr(expected, field)
        np.testing.assert_allclose(actual, desired, rtol=0, atol=tolerance, err_msg=field)


def assert_same_parameters(detector, other):
    pairs = zip(jax.tree.leaves(detector.network), jax.tree.leaves(other.network), strict=True)
    for actual, desired in pairs:
        np.testing.assert_array_equal(actual, desired)


def rewrite_tensors(folder, change):
    """Replaces a checkpoint's dictionary of tensors with `change` of it."""
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load(path.read_bytes())), path)
    return folder


def from_hub(load, model, *arguments):
    """Skips the test where the hub does not serve the model. Any other error is a failure."""
    try:
        return load(model, *arguments)
    except InputError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip(f"the Hugging Face hub does not serve {model} here")
