import numpy as np
import pytest

from experiments import label_quality
from experiments.clips import clip_videos
from experiments.plus.trials import Trial
from tests.evaluation.scenes import write_clips
from trust_jax import detect, export
from trust_jax.data.formats.registry import read_label_set
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.tracking import count_shown
from trust_jax.runs.results import BoxTable


def test_it_scores_what_export_writes(tmp_path):
    video = clip_videos(write_clips(tmp_path, (12, 9)))[0]
    details = label_quality.compare([Trial(video.name, True, video.load(), video.labels)]).details

    detect(video.path, None, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "set.json", "coco_dataset")
    (written,) = read_label_set(tmp_path / "set.json").values()
    columns = written.frame, written.box, np.ones(len(written.box)), written.label, written.track_id
    found = BoxTable(written.class_names, 12, *columns)
    by_class = count_shown(Alignment(video.labels, written.class_names, 12), found, 0).values()
    expected = np.sum([(each.hits, each.boxes, each.true_boxes) for each in by_class], axis=0)
    assert details["trust_plus"].tolist() == [expected.tolist()] and expected.all()


def test_the_figures_are_precision_recall_and_f1():
    assert label_quality.figures(np.array([3, 4, 6])) == pytest.approx([75, 50, 60])
