"""What holds for every method, and for each of the paper's. One file shares their compilations."""

import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest

from tests.detection import reference
from tests.detection.synthetic import INTERVAL, SPEC, all_finite, frame_of, play, stack, street
from trust_jax.detection.health import problems
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.settings import search_space, settings_of
from trust_jax.errors import InputError
from trust_jax.types import ScoreScale

PAPER_METHODS = [name for name in METHODS if name != "trust_plus"]
TRACKERS = [name for name in METHODS if name.startswith(("trust", "tracking"))]
BOX = [100, 100, 160, 180]

every_method = pytest.mark.parametrize("name", METHODS)
# For tests that compile anew. Each other method differs by a switch in one of these layers.
every_kind_of_layer = pytest.mark.parametrize(
    "name", ["trust_plus", "trust", "tracking_gaussian", "stad_vmf", "stad_gaussian"]
)


@functools.partial(jax.jit, static_argnums=0)
def scan_batch(step, states, videos):
    return jax.vmap(functools.partial(jax.lax.scan, step))(states, videos)


def assert_same_detections(a, b):
    np.testing.assert_array_equal(a.valid, b.valid)
    for field in ("boxes", "scores", "labels", "class_probs", "track_ids", "source_query"):
        left, right = (np.asarray(getattr(each, field))[np.asarray(a.valid)] for each in (a, b))
        np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-4, err_msg=field)


@every_method
def test_a_state_keeps_its_types_and_settings_share_a_step(name):
    adapter = make_adapter(name)
    assert make_adapter(name, confident_score=0.6).step is adapter.step
    state, found = play(adapter, street(24)[0])
    chex.assert_trees_all_equal_shapes_and_dtypes(adapter.init(SPEC), state)
    assert all_finite((state, found)) and not problems(state) and found.valid.sum() > 100


@every_kind_of_layer
def test_a_scan_under_vmap_equals_a_loop(name):
    adapters = make_adapter(name), make_adapter(name, confident_score=0.6)
    videos = [street(24, seed)[0] for seed in (0, 1)]
    looped = stack(list(map(play, adapters, videos, strict=True)))
    starts = stack([adapter.init(SPEC) for adapter in adapters])
    states, found = scan_batch(adapters[0].step, starts, stack(list(map(stack, videos))))
    assert_same_detections(found, looped[1])
    chex.assert_trees_all_close(states, looped[0], rtol=1e-3, atol=1e-3)


@every_kind_of_layer
def test_padding_changes_nothing(name):
    adapter, frames = make_adapter(name), street(24)[0]

    # Padding rows may hold anything. They go in front, so that every query's index moves.
    def padded(frame):
        junk = {
            field: np.insert(getattr(frame, field), [0] * 8, value, axis=0)
            for field, value in {
                "boxes": 9,
                "scores": 0,
                "class_probs": 1,
                "features": np.nan,
            }.items()
        }
        return frame._replace(**junk)

    state, wide = play(adapter, map(padded, frames), num_queries=SPEC.num_queries + 8)
    assert not wide.valid[:, :8].any() and not problems(state)
    wide = wide._replace(source_query=np.maximum(wide.source_query - 8, -1))
    wide = jax.tree.map(lambda field: field[:, 8:], wide._replace(trace=None))
    assert_same_detections(wide, play(adapter, frames)[1])


@every_method
def test_step_compiles_once_and_never_calls_the_host(name):
    adapter, frames = make_adapter(name), street(3)[0]
    state, _ = adapter.step(adapter.init(SPEC), frames[0])
    with jax.no_tracing():  # A state whose types differ from the first one's would be traced anew.
        for frame in frames[1:]:
            state, _ = adapter.step(state, frame)
    assert "callback" not in str(jax.make_jaxpr(adapter.step)(state, frames[0]))


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in PAPER_METHODS]
    + [
        ("trust", {"scoring": "paper"}),
        ("bca_plus", {"scoring": "paper", "cache_size": 4, "match_similarity": 0.97}),
        ("enhanced_bca_plus", {"entry_seconds": 0.6, "match_similarity": 0.98}),
        ("stad_gaussian", {"smoothing_lag": 3, "fusion": "convex", "convex_weight": 0.3}),
    ],
)
def test_equals_the_numpy_transcription(name, settings):
    frames, _ = street(60)
    state, found = play(make_adapter(name, **settings), frames)
    for t, expected in enumerate(reference.run(settings_of(state), frames, INTERVAL)):
        assert np.flatnonzero(found.valid[t]).tolist() == list(expected)
        for q, box in expected.items():
            np.testing.assert_allclose(found.class_probs[t, q], box.fused, atol=2e-4)
            assert found.scores[t, q] == pytest.approx(box.score, abs=2e-4)
            assert found.labels[t, q] == box.fused.argmax()
            assert found.track_ids[t, q] == (box.track.id if box.track else -1)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("vanilla", "tracking")])
def test_corrects_wrong_labels_under_drift(name):
    frames, truth = street(120)

    def mistakes(method):
        labels = play(make_adapter(method), frames)[1].labels[:, : SPEC.num_queries]
        return np.sum((labels != truth) & (truth >= 0))

    assert mistakes("vanilla") > 60
    assert mistakes(name) < mistakes("vanilla") / 2


def test_vanilla_is_the_detector():
    frames = stack(street(5)[0])
    _, found = play(make_adapter("vanilla"), street(5)[0])
    np.testing.assert_array_equal(found.scores, frames.scores)
    np.testing.assert_array_equal(found.boxes, frames.boxes)
    np.testing.assert_array_equal(found.valid, frames.scores > 0)


@every_method
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("boxes", np.nan),
        ("boxes", 1e30),
        ("boxes", [50, 50, 50, 90]),
        ("boxes", [90, 90, 50, 50]),
        ("scores", np.nan),
        ("class_probs", np.nan),
        ("class_probs", 0),
        ("features", np.inf),
    ],
)
def test_a_malformed_box_is_masked_and_reported(name, field, value):
    adapter, clean, spoilt = make_adapter(name), street(8)[0], street(8)[0]
    for t in (0, 4):
        clean[t].scores[1], spoilt[t].scores[1] = 0, 0.999
        getattr(spoilt[t], field)[1] = value
    state, found = play(adapter, spoilt)
    assert_same_detections(found, play(adapter, clean)[1])
    assert all_finite((state, found)) and list(problems(state)) == ["malformed"]


@every_method
def test_state_survives_bad_embeddings_and_times(name):
    times = [np.nan, 5, 5, 4, 1.8e9, 1.8e9, np.inf, 0, 1e4, 1e4 + 0.1]
    frames = [
        frame._replace(time=np.float32(time), class_embeddings=frame.class_embeddings * np.nan)
        for frame, time in zip(street(10)[0], times, strict=True)
    ]
    state, found = play(make_adapter(name), frames)
    assert all_finite((state, found.boxes, found.scores, found.class_probs))
    assert found.valid.any(axis=1).all() and "malformed" in problems(state)


@every_method
def test_an_unlike_box_keeps_its_label_beside_a_one_entry_cache(name):
    car, person = np.eye(3, 16)[[0, 2]]
    frames = [frame_of([BOX], [0.9], [[0.98, 0.01, 0.01]], [car], time=t / 8) for t in range(4)]
    frames.append(
        frame_of([[600, 300, 640, 400]], [0.9], [[0.05, 0.05, 0.9]], [person - car], time=0.5)
    )
    _, found = play(make_adapter(name), frames)
    assert found.valid[-1, 0] and found.labels[-1, 0] == 2
    assert found.class_probs[-1, 0].sum() == pytest.approx(1)


@pytest.mark.parametrize("name", TRACKERS)
class TestTracks:
    def test_empty_frames_age_them(self, name):
        def with_gap(gap):
            present = [True] * 4 + [False] * gap + [True] * 3
            frames = [frame_of([BOX] * n, [0.9] * n, time=t / 10) for t, n in enumerate(present)]
            return play(make_adapter(name), frames)[1]

        assert with_gap(3).track_ids[[3, -1], 0].tolist() == [0, 0]
        assert with_gap(35).track_ids[[3, -1], 0].tolist() == [0, 1]
        assert not with_gap(35).valid[20:39].any()

    def test_skipped_frames_are_predicted_and_count_no_miss(self, name):
        def frame(t, observed):
            box = np.add(BOX, [6 * t, 0, 6 * t, 0])
            return frame_of([box], [0.9], time=t / 10)._replace(observed=np.bool_(observed))

        _, found = play(make_adapter(name), [frame(t, not 10 <= t < 40) for t in range(41)])
        [row] = np.flatnonzero(found.valid[12])
        assert (found.track_ids[12, row], found.source_query[12, row]) == (0, -1)
        assert found.scores[12, row] > 0.7
        np.testing.assert_allclose(found.boxes[12, row], frame(12, True).boxes[0], atol=1.5)
        assert found.track_ids[40, 0] == 0

    def test_a_shrinking_box_keeps_a_positive_size_over_a_gap(self, name):
        frames = [frame_of([[0, 0, *[200 * 0.85**t] * 2]], [0.9], time=t / 30) for t in range(8)]
        frames.append(frame_of([], [], time=0.9)._replace(observed=np.False_))
        state, found = play(make_adapter(name), frames)
        assert all_finite((state, found))
        assert (found.boxes[found.valid][:, 2:] > found.boxes[found.valid][:, :2]).all()

    def test_a_wrong_first_label_is_overturned_under_one_id(self, name):
        probs = [[0.05, 0.9, 0.05]] * 12 + [[0.9, 0.05, 0.05]] * 24
        frames = [frame_of([BOX], [0.9], [p], time=t / 10) for t, p in enumerate(probs)]
        _, found = play(make_adapter(name), frames)
        assert found.labels[[11, -1], 0].tolist() == [1, 0]
        assert (found.track_ids[:, 0] == 0).all()


@pytest.mark.parametrize("name", ["trust", "trust_plus"])
def test_500_objects_overflow_into_untracked_boxes(name):
    spec = dataclasses.replace(SPEC, num_queries=900)
    rng, corners = np.random.default_rng(0), 30 * np.argwhere(np.ones((25, 20)))
    rows = (
        np.c_[corners, corners + 25],
        rng.uniform(0.8, 0.99, 500),
        None,
        rng.normal(size=(500, 16)),
    )
    frames = [frame_of(*rows, time=t / 10, spec=spec) for t in range(6)]

    state, found = play(make_adapter(name, max_tracks=60), frames, spec)
    assert found.valid[:, :500].all() and (found.track_ids[-1] >= 0).sum() == 60
    untracked = found.track_ids[-1, :500] < 0
    np.testing.assert_allclose(found.scores[-1, :500][untracked], rows[1][untracked], atol=0.05)
    assert "max_tracks" in problems(state)["tracks_full"]
    assert "max_candidates" in problems(state)["candidates_full"]
    if name == "trust":
        assert np.count_nonzero(state.layers["cache"].counts) == 25


def test_one_class_keeps_objectness():
    spec = dataclasses.replace(SPEC, class_names=("car",))
    frames, _ = street(8, spec=spec)
    _, found = play(make_adapter("trust", duplicate_weight=1), frames, spec)
    np.testing.assert_allclose(found.scores[:, : spec.num_queries], stack(frames).scores, rtol=1e-6)


def test_wide_features_relabel_nothing_that_was_right():
    spec = dataclasses.replace(SPEC, feature_dim=768)
    frames, truth = street(10, spec=spec)
    _, found = play(make_adapter("stad_vmf"), frames, spec)
    was_right = stack(frames).class_probs.argmax(axis=-1) == truth
    assert (found.labels == truth)[was_right].all()


@every_method
def test_settings_read_back_and_their_search_ranges_are_allowed(name):
    state = make_adapter(name, nms_iou=0.65).init(SPEC)
    assert settings_of(state)["nms_iou"] == 0.65
    chex.assert_trees_all_equal(make_adapter(name, **settings_of(state)).init(SPEC), state)
    for end in (0, 1):
        extreme = {key: ends[end] for key, ends in search_space(state).items()}
        assert all_finite(play(make_adapter(name, **extreme), street(6)[0]))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("trsut", {}, "Unknown method 'trsut'. Nearest: 'trust'"),
        ("TRUST", {}, "Nearest: 'trust',"),
        (None, {}, "Unknown method None"),
        ("trust", {"min_io": 0.5}, "Nearest: 'min_iou'"),
        ("trust", {"nms_iou": 7}, "nms_iou must be a number from 0 to 1, not 7"),
        ("trust", {"nms_iou": float("nan")}, "not nan"),
        ("trust", {"nms_iou": "0.5"}, "not '0.5'"),
        ("trust", {"window": 2.5}, "window must be a whole number"),
        ("trust", {"scoring": "papers"}, "Nearest: 'paper'"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(InputError, match=message):
        make_adapter(name, **settings)


def test_a_score_scale_in_percent_is_refused():
    spec = dataclasses.replace(SPEC, score_scale=ScoreScale(15, 30, 70, 0))
    with pytest.raises(InputError, match=r"ScoreScale\(weak=15.*from 0 to 1, not 30"):
        make_adapter().init(spec)


@pytest.mark.parametrize("name", ["trust", "tracking_gaussian"])
def test_a_state_past_the_limit_is_refused_before_it_is_allocated(name):
    def shapes(method, classes):
        names = tuple(map(str, range(classes)))
        spec = dataclasses.replace(SPEC, class_names=names, num_queries=900, feature_dim=256)
        return jax.eval_shape(lambda: make_adapter(method).init(spec))

    assert shapes(name, 1203) and shapes("trust_plus", 16_384)
    with pytest.raises(InputError, match=r"16,384 classes .* 10\d\.\d GiB; the limit is 4 GiB"):
        shapes(name, 16_384)


def test_a_method_that_needs_features_says_so():
    with pytest.raises(InputError, match=r"trust needs query features.*vanilla"):
        make_adapter("trust").init(dataclasses.replace(SPEC, feature_dim=0))
