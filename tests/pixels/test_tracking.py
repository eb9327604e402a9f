"""The default method on scenes with pixels, through the stages that `detect` uses."""

import functools
import itertools
import threading

import jax
import numpy as np
import pytest

from tests.pixels.scenes import CLASSES, HEIGHT, WIDTH, detector, draw, grey, texture, zigzag
from trust_jax import SATURATING, make_adapter, smooth
from trust_jax.detection.boxes import iou
from trust_jax.detection.plus.flow import CELL_CENTRES
from trust_jax.filters.arrays import stack
from trust_jax.jobs.live import run_live
from trust_jax.jobs.passes import Planner, run_detector, shots
from trust_jax.models.callables import CallableDetector
from trust_jax.pixels import views
from trust_jax.types import PixelMotion, View

ADAPTER = make_adapter(max_tracks=8, max_candidates=8)
Detector = functools.partial(CallableDetector, classes=CLASSES, score_scale=SATURATING)


def timed(images, fps=10):
    return shots(((index / fps, image) for index, image in enumerate(images)), motion=True)


def run(images, every=1, function=detector, *, blind=False, fps=10):
    """Returns the detections, and the outputs that they came from."""
    network, frames, steps = Detector(function), [], []
    state = ADAPTER.init(network.spec)
    for _, outputs in run_detector(network, timed(images, fps), Planner(every, has_views=True)):
        frames.append(outputs._replace(motion=PixelMotion.unknown()) if blind else outputs)
        state, detections = ADAPTER.step(state, frames[-1])
        steps.append(jax.device_get(detections))
    return stack(steps), stack(frames)


def shown(detections, truth):
    """For each frame, the IoU, the id and the label of the shown box that best fits the truth."""
    overlap = iou(detections.boxes, np.float32(truth)[:, None]) * (detections.scores >= 0.7)
    best = np.arange(len(truth)), overlap.argmax(axis=1)
    return overlap[best], detections.track_ids[best], detections.labels[best]


def test_tracks_follow_the_pixels_between_passes():
    truth = zigzag(30)
    images = [draw([box]) for box in truth]
    causal = run(images, every=5)[0]
    for detections in (causal, smooth(causal)):
        overlap, ids, _ = shown(detections, truth)
        assert overlap.min() > 0.75 and set(ids) == {0}
    assert shown(run(images, every=5, blind=True)[0], truth)[0].min() < 0.3


def test_offline_a_box_is_carried_back_before_its_first_pass():
    truth = zigzag(11)[::-1]
    images = [draw([None if index == 0 else box]) for index, box in enumerate(truth)]
    causal = run(images, every=5)[0]
    assert not shown(causal, truth)[0][:5].any()
    assert shown(smooth(causal), truth)[0][1:].min() > 0.75


def test_offline_the_boxes_of_a_new_shot_are_carried_back_to_the_cut():
    truth = [(10, 20, 40, 50), (60, 20, 90, 50), (110, 60, 140, 90)]
    images = [draw([], background=1)] * 2 + [draw(truth)] * 4

    def all_or_none(image):
        count = 3 * (image.max() > 140)
        return truth[:count], [0.98] * count, [0] * count

    smoothed = smooth(run(images, every=5, function=all_or_none)[0])
    assert np.sum(smoothed.scores >= 0.7, axis=1).tolist() == [0, 0, 3, 3, 3, 3]


def test_offline_the_pixels_hold_a_box_for_as_long_as_they_do_causally():
    box = (70, 40, 100, 80)
    causal = run([draw([box])] * 22 + [draw([box], background=1)] * 2, every=50)[0]
    for detections in (causal, smooth(causal)):
        assert (shown(detections, [box] * 24)[0] > 0.9).tolist() == [True] * 22 + [False] * 2


@pytest.mark.parametrize("speed", [3, 5, 8])
def test_a_still_object_is_not_dragged_off_by_one_that_hides_it(speed):
    still = (70, 40, 100, 80)
    images = [draw([still, (x, 30, x + 60, 90)]) for x in range(-30, WIDTH - 20, speed)]
    overlap, ids, _ = shown(run(images)[0], [still] * len(images))
    assert overlap[0] > 0.9 < overlap[-1] and ids[0] == ids[-1]


def test_colour_tells_apart_two_objects_that_swap_unseen():
    left, right = (50, 30, 90, 90), (70, 30, 110, 90)
    for has_colour in (True, False):
        state, ids = ADAPTER.init(Detector(detector).spec), []
        for index, (red, green) in enumerate([(left, right)] * 2 + [(right, left)]):
            outputs = Detector(lambda _, boxes=(red, green): (boxes, [0.98] * 2, [0, 0]))(
                draw([]), index / 2
            )
            colour = np.zeros((48, 64, 3), np.uint8)
            for channel, box in enumerate((red, green)):
                middle = (box[0] + box[2]) // 5
                colour[:, middle - 3 : middle + 3, channel] = 255 * has_colour
            motion = PixelMotion.unknown()._replace(colour=colour)
            state, found = ADAPTER.step(state, outputs._replace(motion=motion, view=np.int8(0)))
            ids.append(found.track_ids[:2].tolist())
        assert ids == [[0, 1], [0, 1], [0, 1] if has_colour else [1, 0]]


def test_no_id_passes_a_cut_to_a_like_box_in_a_like_place():
    box = (70, 40, 100, 80)
    images = [draw([box], background=index // 4) for index in range(8)]
    assert shown(run(images)[0], [box] * 8)[1].tolist() == [0] * 4 + [1] * 4


def test_images_far_apart_are_not_taken_for_fast_video():
    scene = texture(0, 400, 120)
    far = [grey(scene[:, 60 * i : 60 * i + WIDTH] / 2 + texture(i + 1) / 2) for i in range(3)]
    assert run(far, fps=25)[0].trace.interval[1:].min() > 0.5
    assert run(far, fps=10)[0].trace.interval[1:] == pytest.approx(0.1)
    assert run([draw([box]) for box in zigzag(3)], fps=25)[0].trace.interval[1:] == pytest.approx(
        0.04
    )


def test_a_time_lapse_stays_one_when_its_camera_stops_but_one_jolt_makes_none():
    scene = texture(0, 400, 120)
    far = [grey(scene[:, 60 * i : 60 * i + WIDTH] / 2 + texture(i + 1) / 2) for i in range(3)]
    assert run(far + far[-1:] * 4, fps=25)[0].trace.interval[-4:].min() > 0.4
    assert run(far[:1] * 2 + far[1:2] * 5, fps=25)[0].trace.interval[-4:] == pytest.approx(0.04)


@pytest.mark.parametrize("view", range(8))
def test_a_views_boxes_come_back_to_the_image(view):
    boxes = [(30, 20, 70, 60), (120, 70, 160, 120)]
    focus = views.focus_on(np.float32([[0.6, 0.3, 0.65, 0.35]]), np.ones(1))
    outputs = Detector(detector)(views.show(draw(boxes), View(view) & ~View.CONTRAST, focus))
    restored = views.restore(outputs, View(view), focus)
    np.testing.assert_allclose(restored.boxes[:2], boxes, atol=1.5)


def test_the_magnified_view_enlarges_a_small_object_at_a_large_ones_expense():
    boxes = np.array([(120, 20, 130, 30), (10, 60, 70, 110)])
    focus = views.focus_on(boxes / np.tile((WIDTH, HEIGHT), 2), np.ones(2))
    image = draw(boxes.tolist())
    small, large = (
        np.sum(views.show(image, View.MAGNIFIED, focus)[..., i] > 140) / np.sum(image[..., i] > 140)
        for i in (0, 1)
    )
    assert small > 3 and 0.4 < large < 1


def test_without_objects_the_magnified_view_is_the_image():
    focus, image = views.focus_on(np.zeros((0, 4)), np.zeros(0)), draw([])
    np.testing.assert_array_equal(views.show(image, View.MAGNIFIED, focus), image)


def test_magnifying_finds_an_object_that_is_too_small_in_plain_frames():
    def weak_if_small(image):
        y, x = np.nonzero(image[..., 0] > 140)
        return [[x.min(), y.min(), x.max() + 1, y.max() + 1]], [0.94 if len(x) > 200 else 0.6], [0]

    truth = [(100, 30, 110, 40)] * 16
    overlap, ids, _ = shown(run([draw(truth[:1])] * 16, function=weak_if_small)[0], truth)
    assert not overlap[:4].any() and overlap[6:].min() > 0.8 and set(ids[6:]) == {0}


def test_a_score_does_not_swing_with_the_views():
    def swing(view):
        network, scores = Detector(detector), []
        state = ADAPTER.init(network.spec)
        for index in range(12):
            outputs = network(draw([(10, 40, 40, 80)]), index / 25)
            given = outputs.scores * (0.5, 0.9)[index % 2]
            outputs = outputs._replace(scores=given, motion=PixelMotion.unknown(), view=view)
            state, detections = ADAPTER.step(state, outputs)
            scores.append(detections.scores[0])
        return np.ptp(scores[-4:])

    assert swing(np.int8(View.PLAIN)) < swing(None) / 2


def test_views_alternate_with_plain_passes():
    _, frames = run([draw([box]) for box in zigzag(9)])
    assert frames.view[::2].tolist() == [0, *frames.view[2::2]] and not frames.view[1::2].any()
    assert set(frames.view[2::2]) == {1, 3, 5}


def test_a_night_gets_no_contrast():
    nights = [np.where(image > 140, image, image // 4) for image in (draw([x]) for x in zigzag(9))]
    assert set(run(nights)[1].view) == {0, 1, 3}


def test_a_name_that_depends_on_left_and_right_is_never_mirrored():
    def by_side(image):
        boxes, scores, _ = detector(image)
        return boxes, scores, 1 * (boxes[:, 0] > WIDTH / 2)

    truth = [(10, 40, 40, 80)] * 12
    causal, frames = run([draw([box]) for box in truth], function=by_side)
    assert np.sum(frames.view % 2) == 1
    for detections in (causal, smooth(causal)):
        overlap, _, labels = shown(detections, truth)
        assert overlap.min() > 0.9 and not labels.any()


def test_a_mirrored_pass_does_not_vote_on_the_class():
    network, truth = Detector(detector), (10, 40, 40, 80)
    state, steps = ADAPTER.init(network.spec), []
    for index in range(6):
        outputs = network(draw([None, truth] if index else [truth]), index / 10)
        outputs = outputs._replace(motion=PixelMotion.unknown(), view=np.int8(index > 0))
        state, detections = ADAPTER.step(state, outputs)
        steps.append(detections)
    for detections in (stack(steps), smooth(steps)):
        assert not shown(detections, [truth] * 6)[2].any()


def test_a_detector_that_ignores_the_view_shows_no_mirrored_box():
    truth = [(10, 40, 40, 80)] * 12
    causal, frames = run([draw(truth[:1])] * 12, function=lambda _: (truth[:1], [0.98], [0]))
    assert shown(causal, truth)[0].min() > 0.99 and np.sum(causal.scores >= 0.7) == 12
    assert np.sum(~frames.observed) == 1


def test_a_view_that_slowly_loses_evidence_is_dropped():
    def unsure_of_the_right(image):
        boxes, scores, labels = detector(image)
        return boxes, np.where(boxes[:, 0] > WIDTH / 2, 0.7, scores), labels

    _, frames = run([draw([(10, 40, 40, 80)])] * 70, function=unsure_of_the_right)
    assert np.sum(frames.view[:20] % 2) > 3 and not np.any(frames.view[60:] % 2)


def test_unrelated_photographs_are_never_mirrored_and_hazy_ones_get_contrast():
    clear = [draw([(10, 40, 40, 80)], background) for background in range(4)]
    assert not run(clear)[1].view.any()
    assert run([image // 2 + 80 for image in clear])[1].view.tolist() == [0, 4, 4, 4]


def test_auto_spends_its_passes_on_change():
    box = (10, 40, 40, 80)
    images = [draw([box], background=index >= 25) for index in range(30)]
    assert np.flatnonzero(run(images, "auto")[1].observed).tolist() == [0, 10, 20, 25]
    busy = run([draw([each]) for each in zigzag(30)], "auto")[1]
    assert 4 < busy.observed.sum() < 15


def test_with_a_slow_detector_every_live_frame_has_its_box_where_the_object_is_now():
    truth, releases = zigzag(30), threading.Semaphore(1)

    def slow(image):
        assert releases.acquire(timeout=60)
        return detector(image)

    def camera():
        for shot in timed([draw([box]) for box in truth]):
            if shot.number % 6 == 5:
                releases.release()
            yield shot
        releases.release()

    network, planner = Detector(slow), Planner(has_views=True)
    frames = run_live(network, ADAPTER.step, ADAPTER.init(network.spec), camera(), planner, 1e9)
    overlap, ids, _ = shown(stack([detections for _, _, detections, _ in frames]), truth)
    assert overlap.min() > 0.6 and set(ids) == {0} and 2 <= planner.schedule.passes <= 6


def test_an_error_in_the_last_live_pass_is_raised():
    calls, ended = itertools.count(), threading.Event()

    def failing(image):
        if next(calls) and ended.wait(60):
            raise RuntimeError("Out of memory")
        return detector(image)

    def camera():
        yield from timed([draw([box]) for box in zigzag(3)])
        ended.set()

    network = Detector(failing)
    with pytest.raises(RuntimeError, match="Out of memory"):
        list(run_live(network, ADAPTER.step, ADAPTER.init(network.spec), camera(), Planner(), 1e9))


@pytest.mark.parametrize("growth", [0.1, -0.1])
@pytest.mark.parametrize("every", [1, 1500])
def test_a_camera_may_zoom_for_ever_as_a_dashcam_does(growth, every):
    box, network = (70, 40, 100, 80), Detector(detector)
    field = np.float16(growth * (np.moveaxis(CELL_CENTRES, 0, -1) - 0.4))
    known = {"mismatch": np.zeros((48, 64), "f2"), "textured": np.ones((48, 64), bool)}
    frame = network(draw([box]))._replace(
        motion=PixelMotion.unknown()._replace(flow=field, **known)
    )

    def step(state, index):
        state, found = ADAPTER.step(state, frame._replace(observed=index % every == 0))
        return state, (found.boxes[0], found.scores[0])

    state, (boxes, scores) = jax.lax.scan(step, ADAPTER.init(network.spec), np.arange(1501))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert iou(boxes[-1], np.float32(box)) > 0.5 and scores[-1] >= 0.7
