import dataclasses
import json

import numpy as np
import pytest

from experiments.clips import read_labels
from tests.evaluation.scenes import CLASSES, noisy, perfect, scene_labels, stock_pycocotools
from trust_jax.data.labels.table import Annotation, Role
from trust_jax.errors import InputError
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Scorer, pooled_precision
from trust_jax.runs.results import BoxTable

REGIONS = [Annotation("", frame, None, (0, 0, 300, 115), None, Role.REGION) for frame in (0, 3)]


def scorer_for(labels, predictions, class_map=None):
    alignment = Alignment(labels, predictions.class_names, predictions.num_frames, class_map)
    return Scorer(alignment)


def both_paths(labels, predictions, class_map=None):
    scorer = scorer_for(labels, predictions, class_map)
    quick, pooled = scorer.precision(predictions), pooled_precision([scorer.matches(predictions)])
    assert quick[:2] == pytest.approx(pooled[:2], nan_ok=True)
    return quick


@pytest.mark.parametrize("seed", range(3))
def test_equals_stock_pycocotools_with_ties_and_regions(seed):
    labels, predictions = scene_labels(12, seed, REGIONS), noisy(12, seed)
    expected = stock_pycocotools((labels, predictions))
    assert 20 < expected[1] < expected[0] < 100
    assert both_paths(labels, predictions)[:2] == pytest.approx(expected, abs=1e-9)


def test_equals_stock_pycocotools_on_a_real_recording(shared):
    arrays = np.load(shared / "recordings/kitti-raw-0095.night.npz")
    rows = np.nonzero(arrays["scores"])
    columns = (arrays["boxes"], arrays["scores"], arrays["class_probs"].argmax(-1))
    names = tuple(arrays["class_names"].tolist())
    predictions = BoxTable(names, 120, rows[0], *(c[rows] for c in columns), rows[1])
    labels = read_labels(shared / "clips/kitti-raw-0095/labels.json")
    expected = stock_pycocotools((labels, predictions))
    assert both_paths(labels, predictions)[:2] == pytest.approx(expected, abs=1e-9)


def test_pooling_videos_and_frames_equals_scoring_them_as_one_set():
    videos = [(scene_labels(n, seed, REGIONS), noisy(n, seed)) for seed, n in enumerate((9, 14))]
    matches = [scorer_for(*video).matches(video[1]) for video in videos]
    assert pooled_precision(matches)[:2] == pytest.approx(stock_pycocotools(*videos))

    early = [{name: m.within(np.arange(5)) for name, m in video.items()} for video in matches]
    cut = [(labels.select(labels.frames < 5), found) for labels, found in videos]
    assert pooled_precision(early)[:2] == pytest.approx(stock_pycocotools(*cut))


def test_perfect_scores_100_and_nothing_scores_0():
    labels = scene_labels(3)
    found = perfect(labels)
    assert both_paths(labels, found)[:2] == pytest.approx((100, 100))
    assert both_paths(labels, found.select(found.score < 0))[:2] == (0, 0)


def test_an_annotation_with_id_0_counts_as_found(tmp_path):
    box = {"id": 0, "image_id": 0, "category_id": 0, "bbox": [10, 10, 40, 40], "track_id": 0}
    coco = {
        "images": [{"id": 0, "frame_id": 0}],
        "categories": [{"id": 0, "name": "car"}],
        "annotations": [box],
    }
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    labels = read_labels(tmp_path / "labels.json")
    assert both_paths(labels, perfect(labels))[:2] == pytest.approx((100, 100))


def test_only_the_best_100_boxes_of_a_frame_and_class_count():
    labels = scene_labels(1)

    def with_decoys(count):
        box = np.vstack([np.tile([300.0, 0, 340, 50], (count, 1)), labels.box[:1]])
        zeros = np.zeros(count + 1, int)
        found = BoxTable(("car",), 1, zeros, box, np.linspace(1, 0.5, count + 1), zeros, zeros)
        return both_paths(labels, found).map50

    assert with_decoys(99) > 0 == with_decoys(100)


def test_frames_that_did_not_run_or_have_no_labels_are_left_out():
    labels = scene_labels(10)
    assert both_paths(labels, perfect(scene_labels(4))).map50 == pytest.approx(100)
    assert both_paths(labels.select(labels.frames % 2 == 0), perfect(labels)).map == pytest.approx(
        100
    )
    with pytest.raises(InputError, match="None of the 4 frames"):
        Alignment(labels.select(labels.frames > 5), CLASSES, 4)


def test_a_class_without_objects_or_never_requested_is_left_out():
    labels = scene_labels(2)
    found = dataclasses.replace(perfect(labels), class_names=("dog", " Person"))
    assert both_paths(labels, found).per_class == {"person": pytest.approx((100, 100))}
    ignored = dataclasses.replace(labels, role=np.full(len(labels.role), Role.REGION))
    assert np.isnan(both_paths(ignored, found).map50)


def test_class_map_renames_and_a_reversed_one_is_shown_the_right_order():
    labels = scene_labels(2)
    found = dataclasses.replace(perfect(labels), class_names=("car", "walker"))
    class_map = {"walker": "person"}
    assert list(both_paths(labels, found, class_map=class_map).per_class) == ["car", "person"]
    with pytest.raises(InputError, match="write walker:person, not person:walker"):
        both_paths(labels, found, class_map={"person": "walker"})


def test_classes_that_cannot_be_paired_are_refused():
    with pytest.raises(InputError, match="--class_map"):
        Alignment(scene_labels(1), ("dog",), 1)
    with pytest.raises(InputError, match=r"'persn'.*'person'"):
        Alignment(scene_labels(1), ("car", "walker"), 1, {"walker": "persn"})
    with pytest.raises(InputError, match=r"requested class 'walkr'.*'walker'"):
        Alignment(scene_labels(1), ("car", "walker"), 1, {"walkr": "person"})
    assert Alignment(scene_labels(1), ("car",), 1, {"walker": "person"}).label_of.tolist() == [0]
