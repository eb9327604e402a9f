import numpy as np
import pytest

from tests.detection.synthetic import SPEC, frame_of
from trust_jax.detection.frames import Clock, mask_malformed, pad_detections
from trust_jax.errors import InputError
from trust_jax.types import NOMINAL_INTERVAL

ROWS = {"boxes": [[1, 2, 3, 4]], "scores": [0.5], "labels": [2], "features": np.ones((1, 16))}


def test_padding_keeps_the_rows():
    frame = pad_detections(**ROWS, spec=SPEC, image_size=(64, 48))
    assert frame.boxes[0].tolist() == [1, 2, 3, 4]
    assert frame.scores.tolist() == [0.5] + [0] * 23
    assert frame.class_probs[0].tolist() == [0, 0, 1]
    assert frame.observed and np.isnan(frame.time)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [50]}, "from 0 to 1"),
        ({"labels": [3]}, "class indices from 0 to 2"),
        ({"labels": ["car"]}, "class indices"),
        ({"labels": ["1"]}, "class indices"),
        ({"boxes": [[1, 2, 3]]}, r"boxes of shape \(1, 4\)"),
        ({"boxes": [[1, 2, 3, 4], [1]]}, "boxes must be an array of numbers"),
        ({"image_size": (48, 64, 3)}, r"a width and a height, not \(48, 64, 3\)"),
        ({"image_size": (0, 0)}, "a width and a height"),
        ({"features": None}, r"features of shape \(1, 16\)"),
        ({"scores": [0.5] * 25}, "num_queries is 24"),
    ],
)
def test_padding_names_what_is_wrong(change, message):
    with pytest.raises(InputError, match=message):
        pad_detections(**{**ROWS, "image_size": (64, 48), **change}, spec=SPEC)


def test_a_frame_of_another_detector_is_refused():
    with pytest.raises(InputError, match="does not fit the spec") as refusal:
        mask_malformed(frame_of([], [], time=0), SPEC.num_classes + 1, SPEC.feature_dim)
    assert "\n" not in str(refusal.value)


def test_unusable_times_keep_the_pace():
    clock, intervals = Clock.start(), []
    for time in [7, 7.5, None, 9, 9.25, 3, 3]:
        clock = clock.tick(frame_of([], [], time=time))
        intervals.append(float(clock.interval))
    assert intervals == pytest.approx([NOMINAL_INTERVAL, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25])


def test_wall_clock_times_do_not_turn_rounding_into_gaps():
    clock = Clock.start()
    for time in 1.8e9 + np.arange(0, 300, 50):  # float32 steps by 128 s here.
        clock = clock.tick(frame_of([], [], time=time))
        assert clock.interval == pytest.approx(NOMINAL_INTERVAL)
