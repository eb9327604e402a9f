import numpy as np
import pytest

from experiments.clips import read_labels
from experiments.mimic import RESCALINGS, mimic_grounding_dino
from trust_jax import MODERATE, load_recording, make_adapter, run, smooth
from trust_jax.detection.boxes import iou
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Scorer
from trust_jax.runs.results import BoxTable


@pytest.fixture(scope="module")
def recording(shared):
    return load_recording(shared / "recordings/pets09.fog.npz")


@pytest.fixture(scope="module")
def precision(shared, recording):
    names, labels = recording.spec.class_names, read_labels(shared / "clips/pets09/labels.json")
    scorer = Scorer(Alignment(labels, names, len(recording)))
    return lambda found: scorer.precision(BoxTable.from_detections(found, names))


def test_trust_plus_beats_the_detector_and_hindsight_beats_both(recording, precision):
    causal = run(make_adapter(), recording)[1]
    raw, plus, offline = map(
        precision, (run(make_adapter("vanilla"), recording)[1], causal, smooth(causal))
    )
    assert offline.map50 > plus.map50 > raw.map50 + 2.4
    assert offline.map > plus.map > raw.map


@pytest.mark.parametrize("rescaling", RESCALINGS)
def test_defaults_suit_grounding_dino_s_scores_and_duplicates(recording, precision, rescaling):
    mimic = mimic_grounding_dino(recording, rescaling)
    assert (mimic.spec.num_queries, mimic.spec.score_scale) == (900, MODERATE)
    vanilla = precision(run(make_adapter("vanilla"), mimic)[1])
    for name in ("trust", "trust_plus"):
        state, found = run(make_adapter(name), mimic)
        assert precision(found).map50 >= vanilla.map50
        shown = found.scores >= MODERATE.confident
        ids = found.track_ids[shown]
        assert (ids >= 0).mean() > 0.95 and len(ids) > 10 * len(set(ids))
        for boxes, rows in zip(found.boxes, shown & (found.source_query >= 0), strict=True):
            overlaps = np.triu(iou(boxes[rows, None], boxes[rows]), 1)
            assert overlaps.max(initial=0) < 0.85
        if name == "trust":
            assert np.count_nonzero(state.layers["cache"].counts) >= 5
