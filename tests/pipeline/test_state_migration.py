import chex
import jax
import numpy as np
import optax
import pytest

from tests.pipeline.fakes import SPEC
from tests.segmentation.helpers import model  # noqa: F401
from trust_jax import (
    InputError,
    load_segmenter,
    load_state,
    make_adapter,
    make_segmentation_adapter,
    save_state,
)
from trust_jax.filters import exposure
from trust_jax.segmentation import state as segmentation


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


@pytest.mark.parametrize("large", [300, 2**19])
def test_version_1_of_a_segmentation_method_keeps_its_moments(tmp_path, monkeypatch, model, large):  # noqa: F811
    def after_an_update():
        state = make_segmentation_adapter("ttap").init(load_segmenter(model))
        student, update = state.learned.student, segmentation.optimiser(state.settings).update
        _, moments = jax.jit(update)(student, state.learned.optimiser, student)
        return state, state._replace(learned=state.learned._replace(optimiser=moments))

    with monkeypatch.context() as version_1:
        version_1.setattr(optax, "partition", lambda parts, _: parts["small"])
        save_state(tmp_path / "s.npz", after_an_update()[1])
    with np.load(tmp_path / "s.npz") as saved:
        arrays = dict(saved) | {"state_version": 1}
    np.savez(tmp_path / "s.npz", **arrays)

    monkeypatch.setattr(segmentation, "_LARGE", large)
    like, expected = after_an_update()
    loaded = load_state(tmp_path / "s.npz", like)
    chex.assert_trees_all_close(loaded.learned, expected.learned, rtol=1e-6)
