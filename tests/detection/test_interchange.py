import numpy as np
import pytest
import supervision as sv

from tests.fakes import SPEC
from trust_jax import Detections, DetectorSpec, InputError, from_supervision, to_supervision

PLAIN = DetectorSpec(SPEC.class_names, 3, 0, SPEC.score_scale)
BOXES = np.arange(16, dtype=np.float32).reshape(4, 4)
FOUND = Detections(
    boxes=BOXES,
    scores=np.float32([0.9, 0.5, 0.99, 0.8]),
    labels=np.array([2, 0, 0, 1]),
    class_probs=np.zeros((4, 3)),
    track_ids=np.array([7, 8, 9, -1]),
    source_query=np.array([0, 1, 2, -1]),
    valid=np.array([True, True, False, True]),
)


def test_supervision_draws_what_is_shown_and_hands_it_back():
    theirs = to_supervision(FOUND, PLAIN)
    assert theirs["class_name"].tolist() == ["blue", "grün"]
    assert (theirs.tracker_id.tolist(), theirs["source_query"].tolist()) == ([7, -1], [0, -1])
    assert sv.LabelAnnotator().annotate(np.zeros((64, 64, 3), np.uint8), theirs).any()
    assert len(to_supervision(FOUND, PLAIN, threshold=0)) == 3

    theirs.class_id += 40  # Another detector's numbering: the names decide.
    frame = from_supervision(theirs, PLAIN, image_size=(64, 48), time=2.0)
    np.testing.assert_array_equal(frame.boxes[:2], BOXES[[0, 3]])
    assert frame.scores.tolist() == pytest.approx([0.9, 0.8, 0])
    assert (frame.class_probs[:2].argmax(1).tolist(), frame.time) == ([2, 1], 2)


def test_empty_frames_go_both_ways():
    for theirs in to_supervision(FOUND, PLAIN, threshold=1), sv.Detections(np.zeros((0, 4))):
        assert not from_supervision(theirs, PLAIN, image_size=(64, 48)).scores.any()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"class_id": np.array([0])}, "confidence"),
        ({"confidence": np.ones(1), "class_id": np.array([3])}, "from 0 to 2"),
        ({"confidence": np.ones(1), "data": {"class_name": ["rde"]}}, "Nearest: 'red'"),
    ],
)
def test_boxes_that_do_not_fit_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        from_supervision(sv.Detections(BOXES[:1], **fields), PLAIN, image_size=(64, 48))
