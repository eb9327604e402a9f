"""Methods that are composed outside the package."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

from tests.detection.synthetic import SPEC, all_finite, frame_of, play
from trust_jax import Adapter, InputError, Layer, chain, load_state, save_state, smooth
from trust_jax.detection.boxes import area
from trust_jax.detection.health import problems
from trust_jax.detection.info import Tracks
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.nms import LENIENT_NMS, MERGE_DUPLICATES, NMS
from trust_jax.detection.plus.rescoring import PLUS_RESCORING
from trust_jax.detection.plus.tracker import PLUS_TRACKER
from trust_jax.detection.settings import search_space, settings_of, with_settings
from trust_jax.detection.trust.cache import BCA_PLUS
from trust_jax.detection.trust.stad import TRACK_STAD_VMF
from trust_jax.detection.trust.tracker import TRACKER
from trust_jax.settings import Settings, number


class AreaSettings(Settings):
    min_area: float = number(200, within=(0, 1e6), search=(0, 400))


def drop_small(dropped, detections, context):
    small = detections.valid & (area(detections.boxes) < context.settings.min_area)
    return dropped + small.sum(), detections._replace(valid=detections.valid & ~small)


DROP_SMALL = Layer("drop_small", drop_small, lambda spec, settings: 0, AreaSettings)
MINE = chain(NMS, DROP_SMALL, MERGE_DUPLICATES, TRACKER)
LARGE, SMALL = [100, 100, 160, 180], [300, 300, 310, 310]
FRAMES = [frame_of([LARGE, SMALL] * (t != 4), [0.9, 0.9] * (t != 4), time=t / 10) for t in range(9)]


def test_a_user_s_layer_decides_what_is_tracked_and_smoothed():
    state, found = play(MINE, FRAMES)
    assert state.layers["drop_small"] == 8 and all_finite((state, found))
    assert found.valid.sum(axis=1).tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1]
    smoothed = smooth(found)
    np.testing.assert_allclose(smoothed.boxes[smoothed.valid], [LARGE] * 9, atol=0.01)
    assert not smoothed.track_ids[smoothed.valid].any()


def test_its_settings_are_read_varied_and_saved(tmp_path):
    assert settings_of(MINE.init(SPEC))["min_area"] == 200
    assert search_space(MINE.init(SPEC))["min_area"] == (0, 400)
    other = chain(NMS, DROP_SMALL, MERGE_DUPLICATES, TRACKER, min_area=50)
    assert other.step is MINE.step and play(other, FRAMES)[1].valid[0].sum() == 2
    chex.assert_trees_all_equal(with_settings(MINE, min_area=50).init(SPEC), other.init(SPEC))
    save_state(tmp_path / "s.npz", other.init(SPEC))
    assert settings_of(load_state(tmp_path / "s.npz", MINE.init(SPEC)))["min_area"] == 50
    with pytest.raises(InputError, match="Unknown numeric setting 'max_tracks'"):
        with_settings(MINE, max_tracks=5).init(SPEC)


def test_settings_are_found_in_any_state():
    adapter = Adapter(lambda spec: {"own": (AreaSettings(), 0)}, None)
    assert settings_of(with_settings(adapter, min_area=7).init(SPEC)) == {"min_area": 7}
    assert settings_of(0) == search_space(()) == problems({}) == {}


def test_the_default_method_is_a_plain_chain():
    method = METHODS["trust_plus"]
    composed = chain(LENIENT_NMS, MERGE_DUPLICATES, PLUS_TRACKER, PLUS_RESCORING, **method.settings)
    assert composed.step is make_adapter().step
    chex.assert_trees_all_equal(composed.init(SPEC), make_adapter().init(SPEC))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ((TRACKER, NMS), "'tracker' needs Candidates: put it after 'nms'"),
        ((NMS, TRACKER, PLUS_RESCORING), "needs TrackFit: put it after a layer that provides"),
        ((NMS, TRACKER, TRACK_STAD_VMF), "needs Seeds"),
        ((NMS, TRACKER, MERGE_DUPLICATES), "'merge' must come before 'tracker'"),
        ((NMS, BCA_PLUS), "'nms' and 'cache' both provide Candidates"),
        ((DROP_SMALL, DROP_SMALL), "Two layers are named 'drop_small'"),
        ((NMS._replace(needs=Tracks),), "must list infos in tuples"),
        (([NMS],), "each Layer as an argument, not a list"),
    ],
)
def test_a_wrong_order_is_refused_at_once(layers, message):
    with pytest.raises(InputError, match=message):
        chain(*layers)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, found, context: found, r"must return \(state, Detections\)"),
        (lambda state, found, context: context[Tracks], "reads Tracks must list it in `needs`"),
    ],
)
def test_a_layer_that_breaks_its_declaration_is_named(step, message):
    adapter = chain(Layer("mine", step))
    with pytest.raises(InputError, match=message):
        jax.eval_shape(adapter.step, adapter.init(SPEC), FRAMES[0])


def test_the_methods_are_listed_without_jax():
    code = "import sys, trust_jax.detection.methods; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
