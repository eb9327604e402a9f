import dataclasses

import jax
import numpy as np
import pytest

from tests.detection.synthetic import SPEC
from trust_jax.errors import InputError
from trust_jax.types import Detections


@pytest.mark.parametrize("container", [list, np.array, iter])
def test_class_names_may_come_in_any_ordered_container(container):
    spec = dataclasses.replace(SPEC, class_names=container(SPEC.class_names))
    assert spec == SPEC and hash(spec) == hash(SPEC)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("class_names", "car"),
        ("class_names", ()),
        ("class_names", {0: "car"}),
        ("class_names", {"car", "bus"}),
        ("class_names", None),
        ("num_queries", 0),
        ("num_queries", 300.0),
        ("feature_dim", None),
        ("feature_dim", -1),
        ("score_scale", "moderate"),
    ],
)
def test_a_spec_names_what_is_wrong(field, value):
    with pytest.raises(InputError, match=f"^{field} must be"):
        dataclasses.replace(SPEC, **{field: value})


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_detections_are_a_sequence_of_frames(place):
    rows = place(np.arange(15).reshape(5, 3))
    video = Detections(rows, rows, rows, None, rows, rows, rows > 0)
    assert len(video) == 5 and video[-1].scores.tolist() == [12, 13, 14]
    assert video[1:4:2].labels[:, 0].tolist() == [3, 9] and not video[:0]
    assert [int(frame.scores[0]) for frame in video] == [0, 3, 6, 9, 12]
    assert video[0] and video[0]._replace(scores=None).scores is None
    with pytest.raises(IndexError):
        video[5]
    with pytest.raises(TypeError, match="one frame's"):
        video[0][0]
