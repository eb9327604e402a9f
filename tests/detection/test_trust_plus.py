"""trust_plus's promises, and the offline pass, on scenes whose truth is known."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from tests.detection.synthetic import SPEC, all_finite, frame_of, play, stack, street
from trust_jax import MODERATE, SATURATING, InputError, make_adapter, smooth
from trust_jax.detection.offline import rescoring
from trust_jax.detection.offline.window import BLOCK, LAG, Window
from trust_jax.detection.settings import settings_of

BOX = np.array([100, 100, 160, 180])
CROWD = BOX + [[170 * i, 90 * (i % 3)] * 2 for i in range(6)]

every_scale = pytest.mark.parametrize("scale", [SATURATING, MODERATE])
causal_and_offline = pytest.mark.parametrize("finish", [lambda found: found, smooth])


def follow(frames, scale=SATURATING, fps=10, **settings):
    """Runs trust_plus over frames given as (boxes, scores[, probs])."""
    timed = [frame_of(*frame, time=t / fps) for t, frame in enumerate(frames)]
    return play(make_adapter(**settings), timed, score_scale=scale)[1]


def right(pixels):
    return np.array([pixels, 0, pixels, 0])


def shown(found, t, threshold=0.0):
    return np.flatnonzero(found.valid[t] & (found.scores[t] >= threshold))


@every_scale
@causal_and_offline
def test_steady_scores_stay_and_repetition_adds_nothing(scale, finish):
    scores = [0.9 * scale.ceiling, scale.weak]
    found = finish(follow([(CROWD[:2], scores)] * 150, scale))
    np.testing.assert_allclose(found.scores[:, :2], [scores] * 150, atol=1e-3)
    assert (found.valid.sum(axis=1) == 2).all()


@causal_and_offline
def test_a_single_image_keeps_the_detector_s_scores(finish):
    scores = np.linspace(0.2, 0.95, 6)
    np.testing.assert_allclose(finish(follow([(CROWD, scores)])).scores[0, :6], scores, atol=1e-4)


@causal_and_offline
def test_no_score_exceeds_the_best_that_its_track_was_given(finish):
    rng = np.random.default_rng(0)
    given = rng.uniform(0.05, 0.45, (60, 6))
    found = finish(follow([(CROWD + rng.normal(0, 2, (6, 4)), scores) for scores in given]))
    assert (found.scores[:, :6] <= given.max(axis=0) + 1e-5).all()
    assert found.scores.max() <= given.max() + 1e-5


@every_scale
@pytest.mark.parametrize("fps", [5, 10, 30])
def test_a_short_miss_is_bridged_and_a_long_one_is_not(scale, fps):
    def at(t):
        return BOX + right(60 * t / fps)

    frames = [([at(t)], [0.95 * scale.ceiling]) for t in range(2 * fps)] + [([], [])] * 2 * fps
    found = follow(frames, scale, fps)
    [row] = shown(found, 2 * fps, scale.confident)
    assert (found.track_ids[2 * fps, row], found.source_query[2 * fps, row]) == (0, -1)
    np.testing.assert_allclose(found.boxes[2 * fps, row], at(2 * fps), atol=2)
    assert found.scores[int(2.8 * fps) :].max() < scale.confident
    assert not found.valid[3 * fps + 1 :].any()


def test_a_dip_is_lifted_and_a_flash_is_penalised():
    frames = [([BOX], [0.95])] * 10 + [(CROWD[:2], [0.4, 0.75])]
    dip, flash = follow(frames).scores[-1, :2]
    assert dip > 0.85 and flash < SATURATING.confident


def test_offline_an_erratic_track_ranks_under_a_steady_one_only_between_passes():
    frames = []
    for t in range(25):
        boxes = np.array([[100, 100, 200, 300], [600, 100, 700, 300]], float)
        boxes[1, ::2] += 12 * (-1) ** (t // 4)
        frame = frame_of(boxes, [0.99, 0.99], time=t / 20)
        frames.append(frame._replace(observed=np.bool_(t % 4 == 0)))
    found = smooth(play(make_adapter(), frames)[1])
    steady, erratic = (
        np.sum(found.scores * (found.track_ids == track), axis=1)
        for track in found.track_ids[0, :2]
    )
    assert erratic[12] == pytest.approx(steady[12], abs=1e-3)
    assert 0.7 < erratic[14] < steady[14] - 0.003


def test_labels_hold_through_flicker():
    probs = np.where(np.arange(40)[:, None] % 3 == 2, [0.3, 0.7, 0], [0.8, 0.2, 0])
    found = follow([([BOX], [0.9], [p]) for p in probs])
    assert (found.labels[:, 0] == 0).all()
    assert ((found.scores >= MODERATE.confident).sum(axis=1) == 1).all()


@causal_and_offline
@pytest.mark.parametrize(("others", "label"), [(0, 0), (1, 1)])
def test_a_wavering_track_takes_the_class_that_the_stream_has_most_of(finish, others, label):
    own = np.eye(3)[[1, 1, 0, 1, 0, 1, 0] * 6]
    found = finish(follow([(CROWD, [0.9] * 6, [p, *np.eye(3)[[others] * 5]]) for p in own]))
    assert (found.labels[20:, 0] == label).all()


@causal_and_offline
def test_one_mistake_does_not_give_a_short_track_the_common_class(finish):
    own = np.eye(3)[[1, 1, 0]]
    found = finish(follow([(CROWD, [0.9] * 6, [p, *np.eye(3)[[0] * 5]]) for p in own], fps=2))
    assert (found.labels[:, 0] == 1).all()


@causal_and_offline
def test_a_common_class_never_passes_to_a_track_that_the_detector_did_not_give_it(finish):
    probs = [[0.48, 0.52, 0], *np.eye(3)[[0] * 5]]
    found = finish(follow([(CROWD, [0.9] * 6, probs)] * 20))
    np.testing.assert_allclose(found.class_probs[:, :6], [probs] * 20, atol=1e-5)


@causal_and_offline
@pytest.mark.parametrize("after", [CROWD[:3] * 0.5 + 500, np.zeros((0, 4))])
def test_nothing_coasts_across_a_cut(after, finish):
    found = finish(follow([(CROWD, [0.95] * 6)] * 20 + [(after, [0.95] * len(after))] * 10))
    assert (found.valid[20:].sum(axis=1) == len(after)).all()
    assert (found.valid[:20].sum(axis=1) == 6).all()
    assert not set(found.track_ids[20:][found.valid[20:]]) & set(found.track_ids[19, :6])


@causal_and_offline
def test_no_ghost_follows_an_object_out_of_the_image(finish):
    leaving = [np.minimum(BOX + right(900 + 15 * t), 1280) for t in range(19)]
    found = finish(follow([([box], [0.95]) for box in leaving] + [([], [])] * 10))
    assert not (found.scores[20:] > SATURATING.weak).any()


@pytest.mark.parametrize("fps", [1, 0.2])
def test_slow_footage_keeps_its_scores(fps):
    found = follow([([BOX], [0.45])] * 6, MODERATE, fps)
    np.testing.assert_allclose(found.scores[:, 0], 0.45, atol=1e-3)


@pytest.mark.parametrize("seconds", [10, 120])
def test_a_time_lapse_keeps_ids_over_misses_if_tracks_live_long_enough(seconds):
    frames = [([BOX], [0.9])] * 4 + [([], [])] * 2 + [([BOX], [0.9])]
    assert follow(frames, fps=1 / seconds, track_seconds=1000).track_ids[-1, 0] == 0


def test_many_weak_duplicates_do_not_outvote_a_strong_box():
    found = follow([([BOX] * 9, [0.55] + [0.1] * 8, np.eye(3)[[0] + [1] * 8])] * 5, MODERATE)
    assert (found.labels[found.scores >= MODERATE.confident] == 0).all()


@causal_and_offline
def test_tracks_do_not_live_on_in_the_clutter_after_a_cut(finish):
    found = finish(follow([(CROWD, [0.99] * 6)] * 30 + [(CROWD, [0.02] * 6)] * 10, fps=30))
    assert found.scores[30:].max() < 0.05


@causal_and_offline
def test_a_score_of_one_fades_too(finish):
    found = finish(follow([([], [])] * 10 + [([BOX], [1.0])] + [([], [])] * 10))
    assert found.scores[:6].max() < 0.7 and found.scores[16:].max() < 0.7


def test_ids_survive_sudden_camera_motion():
    frames = [(CROWD + right(70 * (t // 4 % 2)), [0.95] * 6) for t in range(20)]
    found = follow(frames)
    assert (found.track_ids[:, :6] == np.arange(6)).all()
    np.testing.assert_allclose(found.boxes[:, :6], [boxes for boxes, _ in frames], atol=1)
    assert follow(frames, camera_weight=0).track_ids.max() > 5


def test_a_steady_camera_is_hardly_taken_to_move():
    noise = np.random.default_rng(0).normal(0, 2, (60, 6, 4))
    found = follow([(CROWD + errors, [0.95] * 6) for errors in noise])
    assert abs(found.trace.camera_shift).mean() < 0.5


def test_a_track_born_on_a_duplicate_does_not_take_over_its_object():
    beside = BOX + right(20)
    frames = [([BOX], [0.9])] * 15 + [([BOX, beside], [0.9, 0.9])] + [([BOX + right(14)], [0.9])]
    assert follow(frames).track_ids[-2:, :2].tolist() == [[0, 1], [0, -1]]


def test_settings_of_earlier_releases_still_open(caplog):
    state = make_adapter(
        appearance_sharpness=0, miss_doubt=0.9, min_affinity=0.26, weak_score=0.3
    ).init(SPEC)
    assert settings_of(state)["miss_penalty"] == 0.9 and not caplog.text
    make_adapter(appearance_sharpness=4)
    assert "Ignoring appearance_sharpness=4" in caplog.text


def test_weak_clutter_leaves_slots_for_confident_newcomers():
    clutter = 40 * np.argwhere(np.ones((4, 5)))[:, [0, 1, 0, 1]] + [600, 400, 630, 430]
    frames = [(clutter, [0.1] * 20)] * 5 + [([*clutter, BOX], [0.1] * 20 + [0.99])] * 2
    assert follow(frames, max_tracks=10).track_ids[-1, 20] == 0


def test_the_state_grows_as_tracks_times_classes():
    def size(classes, dim):
        names = tuple(map(str, range(classes)))
        spec = dataclasses.replace(SPEC, class_names=names, feature_dim=dim)
        state = jax.eval_shape(lambda: make_adapter(max_tracks=50).init(spec))
        return sum(leaf.size for leaf in jax.tree.leaves(state))

    assert size(1203, 256) - size(3, 16) == (2 * 50 + 3) * 1200


def test_a_scan_gives_the_same_answer_with_64_bit_types_on():
    frames, adapter = street(8)[0], make_adapter()
    expected = play(adapter, frames)[1]
    with jax.enable_x64():
        _, found = jax.lax.scan(adapter.step, adapter.init(SPEC), stack(frames))
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
    np.testing.assert_array_equal(found.track_ids, expected.track_ids)


@causal_and_offline
def test_tracks_that_converge_show_their_object_once(finish):
    found = finish(follow([([BOX, BOX + right(2)], [0.95, 0.9])] * 10, nms_iou=1))
    assert ((found.scores >= SATURATING.weak).sum(axis=1) == 1).all()


@causal_and_offline
@pytest.mark.parametrize(("settings", "boxes"), [({}, 2), ({"min_score": 0.5}, 1)])
def test_settings_decide_which_weak_boxes_are_output(finish, settings, boxes):
    found = finish(follow([(CROWD[:2], [0.9, 0.4], [[0.7, 0.3, 0]] * 2)] * 10, **settings))
    assert (found.valid.sum(axis=1) == boxes).all()


def test_the_paper_s_scoring_is_refused():
    with pytest.raises(InputError, match="objectness"):
        make_adapter("trust_plus", scoring="paper")


class TestOffline:
    def test_fills_a_gap_and_joins_the_broken_track(self):
        gap = range(58, 73)  # Longer than a track lives, and across two blocks.
        truth = np.array([BOX + right(5 * t) for t in range(140)])
        frames = [([], []) if t in gap else ([truth[t]], [0.95]) for t in range(140)]
        causal = follow(frames, track_seconds=1.2)
        assert causal.track_ids[[0, -1], 0].tolist() == [0, 1]

        found = smooth(causal)
        assert (found.valid.sum(axis=1) == 1).all() and not found.track_ids[found.valid].any()
        np.testing.assert_allclose(found.boxes[found.valid], truth, atol=0.5)
        assert (found.source_query[found.valid] == -np.isin(range(140), gap).astype(int)).all()

    def test_undoes_a_swap_where_two_objects_crossed(self):
        truth = np.array([[BOX + right(3 * t), BOX + right(300 - 3 * t)] for t in range(100)])
        frames = [
            (pair[:1], [0.97]) if 48 <= t <= 52 else (pair, [0.97] * 2)
            for t, pair in enumerate(truth)
        ]
        causal = follow(frames, fps=25)
        keys = causal.trace.keys.copy()
        keys[53:, :2] = keys[53:, 1::-1]
        found = smooth(causal._replace(trace=causal.trace._replace(keys=keys)))
        assert (found.track_ids[53:, :2] == found.track_ids[0, :2]).all()

    @pytest.mark.parametrize("start", [30, 62, 64])
    @pytest.mark.parametrize(
        ("shared", "label", "is_same"), [(3, 0, True), (3, 1, False), (20, 0, False)]
    )
    def test_an_id_follows_a_brief_handover(self, start, shared, label, is_same):
        def frame(t):
            rows = [0] * (t < start + shared) + [1] * (t >= start)
            boxes = np.array([BOX, BOX + np.array([0, 0, 60, 20])])
            return boxes[rows], [0.9] * len(rows), np.eye(3)[[0, label]][rows]

        causal = follow(map(frame, range(120)), fps=25)
        assert causal.track_ids[[0, -1], 0].tolist() == [0, 1]
        found = smooth(causal)
        assert (found.track_ids[-1, 0] == found.track_ids[0, 0]) == is_same
        for ids in found.track_ids:
            assert len(set(ids[ids >= 0])) == np.sum(ids >= 0)

    def test_is_cautious_of_agile_motion_only_where_frames_are_close(self, monkeypatch):
        noise = np.random.default_rng(0).normal(0, 1.5, (40, 4))
        frames = [([BOX + right(4 * np.sin(t / 3)) + noise[t]], [0.95]) for t in range(40)]

        def change(fps):
            causal, cautious = follow(frames, fps=fps), rescoring.FITTED
            with monkeypatch.context() as patch:
                patch.setattr(rescoring, "FITTED", cautious._replace(caution=1.0))
                plain = smooth(causal)
            return abs(smooth(causal).boxes - plain.boxes)[:, 0].max()

        assert change(0.5) < change(15) / 5

    def test_follows_the_method_s_settings(self):
        frames = [([BOX], [0.95])] * 10 + [([], [])] * 5 + [([BOX], [0.95])] * 10
        lenient, strict = (smooth(follow(frames, idle_penalty=x)).scores[12].max() for x in (1, 90))
        assert strict < SATURATING.confident < lenient

    def test_corrects_a_first_label_from_later_frames(self):
        probs = [[0.1, 0.9, 0]] * 3 + [[0.9, 0.1, 0]] * 20
        causal = follow([([BOX], [0.9], [p]) for p in probs])
        assert causal.labels[0, 0] == 1 and not smooth(causal).labels[:, 0].any()

    def test_interpolates_skipped_frames_at_full_score(self):
        truth = np.array([BOX + right(3 * t) for t in range(31)])
        frames = [
            frame_of([box], [0.95], time=t / 30)._replace(observed=np.bool_(t % 3 == 0))
            for t, box in enumerate(truth)
        ]
        found = smooth(play(make_adapter(), frames)[1])
        np.testing.assert_allclose(found.boxes[found.valid], truth, atol=1)
        np.testing.assert_allclose(found.scores[found.valid], 0.95, atol=0.01)

    def test_extrapolates_only_a_short_way_into_skipped_frames(self):
        frames = [
            frame_of([BOX], [0.95], time=t / 10)._replace(observed=np.bool_(t < 10))
            for t in range(40)
        ]
        found = smooth(play(make_adapter(), frames)[1])
        assert found.valid[:20].any(axis=1).all() and not found.valid[23:].any()

    @pytest.mark.parametrize("length", [1, 64, 97, 200])
    def test_keeps_shapes_and_looks_a_bounded_way_ahead(self, length):
        causal = play(make_adapter(), street(length)[0])[1]
        window, done = Window(), 0
        for taken, frame in enumerate(causal, start=1):
            window, finished = window.push(frame)
            done += len(finished)
            assert taken < done + BLOCK + LAG
        found = smooth(causal)
        assert done + len(list(window.flush())) == length and all_finite(found)
        assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, causal)
        for ids in found.track_ids:
            assert len(set(ids[ids >= 0])) == np.sum(ids >= 0)

    def test_takes_a_list_of_steps(self):
        causal = play(make_adapter(), street(5)[0])[1]
        steps = jax.device_put(list(causal))
        chex.assert_trees_all_equal(smooth(steps), smooth(causal))
        for unlike in ([], [causal], [1, 2], [steps[0], steps[1]._replace(trace=None)]):
            with pytest.raises(InputError, match="one video's detections"):
                smooth(unlike)

    def test_takes_empty_videos_and_methods_without_tracks(self):
        assert not smooth(follow([([], [])] * 3)).valid.any()
        untracked = follow([([BOX], [0.9])], name="vanilla")
        assert smooth(untracked) is untracked
        with pytest.raises(InputError, match="leading time axis"):
            smooth(jax.tree.map(lambda leaf: leaf[0], untracked))
