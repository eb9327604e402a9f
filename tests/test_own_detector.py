"""`detect` with a function as its detector."""

import json

import numpy as np
import pytest
import supervision as sv

import trust_jax
from tests.fakes import assert_same_results, read_lines, write_video
from trust_jax import InputError

CLASSES = ["car", "person"]
FRAMES = 12


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Frame t has the grey level 20 t."""
    images = [np.full((120, 160, 3), 20 * t, np.uint8) for t in range(FRAMES)]
    return write_video(tmp_path_factory.mktemp("own") / "video.mp4", images)


def number(image):
    return round(image.mean() / 20)


def rising(image):
    """An object that scores as Grounding DINO's do at first, and then as DETR's; and clutter."""
    t = number(image)
    image[:] = 0  # Its own copy.
    boxes = [[10 + t, 20, 50 + t, 60], [100, 70, 130, 110]]
    return boxes, [0.5 if t < 2 else 0.99, 0.35], [0, 1]


def crowded(image):
    count = 600 if number(image) == 5 else 1
    corners = 5 * np.array([divmod(i, 30)[::-1] for i in range(count)])
    return np.hstack([corners, corners + 4]), np.full(count, 0.99), np.zeros(count, int)


def test_the_threshold_follows_the_scores(video, tmp_path):
    counts = trust_jax.detect(video, rising, tmp_path, classes=CLASSES, views=False)
    assert counts == {tmp_path: FRAMES}
    shown = [[box["label"] for box in line["detections"]] for line in read_lines(tmp_path)]
    assert shown == [CLASSES] * 2 + [["car"]] * (FRAMES - 2)
    run = json.loads((tmp_path / "run.json").read_text())
    assert run["threshold"] == run["settings"]["confident_score"] == run["score_scale"][1] == 0.7
    *_, (_, last) = trust_jax.read_video(tmp_path / "annotated.mp4")
    assert number(last) in (10, 11)


def test_a_given_scale_stays(video, tmp_path):
    trust_jax.detect(video, rising, tmp_path, classes=CLASSES, score_scale="moderate", views=False)
    assert all(len(line["detections"]) == 2 for line in read_lines(tmp_path))


@pytest.mark.parametrize("offline", [False, True])
def test_resuming_is_exact_on_both_sides_of_a_change_of_scale(video, tmp_path, offline):
    def detect(out, **flags):
        trust_jax.detect(video, rising, tmp_path / out, classes=CLASSES, offline=offline, **flags)

    detect("whole")
    for frames in 1, 4, None:
        detect("parts", max_frames=frames, resume=True)
    (tmp_path / "whole/annotated.mp4").unlink()  # It is drawn again, at the latest threshold.
    assert_same_results(tmp_path / "parts", tmp_path / "whole")


def test_any_number_of_boxes_is_output(video, tmp_path):
    for frames in 7, None:
        flags = {"offline": True, "max_frames": frames, "resume": True}
        trust_jax.detect(video, crowded, tmp_path, classes=CLASSES, **flags)
    counts = [len(line["detections"]) for line in read_lines(tmp_path)]
    assert counts == [1] * 5 + [600] + [1] * 6


def test_numbered_classes_choose_among_the_detectors(video, tmp_path):
    def coco(image):
        if number(image) == 0:
            return sv.Detections.empty()
        boxes = np.array([[10.0, 20, 50, 60], [100, 70, 130, 110]])
        return sv.Detections(boxes, class_id=np.array([16, 2]))

    trust_jax.detect(video, coco, tmp_path, classes={0: "person", 2: "car"})
    first, *_, last = (line["detections"] for line in read_lines(tmp_path))
    assert not first
    assert [(box["label"], box["box"]) for box in last] == [("car", [100, 70, 130, 110])]


BOX = [[10, 20, 50, 60]]


@pytest.mark.parametrize(
    ("result", "flags", "message"),
    [
        (None, {}, "must return .*, not None"),
        ((BOX, [0.9]), {}, "not 2 values"),
        (np.zeros((3, 6)), {}, "not ndarray"),
        ((BOX[0], [0.9], [0]), {}, "rows of x0"),
        (([[1, 2], [3]], [0.9], [0]), {}, "array of numbers"),
        ((BOX, [0.9, 0.8], [0]), {}, "1 boxes need 1 scores"),
        ((BOX, [90], [0]), {}, "from 0 to 1"),
        ((BOX, [0.9], [2]), {}, "class id 2"),
        ((BOX, [1], [0.9]), {"classes": {0: "car"}}, "class id 0.9"),
        ((BOX, [0.9], None), {}, "no classes"),
        (([[0.1, 0.2, 0.5, 0.6]], [0.9], [0]), {}, "shares of the image"),
        ((BOX, [0.9], [0]), {"classes": None}, "what the function's class ids mean"),
        ((BOX, [0.9], [0]), {"classes": [0, 2]}, "takes names"),
        ((BOX, [0.9], [0]), {"classes": {"car", "person"}}, "classes must name"),
        ((BOX, [0.9], [0]), {"tile_size": 64}, "tile_size does nothing"),
    ],
)
def test_a_wrong_function_is_refused_before_anything_is_written(
    video, tmp_path, result, flags, message
):
    with pytest.raises(InputError, match=message) as error:
        trust_jax.detect(video, lambda _: result, tmp_path / "out", **{"classes": CLASSES} | flags)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "out").exists()
