import chex
import numpy as np
import pytest

from tests.pipeline.fakes import SPEC
from trust_jax import InputError, load_state, make_adapter, save_state
from trust_jax.filters import exposure


def save_as_version_1(path, state, embeddings_shape):
    save_state(path, state)
    with np.load(path) as saved:
        arrays = {name: saved[name] for name in saved if not name.endswith("dark_range")}
    arrays["state[0].class_embeddings"] = np.ones(embeddings_shape, np.float32)
    np.savez(path, **arrays | {"state_version": 1})


def test_version_1_opens_with_the_settings_that_it_ran_under(tmp_path):
    state = make_adapter(nms_iou=0.4).init(SPEC), exposure.init(dark_level=0, dark_range=0.05)
    save_as_version_1(tmp_path / "s.npz", state, (SPEC.num_classes, SPEC.feature_dim))
    like = make_adapter().init(SPEC), exposure.init(**exposure.FOR_DETECTORS)
    chex.assert_trees_all_equal(load_state(tmp_path / "s.npz", like), state)


def test_version_1_of_another_detector_is_still_refused(tmp_path):
    state = (make_adapter("vanilla").init(SPEC),)
    save_as_version_1(tmp_path / "s.npz", state, (SPEC.num_classes + 1, SPEC.feature_dim))
    with pytest.raises(InputError, match="another method"):
        load_state(tmp_path / "s.npz", state)
