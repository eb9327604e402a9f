"""What trust_plus promises whatever the scene, on seeded random ones, causal and offline."""

import numpy as np
import pytest

from tests.detection.synthetic import IMAGE_SIZE, frame_of, play
from trust_jax import GRADED, MODERATE, SATURATING, load_recording, make_adapter, run, smooth
from trust_jax.detection.boxes import iou

SURE = {SATURATING: 0.95, GRADED: 0.67, MODERATE: 0.5}
CAR, TRUCK, PERSON = np.eye(3)
SIZE = np.tile(IMAGE_SIZE, 2)

seeded = pytest.mark.parametrize("seed", range(6))


@pytest.fixture(params=["causal", "offline"])
def finish(request):
    return smooth if request.param == "offline" else lambda found: found


@pytest.fixture
def follow(finish):
    def follow(frames, fps=25, scale=SATURATING, sizes=None):
        """Frames are (boxes, scores[, probs])."""
        timed = [frame_of(*frame, time=t / fps) for t, frame in enumerate(frames)]
        if sizes is not None:
            timed = [x._replace(image_size=y) for x, y in zip(timed, sizes, strict=True)]
        found = finish(play(make_adapter(), timed, score_scale=scale)[1])
        return found._replace(valid=found.scores >= scale.confident)

    return follow


def box_at(centre, size):
    return np.concatenate([centre - np.divide(size, 2), centre + np.divide(size, 2)], axis=-1)


def scattered(rng, count):
    """Boxes of any shape, each in a cell of its own."""
    cells = rng.permutation(np.argwhere(np.ones((6, 3))))[:count]
    centres = (cells + 0.5) * [200, 250] + 25 + rng.uniform(-25, 25, (count, 2))
    return box_at(centres, rng.uniform(30, 130, (count, 2)))


def jittered(rng, boxes):
    boxes = np.asarray(boxes, float)
    return boxes + rng.normal(0, 0.01, boxes.shape) * np.tile(boxes[..., 2:] - boxes[..., :2], 2)


def assert_each_keeps_one_id_and_leaves_no_trail(found, count):
    assert found.valid[:, :count].all() and not found.valid[:, count:].any()
    assert sorted(found.track_ids[0, :count]) == list(range(count))
    assert (found.track_ids[:, :count] == found.track_ids[0, :count]).all()


@seeded
def test_a_sure_box_is_shown_however_fast_or_brief_and_ids_are_consecutive(follow, seed):
    rng, scale = np.random.default_rng(seed), list(SURE)[seed % 3]
    steady, frames = scattered(rng, 4), []
    for _ in range(110):
        flashes = box_at(rng.uniform(100, 700, (2, 2)), rng.uniform(10, 25, (2, 2)))
        scores = np.r_[rng.uniform(0.05, scale.ceiling, 4), [SURE[scale]] * 2]
        frames.append((np.r_[jittered(rng, steady), flashes], np.float32(scores)))
    found = follow(frames, scale=scale)
    given, scores = map(np.array, zip(*frames, strict=True))
    sure = scores >= np.float32(SURE[scale])
    assert found.valid[:, :6][sure].all() and iou(found.boxes[:, :6], given)[sure].min() >= 0.5
    ids = np.unique(found.track_ids[found.valid])
    assert ids.tolist() == list(range(len(ids)))
    assert found.scores.max() <= scores.max() + 1e-5


@seeded
def test_two_sure_objects_that_overlap_stay_two(follow, seed):
    rng = np.random.default_rng(seed)
    probs, overlap = ([PERSON, CAR], 0.72) if seed % 2 else ([PERSON, PERSON], 0.62)
    pair = np.array([100.0, 100, 200, 300]) + np.outer([0, 1], [0, 1, 0, 1]) * (
        200 * (1 - overlap) / (1 + overlap)
    )
    frames = [
        (jittered(rng, pair + np.array([4, 0, 4, 0]) * t), rng.uniform(0.95, 0.99, 2), probs)
        for t in range(40)
    ]
    found = follow(frames)
    assert_each_keeps_one_id_and_leaves_no_trail(found, 2)
    assert iou(found.boxes[:, :2], np.array([x[0] for x in frames])).min() > 0.9


@seeded
def test_nothing_passes_between_unrelated_photographs(follow, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 9, 40)
    frames = [
        (scattered(rng, n), rng.uniform(0.95, 1, n), np.eye(3)[rng.integers(3, size=n)])
        for n in counts
    ]
    found = follow(frames, fps=10)
    assert found.valid.sum(axis=1).tolist() == counts.tolist()
    assert len(np.unique(found.track_ids[found.valid])) == counts.sum()
    for frame, (boxes, _, probs) in zip(found, frames, strict=True):
        np.testing.assert_allclose(frame.boxes[frame.valid], boxes, atol=0.1)
        assert (frame.labels[frame.valid] == probs.argmax(axis=1)).all()


@seeded
def test_nothing_passes_across_a_cut(follow, seed):
    rng = np.random.default_rng(seed)
    shots = [(scattered(rng, 6), np.eye(3)[rng.integers(3, size=6)]) for _ in range(4)]
    found = follow([(jittered(rng, x), [0.97] * 6, y) for x, y in shots for _ in range(15)])
    assert (found.valid.sum(axis=1) == 6).all()
    assert len(np.unique(found.track_ids[found.valid])) == 24
    assert (found.labels[:, :6] == np.repeat([y.argmax(1) for _, y in shots], 15, axis=0)).all()


@seeded
def test_another_class_in_an_object_s_place_is_another_object_but_flicker_is_not(follow, seed):
    rng = np.random.default_rng(seed)
    person, dog, van = [300, 200, 380, 400], [280, 290, 400, 400], [800, 200, 1000, 350]
    frames = []
    for t in range(70):
        rows = [(van, TRUCK if rng.random() < 0.3 else CAR)]
        rows += [(person, PERSON)] * (t < 30) + [(dog, CAR)] * (t >= 30 + 2 * seed)
        boxes, probs = zip(*rows, strict=True)
        frames.append((jittered(rng, boxes), [0.97] * len(rows), probs))
    found = follow(frames)
    assert len(set(found.track_ids[:, 0])) == 1 and not found.labels[25:, 0].any()
    assert set(found.track_ids[30 + 2 * seed :, 1]) == {2}
    assert not found.labels[30 + 2 * seed :, 1].any() and (found.labels[:30, 1] == 2).all()


@seeded
@pytest.mark.parametrize("bystanders", [0, 3])
def test_a_bouncing_ball_that_outruns_its_box_keeps_its_id(follow, seed, bystanders):
    rng = np.random.default_rng(seed)
    people = scattered(rng, bystanders)
    path = rng.uniform(0, 500, 2) + np.outer(range(60), [rng.uniform(25, 70), rng.uniform(0, 30)])
    balls = box_at(20 + abs(path % [2400, 1400] - [1200, 700]), [20, 20])
    probs, count = [CAR] + [PERSON] * bystanders, 1 + bystanders
    frames = [(jittered(rng, [ball, *people]), [0.96] * count, probs) for ball in balls]
    assert_each_keeps_one_id_and_leaves_no_trail(follow(frames, fps=30), count)


@seeded
def test_walkers_keep_their_ids_at_a_slow_frame_rate(follow, seed):
    rng = np.random.default_rng(seed)
    steps = np.c_[rng.uniform(40, 75, 3) * [1, -1, 1], np.zeros(3)]
    starts = np.array([[100, 120], [1150, 400], [100, 680]])
    frames = [(jittered(rng, box_at(starts + t * steps, [50, 130])), [0.97] * 3) for t in range(14)]
    assert_each_keeps_one_id_and_leaves_no_trail(follow(frames, fps=1 + seed % 2), 3)


@seeded
def test_ids_survive_a_zoom(follow, seed):
    rng = np.random.default_rng(seed)
    still, rate = (scattered(rng, 5) - SIZE / 2) / 2.2, 1.05 if seed % 2 else 1 / 1.05
    zooms = rate ** np.clip(np.arange(50) - 15, 0, 15) * (1 if rate > 1 else 2.1)
    frames = [(jittered(rng, SIZE / 2 + zoom * still), [0.97] * 5) for zoom in zooms]
    assert_each_keeps_one_id_and_leaves_no_trail(follow(frames), 5)


@seeded
def test_ids_survive_a_change_of_resolution(follow, seed):
    rng = np.random.default_rng(seed)
    count, factors = 1 + seed, np.where(np.arange(30)[:, None] < 12, 1, rng.uniform(0.3, 3, 2))
    start = scattered(rng, count)
    truth = np.array([(start + t) * np.tile(factor, 2) for t, factor in enumerate(factors)])
    frames = [(jittered(rng, boxes), [0.97] * count) for boxes in truth]
    found = follow(frames, sizes=np.float32(factors * IMAGE_SIZE))
    assert_each_keeps_one_id_and_leaves_no_trail(found, count)
    assert iou(found.boxes[:, :count], truth).min() > 0.85


@pytest.mark.parametrize(("seconds", "fps"), [(1.6, 30), (3, 10), (4.5, 30), (3.5, 60)])
def test_a_still_object_keeps_its_id_through_seconds_of_occlusion(follow, seconds, fps):
    rng = np.random.default_rng(fps)
    car, bus = [500, 400, 620, 480], [380, 250, 800, 520]
    seen, hidden = [([car], [CAR])] * 2 * fps, [([bus], [TRUCK])] * int(seconds * fps)
    found = follow([(jittered(rng, x), [0.97], y) for x, y in seen + hidden + seen], fps)
    assert set(found.track_ids[found.valid & (found.labels == 0)]) == {0}


@pytest.mark.parametrize(("arrivals", "returns"), [(0, True), (12, False)])
def test_offline_a_newcomer_in_mid_view_is_one_that_hid_only_where_few_arrive(arrivals, returns):
    rng = np.random.default_rng(0)
    others, frames = box_at(np.c_[np.linspace(80, 1200, 12), [700] * 12], [40, 90]), []
    for t in range(60):
        centres = [[400, 300]] * (t < 20) + [[540, 310]] * (t >= 44)
        own = box_at(np.reshape(centres, (-1, 2)), [60, 150])
        present = others[[index >= arrivals or t > 4 + 3 * index for index in range(12)]]
        boxes = jittered(rng, np.r_[own, present])
        frames.append(frame_of(boxes, [0.99] * len(boxes), time=t / 10))
    found = play(make_adapter(), frames)[1]
    assert found.track_ids[0, 0] != found.track_ids[-1, 0]
    ids = smooth(found).track_ids[:, 0]
    assert (ids[0] == ids[-1]) == returns


@seeded
def test_boxes_reach_past_the_image_only_if_the_detector_s_do(follow, seed):
    rng = np.random.default_rng(seed)
    leaving = jittered(rng, [[1100 + 8 * t, 100, 1200 + 8 * t, 300] for t in range(20)])
    given = np.minimum(leaving, SIZE) if seed % 2 else leaving
    found = follow([([box], [0.97]) for box in given] + [([], [])] * 5)
    assert found.boxes[found.scores > 0][:, 2].max() <= given[:, 2].max() + 1e-3
    assert iou(found.boxes[:20, 0], given).min() > 0.8


@pytest.mark.parametrize(
    ("case", "ids", "boxes"),
    [
        ("camera-zoom", 5, 5),
        ("fast-ball", 4, 4),
        ("id-passes-to-other-class", 3, None),
        ("low-fps", 2, 2),
        ("parked-behind-bus", 2, None),
        ("rider-hides-mount", 2, 2),
        ("id-gaps", None, None),
    ],
)
def test_cases_from_other_trackers_bug_reports(shared, finish, case, ids, boxes):
    recording = load_recording(shared / "cases" / case / "clip.npz")
    adapter = make_adapter()
    if case == "id-gaps":
        found = finish(run(adapter, recording)[1])
    else:  # In the shape of the other scenes, so that nothing is compiled again.
        given = next(recording.chunks(len(recording)))
        rows = zip(given.boxes, given.scores, given.class_probs, given.time, strict=True)
        frames = [frame_of(b, s, np.pad(p, [(0, 0), (0, 1)]), time=t) for b, s, p, t in rows]
        found = finish(play(adapter, frames)[1])
    shown = found.scores >= SATURATING.confident
    given_ids = np.unique(found.track_ids[shown]).tolist()
    assert given_ids == list(range(ids or len(given_ids)))
    assert boxes is None or (shown.sum(axis=1) == boxes).all()
