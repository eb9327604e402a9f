"""States that 0.1.0 (version 1) and 0.2.0 (version 2) wrote; saved_states/write.py says how."""

import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.detection.synthetic import SPEC, stack
from trust_jax import (
    FrameOutputs,
    InputError,
    load_segmenter,
    load_state,
    make_adapter,
    make_segmentation_adapter,
    save_state,
)
from trust_jax.detection.settings import settings_of
from trust_jax.filters import exposure
from trust_jax.runs.checkpoint import Checkpoint

FOLDER = Path(__file__).parent / "saved_states"
with tarfile.open(FOLDER / "states.tar.xz") as archive:
    NAMES = [Path(name).stem for name in archive.getnames() if name.startswith("2/")]
PRESETS = [name.split(".")[1] for name in NAMES if "segmentation" in name and "next" not in name]
METHODS = [name[:-5] for name in NAMES if "next" in name and not name.startswith(("seg", "expo"))]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("states")
    with tarfile.open(FOLDER / "states.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def adapter_of(name):
    method, _, scoring = name.partition(".")
    return make_adapter(method, scoring=scoring or "objectness")


def test_the_archive_has_every_method_of_0_2_0():
    assert (len(METHODS), len(PRESETS)) == (14, 28)


@pytest.mark.parametrize("version", "12")
def test_trust_plus_carries_its_tracks_and_ids_into_the_new_tracker(old, version):
    adapter, frames = make_adapter(), np.load(old / "frames.npz")
    state = load_state(old / version / "trust_plus.npz", adapter.init(SPEC))
    assert (settings_of(state)["nms_iou"], settings_of(state)["miss_penalty"]) == (0.45, 0.9)
    expected = np.load(old / version / "trust_plus.next.npz")
    for t, scores in enumerate(expected["scores"][:, : SPEC.num_queries]):
        fields = {field: frames[field][t] for field in frames}
        state, found = adapter.step(state, FrameOutputs(**fields, time_remainder=np.float32(0)))
        [rows] = np.nonzero(scores >= 0.5)
        assert len(rows) >= 4
        np.testing.assert_array_equal(found.track_ids[rows], expected["track_ids"][t, rows])
        np.testing.assert_allclose(found.boxes[rows], expected["boxes"][t, rows], atol=3)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "trust_plus"])
def test_a_detection_method_carries_on_as_0_2_0_does(old, name):
    adapter, frames = adapter_of(name), np.load(old / "frames.npz")
    for version in "12":
        state = load_state(old / version / f"{name}.npz", adapter.init(SPEC))
        assert settings_of(state)["nms_iou"] == 0.45
        expected = np.load(old / version / f"{name}.next.npz")
        for t, valid in enumerate(expected["valid"]):
            fields = {field: frames[field][t] for field in frames}
            state, found = adapter.step(state, FrameOutputs(**fields, time_remainder=np.float32(0)))
            np.testing.assert_array_equal(found.valid, valid)
            for field in ("boxes", "scores", "track_ids"):
                values = np.asarray(getattr(found, field))
                np.testing.assert_allclose(values[valid], expected[field][t][valid], rtol=1e-4)


@pytest.mark.parametrize("version", "12")
@pytest.mark.parametrize(
    ("saved", "other", "difference"),
    [
        ("trust_plus", make_adapter("tracking"), "absent"),
        ("bca_plus", make_adapter("enhanced_bca_plus"), "entry_seconds is absent"),
        ("vanilla", make_adapter("vanilla", scoring="paper"), "scoring is objectness"),
        ("stad_vmf", make_adapter("stad_vmf", em_iterations=2), "em_iterations is 3"),
        ("exposure", make_adapter("vanilla"), "absent"),
    ],
)
def test_an_old_state_of_another_method_is_refused(old, version, saved, other, difference):
    with pytest.raises(InputError, match=f"another method.*{difference}"):
        load_state(old / version / f"{saved}.npz", other.init(SPEC))


@pytest.mark.parametrize("version", "12")
def test_the_exposure_stage_carries_on_as_0_2_0_does(old, version):
    state = load_state(old / version / "exposure.npz", exposure.init(dark_range=0.5))
    assert (state.settings.target_mean, state.settings.dark_range) == pytest.approx((0.3, 0.05))
    _, image = exposure.step(state, np.load(old / "images.npz")["images"][0])
    expected = np.load(old / version / "exposure.next.npz")["output"][0]
    np.testing.assert_allclose(np.int32(image), expected, atol=1)


@pytest.mark.parametrize("name", PRESETS)
def test_a_segmentation_preset_opens_with_its_values(old, name):
    like = make_segmentation_adapter(name).init(load_segmenter(old / "model"))
    for version in "12":
        path = old / version / f"segmentation.{name}.npz"
        leaves, stored = jax.tree.leaves(load_state(path, like).learned), np.load(path)
        learned = [stored[key] for key in stored if ".learned" in key and "settings" not in key]
        assert sum(np.float64(leaf).sum() for leaf in leaves if leaf.ndim) == pytest.approx(
            sum(np.float64(leaf).sum() for leaf in learned if leaf.ndim)
        )


def test_a_segmentation_preset_carries_on_as_0_2_0_does(old):
    adapter = make_segmentation_adapter("steady")
    like = adapter.init(load_segmenter(old / "model"))
    for version in "12":
        state = load_state(old / version / "segmentation.steady.npz", like)
        _, mask = adapter.step(state, np.load(old / "images.npz")["images"][0])
        expected = np.load(old / version / "segmentation.steady.next.npz")["output"][0]
        assert np.mean(mask == expected) > 0.995


def test_version_1_moments_are_divided_among_large_tensors(old, monkeypatch):
    monkeypatch.setattr("trust_jax.segmentation.state._LARGE", 300)
    like = make_segmentation_adapter("ttap").init(load_segmenter(old / "model"))
    path = old / "1/segmentation.ttap.npz"
    loaded = load_state(path, like).learned
    [joined] = [array for key, array in np.load(path).items() if key.endswith("r[0][1][0].nu")]
    moments, start = loaded.optimiser[0].inner_states["large"].inner_state[1][0].nu, 0
    assert joined.any() and jax.tree.leaves(moments)
    for name, weight in sorted(loaded.student.weights.items()):
        if weight.size > 300:
            np.testing.assert_array_equal(moments[name].ravel(), joined[start:][: weight.size])
        start += weight.size


@pytest.mark.parametrize("version", [3, 4, 5])
def test_a_later_version_keeps_everything_and_gains_what_it_lacked(tmp_path, version):
    path = FOLDER / f"version_{version}.npz"
    save_state(tmp_path / "s.npz", load_state(path, make_adapter(max_tracks=16).init(SPEC)))
    before, after = dict(np.load(path)), np.load(tmp_path / "s.npz")
    scoring = "state/layers/plus_rescoring"
    assert before[f"{scoring}/next_id"] > 3 and before.pop("state_version") == version
    assert set(before) < set(after)
    before.setdefault(f"{scoring}/peak_logit", before[f"{scoring}/latest_logit"])
    for key in set(after) - {"state_version"}:
        np.testing.assert_array_equal(after[key], before.get(key, 0))


def test_today_s_keys_are_those_of_version_6(tmp_path):
    """A renamed field or layer would orphan users' files. It needs a migration, not a new list."""
    keys = set()
    for name in METHODS:
        save_state(tmp_path / "s.npz", adapter_of(name).init(SPEC))
        keys |= set(np.load(tmp_path / "s.npz"))
    assert sorted(keys) == (FOLDER / "keys_of_version_6.txt").read_text().split()


def test_an_offline_checkpoint_keeps_its_tracks_and_ids(tmp_path):
    with tarfile.open(FOLDER / "offline.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    like, expected = make_adapter().init(SPEC), np.load(tmp_path / "ending.npz")
    Checkpoint.load(tmp_path / "checkpoint.npz", like).save(tmp_path / "again.npz")
    checkpoint = Checkpoint.load(tmp_path / "again.npz", like)
    assert (checkpoint.frames, checkpoint.seen) == (64, 100)
    found = stack(checkpoint.window.flush())
    rows = (expected["scores"] >= 0.5) & (found.source_query >= 0)
    assert rows.sum() > 200
    np.testing.assert_array_equal(found.track_ids[rows], expected["track_ids"][rows])
    np.testing.assert_allclose(found.boxes[rows], expected["boxes"][rows], atol=3)
