# ruff: noqa: F811 (a test's argument names the fixture that is imported)
import numpy as np
import pytest

from tests.segmentation.helpers import labels, model, picture  # noqa: F401
from trust_jax import InputError, load_segmenter, make_segmentation_adapter
from trust_jax.evaluation.mask_protocols import run_continual, run_stream
from trust_jax.evaluation.mask_scores import Tally

STREAM = [(picture(seed), labels(seed)) for seed in range(3)]


def test_metrics_agree_with_a_worked_example():
    tally = Tally()
    tally.add(np.array([[0, 0, 1]]), np.array([[0.95, 1.0, 0.55]]), np.uint8([[0, 1, 1]]))
    tally.add(np.array([[1, 2]]), np.array([[0.55, 0.3]]), np.uint8([[1, 255]]))
    report = tally.report(["a", "b", "absent"])
    assert report["confusion"] == [[1, 0, 0], [1, 2, 0], [0, 0, 0]]
    assert report["miou"] == pytest.approx(100 * (1 / 2 + 2 / 3) / 2)
    assert report["per_class"][0] == {
        "class": "a",
        "iou": 50,
        "precision": 50,
        "recall": 100,
        "pixels": 1,
    }
    assert report["ece"] == pytest.approx(100 * (abs(1 - 1.95) + abs(2 - 1.1)) / 4)
    assert report["reliability"]["pixels"] == [0, 0, 0, 0, 0, 2, 0, 0, 0, 2]
    assert report["frames"] == 2


def test_the_mean_is_over_the_labelled_classes_whatever_is_predicted():
    tally = Tally()
    tally.add(np.array([[0, 2, 1]]), np.ones((1, 3)), np.uint8([[0, 0, 1]]))
    assert tally.report(["a", "b", "unlabelled"])["miou"] == pytest.approx(100 * (1 / 2 + 1) / 2)


@pytest.fixture
def tent(model):
    return make_segmentation_adapter("tent", learning_rate=0.2).init(load_segmenter(model))


def test_only_an_episodic_run_ignores_the_order(tent):
    def confusion(stream, **protocol):
        return run_stream(tent, stream, **protocol)[1]["confusion"]

    assert confusion(STREAM, episodic=True) == confusion(STREAM[::-1], episodic=True)
    assert confusion(STREAM) != confusion(STREAM[::-1])


def test_a_continual_run_is_one_long_stream(tent):
    reports = list(run_continual(tent, [STREAM[:1], STREAM[1:]], rounds=2))
    assert [report["frames"] for report in reports] == [1, 2, 1, 2]
    total = np.sum([report["confusion"] for report in reports], 0)
    np.testing.assert_array_equal(total, run_stream(tent, STREAM * 2)[1]["confusion"])


def test_labels_reach_only_an_oracle(tent):
    def learned(stream, **protocol):
        return run_stream(tent, stream, **protocol)[0].learned.student.weights[
            "head.batch_norm.bias"
        ]

    relabelled = [(image, labels(9)) for image, _ in STREAM]
    np.testing.assert_array_equal(learned(STREAM), learned(relabelled))
    assert not np.allclose(learned(STREAM, true_share=0.5), learned(relabelled, true_share=0.5))


def test_batches_score_every_picture_and_need_one_size(tent):
    assert run_stream(tent, STREAM, batch_size=2)[1]["frames"] == 3
    with pytest.raises(InputError, match="one size"):
        run_stream(tent, [STREAM[0], (picture(0)[1:], labels(0)[1:])], batch_size=2)
