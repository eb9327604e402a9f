import numpy as np
import pytest
import supervision as sv

import trust_jax
from trust_jax import InputError, Tracker
from trust_jax.pixels.motion import MotionMeter

CLASSES = ["car", "person"]


def boxes_at(t, count=3, speed=4):
    corners = 100 + 80 * np.array([divmod(i, 40)[::-1] for i in range(count)]) + [speed * t, 0]
    return np.hstack([corners, corners + 50]).astype(float).reshape(-1, 4)


def scene(t, count=3, score=0.9, **fields):
    fields = {"confidence": np.full(count, score), "class_id": np.arange(count) % 2} | fields
    return sv.Detections(boxes_at(t, count), **fields)


def test_it_gives_what_the_adapter_does():
    rng = np.random.default_rng(0)
    tracker = Tracker(CLASSES)
    spec = trust_jax.DetectorSpec(CLASSES, 32, 0, trust_jax.SATURATING)
    adapter = trust_jax.make_adapter(max_tracks=32, max_candidates=32)
    state, meter, coasted = adapter.init(spec), MotionMeter(), 0
    texture = np.kron(rng.integers(0, 256, (30, 80)), np.ones((10, 10))).astype(np.uint8)
    for t in range(20):
        given = scene(t, 6, confidence=np.r_[0.99, rng.uniform(0.6, 1, 5)])
        given = given[np.r_[True, rng.random(5) < 0.8]]
        frame = trust_jax.from_supervision(given, spec, image_size=(800, 300), time=t / 25)
        image = np.roll(texture, 4 * t, axis=1)
        state, found = adapter.step(state, frame._replace(motion=meter(np.dstack([image] * 3))))
        expected, ours = trust_jax.to_supervision(found, spec), tracker.update(given, image, t / 25)
        assert ours["source_query"][: len(given)].tolist() == list(range(len(given)))
        ours = ours[ours.tracker_id >= 0]
        assert ours.tracker_id.tolist() == expected.tracker_id.tolist()
        assert ours["class_name"].tolist() == expected["class_name"].tolist()
        np.testing.assert_allclose(ours.xyxy, expected.xyxy, atol=0.01)
        np.testing.assert_allclose(ours.confidence, expected.confidence, atol=1e-4)
        coasted += np.sum(ours["source_query"] < 0)
    assert coasted


@pytest.mark.parametrize(
    ("true", "false", "scale"),
    [(0.99, 0.55, "SATURATING"), (0.85, 0.33, "GRADED"), (0.45, 0.2, "MODERATE")],
)
def test_any_detectors_scores_work_at_the_defaults(true, false, scale):
    tracker = Tracker(CLASSES)
    for t in range(5):
        found = tracker.update(scene(t, confidence=np.array([true, false, true])))
        assert found.tracker_id.tolist() == [0, -1, 1]
    for t in range(5, 60):  # An empty street is no reason to believe its clutter.
        found = tracker.update(scene(t, score=false)[[1]])
        assert found.tracker_id[0] == -1
    assert tracker.state.score_scale == getattr(trust_jax, scale)


def test_a_threshold_overrides_the_scores():
    given = scene(0, confidence=np.array([0.99, 0.5, 0.2]))
    assert Tracker(CLASSES, threshold=0.4).update(given).tracker_id.tolist() == [0, 1, -1]


def test_the_capacity_grows_and_keeps_the_ids():
    tracker = Tracker(CLASSES)
    for t, count in enumerate([3, 3, 3, 70, 70]):
        found = tracker.update(scene(t, count))
    assert found.tracker_id[:3].tolist() == [0, 1, 2]
    assert sorted(found.tracker_id) == list(range(70))


def test_boxes_past_the_capacity_come_out_untracked():
    given = scene(0, 30)
    found = Tracker(CLASSES, max_tracks=4, max_candidates=8, score_scale="graded").update(given)
    np.testing.assert_allclose(found.xyxy, given.xyxy, atol=0.01)
    assert (found.tracker_id >= 0).sum() == 4
    assert (found.confidence > 0.8).all()


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("present", [[0], []])
def test_masks_and_data_come_through_and_move_with_a_coasting_box(compact, present):
    tracker = Tracker(CLASSES)
    for t in range(10):
        given = scene(t, 2, metadata={"frame": t})
        given.mask = sv.xyxy_to_mask(given.xyxy, (400, 200))
        given["keypoints_xy"] = np.stack([given.xyxy[:, :2], np.zeros((2, 2))], axis=1)
        given["tag"] = ["a", "b"]
        given = given.to_compact_masks() if compact else given
        missed = given[present] if present else sv.Detections.empty()
        found = tracker.update(given if t < 8 else missed)
        found = found[np.argsort(found.tracker_id)]
        assert list(found["tag"]) == ["a", "b"]
        np.testing.assert_allclose(sv.mask_to_xyxy(np.asarray(found.mask)), given.xyxy, atol=2)
        np.testing.assert_allclose(found["keypoints_xy"], given["keypoints_xy"], atol=2)
        assert given.tracker_id is None
    assert found["source_query"][1] == -1


def test_class_ids_stay_the_detectors_own(caplog):
    ids, names = np.array([2, 0, 16]), ["Car", "person", "dog"]
    by_name, by_id = Tracker(CLASSES), Tracker({0: "person", 2: "car"})
    for t in range(8):
        given = scene(t, class_id=ids, data={"class_name": np.array(names)})
        for tracker in by_name, by_id:
            found = tracker.update(given if t < 7 else given[1:])
            found = found[np.argsort(found.xyxy[:, 0])]
            assert (found.class_id.tolist(), found.tracker_id.tolist()) == ([2, 0, 16], [0, 1, -1])
            assert found["class_name"].tolist() == ["car", "person", "dog"]
            assert found.confidence[2] == pytest.approx(0.9)
    assert caplog.text.count("'dog'") == 1


def test_ids_that_share_a_name_are_one_class():
    tracker = Tracker({0: "person", 2: "vehicle", 7: "Vehicle"})
    found = tracker.update(scene(0, class_id=np.array([7, 2, 0])))
    assert found.class_id.tolist() == [7, 2, 0]
    assert found["class_name"].tolist() == ["vehicle", "vehicle", "person"]


def test_bare_boxes_and_empty_frames():
    tracker = Tracker(CLASSES)
    assert tracker.update(sv.Detections(np.zeros((0, 4)))).tracker_id.tolist() == []
    for t in range(3):
        found = tracker.update(sv.Detections(boxes_at(t)))
    assert (found.tracker_id.tolist(), found.class_id) == ([0, 1, 2], None)
    tracker.reset()
    assert tracker.update(scene(50, 1), frame=None, timestamp=3).tracker_id.tolist() == [0]


@pytest.mark.parametrize("speed", [6, -6])
def test_without_an_image_no_box_is_clipped_or_hidden(speed):
    tracker = Tracker(CLASSES)
    for t in range(28):
        box = boxes_at(t, 1, speed) + 500
        given = sv.Detections(box, confidence=np.array([0.99]), class_id=np.array([0]))
        found = tracker.update(given if t < 20 else sv.Detections.empty())
        np.testing.assert_allclose(found.xyxy, box, atol=10)


def test_a_saved_state_carries_on(tmp_path):
    first, second = Tracker(CLASSES), Tracker(CLASSES)
    for t in range(5):
        first.update(scene(t, score=0.9 + t / 50), time=t / 10)
    trust_jax.save_state(tmp_path / "state.npz", first.state)
    second.state = trust_jax.load_state(tmp_path / "state.npz", second.state)
    assert first.update(scene(5, 2), time=0.5) == second.update(scene(5, 2), time=0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["boxes"], "takes supervision.Detections"),
        ([scene(0, class_id=np.array([0, 2, 1]))], r"class id 2.*classes=\{0"),
        ([scene(0, score=90)], "from 0 to 1"),
        ([scene(0), np.zeros((3, 40, 50), np.uint8)], "height, width, 3"),
        ([scene(0), 0.5], "height, width, 3"),
        ([scene(0), None, "noon"], "time must be"),
    ],
)
def test_a_bad_frame_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Tracker(CLASSES).update(*arguments)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"classes": "car"}, "classes must name"),
        ({"classes": {"car": 2}}, "classes must name"),
        ({"method": "vanilla"}, "has none"),
        ({"score_scale": "yolo"}, "Unknown score_scale"),
        ({"fps": 0}, "fps must"),
        ({"threshold": 50}, "threshold must"),
        ({"lost_track_buffer": 30}, "Unknown setting"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        Tracker(**{"classes": CLASSES} | keywords)
