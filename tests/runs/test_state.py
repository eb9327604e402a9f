import json
from collections import namedtuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.fakes import SPEC, SquareDetector, squares
from trust_jax import InputError, load_state, make_adapter, save_state
from trust_jax.filters.arrays import stack
from trust_jax.settings import Settings, number


def test_a_loaded_state_carries_on_exactly(tmp_path):
    adapter, detector = make_adapter(), SquareDetector()
    frames = [detector(image, index / 10) for index, image in enumerate(squares(8))]
    state = adapter.init(SPEC)
    for frame in frames[:-1]:
        state, _ = adapter.step(state, frame)
    save_state(tmp_path / "state", state)
    loaded = load_state(tmp_path / "state", like=adapter.init(SPEC))
    chex.assert_trees_all_equal(
        *jax.device_get([adapter.step(s, frames[-1]) for s in (loaded, state)])
    )


@pytest.mark.parametrize("like", [{"a": np.zeros(3)}, {"b": np.zeros(2)}, {"a": np.zeros(2, int)}])
def test_a_state_of_another_shape_is_refused(tmp_path, like):
    save_state(tmp_path / "s.npz", {"a": np.zeros(2)})
    with pytest.raises(InputError, match="another method"):
        load_state(tmp_path / "s.npz", like)


@pytest.mark.parametrize(
    ("arrays", "message"), [({"state_version": 99}, "version 99"), ({"a": 1}, "not a saved state")]
)
def test_other_files_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_state(tmp_path / "s.npz", {})


def test_a_state_with_another_choice_is_refused(tmp_path):
    save_state(tmp_path / "s.npz", make_adapter("vanilla", scoring="paper").init(SPEC))
    with pytest.raises(InputError, match="scoring is paper there and objectness here"):
        load_state(tmp_path / "s.npz", make_adapter("vanilla").init(SPEC))


def test_any_pytree_comes_back_with_its_settings(tmp_path):
    def tree(value):
        sweep = stack([make_adapter(nms_iou=value / n).init(SPEC) for n in (2, 3)])
        return {"a/b": value, "a": {"b": [2 * value, None]}, "settings": {3: sweep}}

    save_state(tmp_path / "s.npz", tree(0.7))
    loaded = load_state(tmp_path / "s.npz", tree(0.1))
    chex.assert_trees_all_equal(loaded, jax.tree.map(jax.numpy.asarray, tree(0.7)))


def test_renaming_or_regrouping_classes_changes_no_file(tmp_path):
    class Before(Settings):
        gain: float = number(0.25)

    class After(Settings):
        gain: float = number(0.5)

    save_state(tmp_path / "s.npz", namedtuple("Old", "count settings")(3, Before()))
    assert json.loads(np.load(tmp_path / "s.npz")["settings"].item()) == {
        "state/settings": {"gain": 0.25}
    }
    loaded = load_state(tmp_path / "s.npz", {"settings": After(), "count": 0})
    assert loaded == {"settings": After(gain=0.25), "count": 3}


def test_random_keys_and_bfloat16_come_back(tmp_path):
    def state(seed):
        return {"key": jax.random.key(seed), "mean": jnp.full(2, seed / 3, jnp.bfloat16)}

    save_state(tmp_path / "s.npz", state(7))
    loaded = load_state(tmp_path / "s.npz", like=state(0))
    assert loaded["key"] == state(7)["key"] and loaded["mean"].dtype == jnp.bfloat16
    assert (loaded["mean"] == state(7)["mean"]).all()
