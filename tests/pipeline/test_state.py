import chex
import jax
import numpy as np
import pytest

from tests.pipeline.fakes import SPEC, SquareDetector, squares
from trust_jax import InputError, load_state, make_adapter, save_state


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
    ("arrays", "message"), [({"state_version": 3}, "version 3"), ({"a": 1}, "not a saved state")]
)
def test_other_files_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_state(tmp_path / "s.npz", {})


def test_a_state_with_another_choice_is_refused(tmp_path):
    save_state(tmp_path / "s.npz", make_adapter("vanilla", scoring="paper").init(SPEC))
    with pytest.raises(InputError, match="paper, which here is objectness"):
        load_state(tmp_path / "s.npz", make_adapter("vanilla").init(SPEC))
