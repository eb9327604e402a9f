import dataclasses

import numpy as np
import pytest
import trackeval

from tests.evaluation.scenes import finish, noisy, perfect, scene_labels, start_python, true_boxes
from trust_jax.data.labels.files import read_labels
from trust_jax.data.labels.table import Annotation, Role
from trust_jax.evaluation.predictions import Alignment
from trust_jax.evaluation.tracking import count_tracks, pooled_tracking


def tracking(labels, found, threshold=0.0):
    alignment = Alignment(labels, found.class_names, found.num_frames)
    return pooled_tracking([count_tracks(alignment, found, threshold)])


def test_perfect_tracks_score_100_and_none_score_0():
    labels = scene_labels(6)
    found = perfect(labels)
    assert tracking(labels, found)[:3] == pytest.approx((100, 100, 0))
    assert tracking(labels, found, threshold=1.1)[:3] == (0, 0, 0)
    assert tracking(labels, dataclasses.replace(found, track_id=found.label * 0 - 1))[:3] == (
        0,
        0,
        0,
    )


def test_every_id_changing_halfway_gives_the_textbook_figures():
    labels = scene_labels(6)
    found = perfect(labels)
    renamed = dataclasses.replace(found, track_id=found.track_id + 1000 * (found.frame >= 3))
    assert tracking(labels, renamed)[:3] == pytest.approx((100 * 0.5**0.5, 50, 4))


@pytest.mark.parametrize(("role", "is_ignored"), [(Role.REGION, True), (Role.DISTRACTOR, False)])
def test_a_small_false_box_is_forgiven_inside_a_region_only(role, is_ignored):
    false_box = Annotation("", 0, "car", (300, 10, 320, 30), 9, Role.OBJECT)
    labels = scene_labels(2, extra=[Annotation("", 0, None, (0, 0, 400, 240), None, role)])
    result = tracking(labels, perfect(scene_labels(2, extra=[false_box])))
    assert (result.hota == pytest.approx(100)) == is_ignored


def test_equals_trackeval_reading_the_same_motchallenge_files(tmp_path):
    def lines(frames, ids, boxes, *rest):
        return "".join(
            ",".join(map(str, [f + 1, i + 1, x0 + 1, y0 + 1, x1 - x0, y1 - y0, *more])) + "\n"
            for f, i, (x0, y0, x1, y1), *more in zip(frames, ids, boxes, *rest, strict=True)
        )

    frame, track = np.divmod(np.arange(80), 4)
    kinds = np.array([1, 1, 8, 3])[track]  # Two pedestrians, a distractor and a car.
    truth = tmp_path / "truth/seq/gt/gt.txt"
    truth.parent.mkdir(parents=True)
    boxes = true_boxes(20).reshape(-1, 4)
    truth.write_text(lines(frame, track, boxes, (kinds == 1) * 1, kinds, np.ones(80)))
    found = noisy(20)
    found = dataclasses.replace(found, class_names=("pedestrian",), label=found.label * 0)
    found = found.select((found.track_id >= 0) & (found.score > 0.65))
    (tmp_path / "runs/ours/data").mkdir(parents=True)
    text = lines(found.frame, found.track_id, found.box, found.score, *[found.label - 1] * 3)
    (tmp_path / "runs/ours/data/seq.txt").write_text(text)

    dataset = trackeval.datasets.MotChallenge2DBox(
        {
            "GT_FOLDER": str(tmp_path / "truth"),
            "TRACKERS_FOLDER": str(tmp_path / "runs"),
            "SKIP_SPLIT_FOL": True,
            "SEQ_INFO": {"seq": 20},
            "PRINT_CONFIG": False,
        }
    )
    data = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("ours", "seq"), "pedestrian")
    expected = (
        100 * trackeval.metrics.HOTA().eval_sequence(data)["HOTA"].mean(),
        100 * trackeval.metrics.Identity().eval_sequence(data)["IDF1"],
        trackeval.metrics.CLEAR().eval_sequence(data)["IDSW"],
    )
    assert expected[2] > 0
    assert tracking(read_labels(truth), found)[:3] == pytest.approx(expected)


def test_evaluation_needs_no_opencv_and_no_network_code():
    modules = (
        "import sys, trust_jax.evaluation.runs, trust_jax.evaluation.tuning; print(*sys.modules)"
    )
    (loaded,) = finish(start_python("-c", modules))
    assert "trackeval" in loaded.split()
    assert not {"cv2", "flax", "torch", "transformers"} & set(loaded.split())
