import dataclasses
import json

import numpy as np
import pytest

from tests.evaluation.scenes import (
    coco_document,
    detector_arrays,
    scene_labels,
    stock_pycocotools,
    write_clips,
)
from tests.fakes import read_lines
from trust_jax.errors import InputError
from trust_jax.jobs.detect import detect
from trust_jax.jobs.evaluate import evaluate as evaluate_run
from trust_jax.options import EvaluateOptions
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.results import BoxTable


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("data"), (12, 9), ("clear", "fog"))


def run_detect(data, out, pattern="clip0.clear", method="vanilla", **flags):
    inputs = sorted((data / "recordings").glob(f"{pattern}.npz"))
    detect(inputs, None, out, method=method, **flags)
    return out


def evaluate(folder, labels, **flags):
    return evaluate_run(folder, EvaluateOptions(labels=labels, **flags))


def write_labels(path, document):
    path.write_text(json.dumps(document))
    return path


def test_map_ignores_the_threshold_and_hota_follows_it(data, tmp_path):
    reports = []
    for threshold in (0.0, 0.9):
        out = run_detect(data, tmp_path / str(threshold), method="tracking", threshold=threshold)
        evaluate(out, data / "clips/clip0/labels.json")
        reports.append(json.loads((out / "metrics.json").read_text()))
    low, high = reports
    expected = stock_pycocotools((scene_labels(12), BoxTable.from_folder(out)))
    assert (low["map50"], low["map"]) == (high["map50"], high["map"]) == pytest.approx(expected)
    assert low["hota"] > high["hota"] > 0


def test_hota_follows_each_class_s_own_threshold(data, tmp_path):
    def hota(name, **flags):
        out = run_detect(data, tmp_path / name, method="tracking", **flags)
        report = evaluate(out, data / "clips/clip0/labels.json")
        return {name: figures["hota"] for name, figures in report["per_class"].items()}

    low, high = hota("low", threshold=0.0), hota("high", threshold=0.9)
    mixed = hota("mixed", threshold=0.0, class_thresholds={"Person": 0.9})
    assert mixed == {"car": low["car"], "person": high["person"]}
    assert mixed not in (low, high)


def test_only_the_frames_that_ran_count_and_no_tracks_score_0(data, tmp_path):
    report = evaluate(run_detect(data, tmp_path, max_frames=5), data / "clips")
    expected = stock_pycocotools((scene_labels(5), BoxTable.from_folder(tmp_path)))
    assert (report["map50"], report["map"]) == pytest.approx(expected)
    assert (report["frames"], report["hota"], list(report["per_video"])) == (5, 0, ["clip0.clear"])


def test_gaps_are_reported(data, tmp_path, caplog):
    document = coco_document(scene_labels(12))
    document["categories"][1]["name"] = "pedestrian"
    for annotation in document["annotations"]:
        del annotation["track_id"]
    labels = write_labels(tmp_path / "labels.json", document)
    out = run_detect(data, tmp_path / "out")
    evaluate(out, labels)
    report = json.loads((out / "metrics.json").read_text())
    assert (report["not_requested"], report["hota"]) == (["pedestrian"], None)
    assert "never requested" in caplog.text
    assert "No HOTA" in caplog.text
    assert evaluate(out, labels, class_map={"person": "pedestrian"})["not_requested"] == []


def test_a_folder_of_runs_is_pooled_and_compared_with_a_baseline(data, tmp_path):
    ours = run_detect(data, tmp_path / "ours", "*", settings={"min_score": 0.8})
    theirs = run_detect(data, tmp_path / "theirs", "*")
    report = evaluate(ours, data / "clips", baseline=theirs)
    baseline = evaluate(theirs, data / "clips")
    assert list(report["per_condition"]) == ["daytime clear", "daytime foggy"]
    gains = [v["map50"] - baseline["per_video"][n]["map50"] for n, v in report["per_video"].items()]
    per_clip = np.reshape(gains, (2, 2)).mean(axis=1)  # With two clips, these are the extremes.
    assert report["gain"]["map50"] == pytest.approx((np.mean(gains), *sorted(per_clip)))


def test_shown_figures_follow_the_threshold_and_untracked_baselines_give_no_gain(data, tmp_path):
    ours = run_detect(data, tmp_path / "ours", method="tracking", threshold=0.9)
    theirs = run_detect(data, tmp_path / "theirs", threshold=0.0)
    report = evaluate(ours, data / "clips", baseline=theirs)
    boxes = sum(len(line["detections"]) for line in read_lines(ours))
    hits = report["counts"]["hits"]
    assert 0 < hits <= boxes < 48
    expected = 100 * hits / boxes, 100 * hits / 48, 200 * hits / (boxes + 48)
    assert (report["precision"], report["recall"], report["f1"]) == pytest.approx(expected)
    gain = json.loads((ours / "metrics.json").read_text())["gain"]
    assert gain["recall"]["mean"] < 0 < report["hota"]
    assert {gain[key]["mean"] for key in ("hota", "idf1", "id_switches")} == {None}


def test_runs_that_cannot_be_paired_are_refused(data, tmp_path):
    whole = run_detect(data, tmp_path / "whole")
    short = run_detect(data, tmp_path / "short", max_frames=3)
    other = run_detect(data, tmp_path / "other", "clip1.clear")
    for baseline, message in ((short, "different frames"), (other, "only one of them")):
        with pytest.raises(InputError, match=message):
            evaluate(whole, data / "clips", baseline=baseline)
    with pytest.raises(InputError, match="second run"):
        evaluate(tmp_path, data / "clips")
    assert not list(tmp_path.rglob("metrics.json"))


def test_the_video_can_be_named_and_images_are_paired_by_file_name(data, tmp_path):
    images, out = tmp_path / "images", run_detect(data, tmp_path / "out")
    expected = evaluate(out, data / "clips")["map"]
    dataclasses.replace(DetectManifest.read(out), input=str(images)).write(out)
    with pytest.raises(InputError, match="--video"):
        evaluate(out, data / "clips")
    assert evaluate(out, data / "clips", video="clip0")["map"] == expected

    document = coco_document(scene_labels(12))
    for image in document["images"]:
        image["frame_id"] = 100 + 10 * image["frame_id"]
        image["file_name"] = f"a/{image['frame_id']}.png"
    names = [f"{image['frame_id']}.png" for image in document["images"]]
    np.savez(tmp_path / "named.npz", **detector_arrays(12), file_name=names)
    detect([tmp_path / "named.npz"], None, tmp_path / "named", method="vanilla")
    labels = write_labels(tmp_path / "l.json", document)
    assert evaluate(tmp_path / "named", labels)["map"] == expected
