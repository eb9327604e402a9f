import json
import os

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scalabel.label.io import load as load_scalabel
from scalabel.label.transforms import box2d_to_bbox
from trackers import load_mot_file

from tests.evaluation.scenes import coco_document, motchallenge, scene_labels, write_clips
from tests.fakes import read_lines
from trust_jax import InputError, load_recording
from trust_jax.evaluation.export import Options, export
from trust_jax.jobs import evaluate as runs
from trust_jax.jobs.detect import detect
from trust_jax.options import EvaluateOptions
from trust_jax.runs.results import BoxTable


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Two runs, clip0.clear and clip1.clear, with their labels in ../clips."""
    data = write_clips(tmp_path_factory.mktemp("data"), (12, 9))
    flags = {"method": "tracking", "class_thresholds": {"person": 0.85}}
    detect(sorted((data / "recordings").iterdir()), None, data / "out", **flags)
    return data / "out"


def saved(path, document):
    path.write_text(json.dumps(document))
    return path


def shown_boxes(folder):
    """Returns (frame, track, label, left, top, width, height, score) from detections.jsonl."""
    return [
        (line["frame"], box["track_id"], box["label"], x0, y0, x1 - x0, y1 - y0, box["score"])
        for line in read_lines(folder)
        for box in line["detections"]
        for x0, y0, x1, y1 in [box["box"]]
    ]


def assert_same_boxes(found, expected):
    assert [row[:3] for row in found] == [row[:3] for row in expected] != []
    np.testing.assert_allclose(
        *([row[3:] for row in rows] for rows in (found, expected)), atol=0.02
    )


def test_pycocotools_scores_the_export_as_evaluate_does(out, tmp_path):
    """One label file for both videos, with its own ids, another name and a frame left out."""
    document = {"images": [], "annotations": [], "videos": []}
    for video, frames in enumerate((12, 9)):
        part = coco_document(scene_labels(frames, video), 1 + 10_000 * video)
        ids = {image["id"]: 900_000 + 7 * image["id"] for image in part["images"]}
        del ids[part["images"].pop(3)["id"]]
        document["videos"].append({"id": video, "name": f"clip{video}"})
        document["images"] += [i | {"id": ids[i["id"]], "video_id": video} for i in part["images"]]
        document["annotations"] += [
            box | {"image_id": ids[box["image_id"]], "category_id": 40 - box["category_id"]}
            for box in part["annotations"]
            if box["image_id"] in ids
        ]
    document["categories"] = [c | {"id": 40 - c["id"]} for c in reversed(part["categories"])]
    next(c for c in document["categories"] if c["name"] == "person")["name"] = "pedestrian"
    labels, renames = saved(tmp_path / "labels.json", document), {"person": "pedestrian"}

    export(out, tmp_path / "found.json", "coco", Options(class_map=renames, labels=labels))
    truth = COCO(labels)
    evaluation = COCOeval(truth, truth.loadRes(str(tmp_path / "found.json")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    report = runs.evaluate(out, EvaluateOptions(labels=labels, class_map=renames))
    assert 100 * evaluation.stats[:2] == pytest.approx([report["map"], report["map50"]], abs=0.01)
    assert 0 < report["map"] < 100


def test_coco_results_without_labels_replay_as_they_were(out, tmp_path):
    found = BoxTable.from_folder(out / "clip0.clear")
    path = tmp_path / "found.json"
    assert export(out / "clip0.clear", path, "coco", Options()) == {path: len(found.box)}
    frames = next(load_recording(path, classes=found.class_names).chunks(12))
    rows = np.nonzero(frames.scores)
    np.testing.assert_array_equal(rows[0], found.frame)
    np.testing.assert_array_equal(frames.scores[rows], found.score)
    np.testing.assert_array_equal(frames.class_probs[rows].argmax(-1), found.label)
    np.testing.assert_allclose(frames.boxes[rows], found.box, atol=2e-3)


def test_trackers_reads_a_mot_file_for_each_run(out, tmp_path):
    labelled = export(out, tmp_path, "mot", Options(labels=out.parent / "clips"))
    assert [path.name for path in labelled] == ["clip0.txt", "clip1.txt"]
    assert len(export(out, tmp_path, "mot_classes", Options())) == 2
    names = BoxTable.from_folder(out / "clip1.clear").class_names
    found = [
        (frame - 1, track - 1, names[label - 1], left - 1, top - 1, width, height, score)
        for frame, rows in load_mot_file(tmp_path / "clip1.clear.txt").items()
        for track, label, (left, top, width, height), score in zip(
            rows.ids, rows.classes, rows.boxes, rows.confidences, strict=True
        )
    ]
    assert_same_boxes(
        found, [box for box in shown_boxes(out / "clip1.clear") if box[1] is not None]
    )


@pytest.mark.parametrize("first", [0, 1, 100])
def test_mot_frames_count_from_1_however_json_labels_number_them(out, tmp_path, first):
    run, document = out / "clip0.clear", coco_document(scene_labels(12, 0), 1)
    for image in document["images"]:
        image["frame_id"] += first
    chosen = Options(first_frame=first, labels=saved(tmp_path / "labels.json", document))
    export(run, tmp_path / "a.txt", "mot", chosen)
    tracked = {box[0] + 1 for box in shown_boxes(run) if box[1] is not None}
    assert set(load_mot_file(tmp_path / "a.txt")) == tracked != set()


def test_scalabel_loads_the_export_under_the_labels_own_frame_names(out, tmp_path):
    car = {"id": "1", "category": "Car", "box2d": {"x1": 0, "y1": 0, "x2": 9, "y2": 9}}
    frames = [
        {"name": f"front/{index}.jpg", "videoName": "v", "frameIndex": index, "labels": [car]}
        for index in range(95, 110)
    ]
    chosen = Options(first_frame=100, labels=saved(tmp_path / "det_2d.json", frames), boxes="shown")
    export(out / "clip0.clear", tmp_path / "found.json", "scalabel", chosen)
    loaded = load_scalabel(str(tmp_path / "found.json")).frames
    assert [(f.name, f.videoName, f.frameIndex) for f in loaded] == [
        (f["name"], "v", f["frameIndex"]) for f in frames[5:]
    ]
    found = [
        (
            frame.frameIndex - 100,
            int(box.id) if box.id.isdigit() else None,
            box.category,
            *box2d_to_bbox(box.box2d),
            box.score,
        )
        for frame in loaded
        for box in frame.labels
    ]
    shown = [box for box in shown_boxes(out / "clip0.clear") if box[2] == "car" and box[0] < 10]
    assert_same_boxes(found, [(*box[:2], "Car", *box[3:]) for box in shown])


def test_trackeval_accepts_a_mot_export_of_several_classes(out, tmp_path):
    path = tmp_path / "runs/ours/data/seq.txt"
    (count,) = export(out / "clip0.clear", path, "mot", Options()).values()
    (tmp_path / "truth/seq/gt").mkdir(parents=True)
    (tmp_path / "truth/seq/gt/gt.txt").write_text("1,1,1,1,5,5,1,1,1\n")
    assert motchallenge(tmp_path, 12)["num_tracker_dets"] == count > 0
    assert set(np.loadtxt(path, delimiter=",")[:, 8]) == {1}  # Datumaro: occluded if not above 0.


def test_in_a_folder_only_earlier_exports_are_replaced(out, tmp_path):
    first, second = export(out, tmp_path, "mot", Options())
    export(out, tmp_path, "mot", Options(overwrite=True))
    first.unlink()
    second.write_text(theirs := "1,1,10.5,20.5,30.5,40.5,0.9,-1,-1,-1\n")
    with pytest.raises(InputError, match="not an earlier export"):
        export(out, tmp_path, "mot", Options(overwrite=True))
    assert (first.exists(), second.read_text()) == (False, theirs)


def test_resized_labels_with_a_root_category_score_alike_in_pycocotools(out, tmp_path):
    run, document = out / "clip0.clear", coco_document(scene_labels(12))
    expected = runs.evaluate(run, EvaluateOptions(labels=saved(tmp_path / "a.json", document)))[
        "map"
    ]
    document["categories"].insert(0, {"id": 9, "name": "car"})
    for image in document["images"]:
        image |= {"width": 200, "height": 480}
    for box in document["annotations"]:
        box["bbox"] = np.multiply(box["bbox"], [0.5, 2, 0.5, 2]).tolist()
    labels = saved(tmp_path / "b.json", document)
    with pytest.raises(InputError, match=r"200x480.*400x240"):
        export(run, tmp_path / "found.json", "coco", Options(labels=labels))
    (tmp_path / "README.roboflow.txt").write_text("* Resize to 200x480 (Stretch)")
    export(run, tmp_path / "found.json", "coco", Options(labels=labels))
    truth = COCO(labels)
    evaluation = COCOeval(truth, truth.loadRes(str(tmp_path / "found.json")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    found = 100 * evaluation.stats[0], runs.evaluate(run, EvaluateOptions(labels=labels))["map"]
    assert found == pytest.approx((expected, expected), abs=0.01)


def test_nothing_is_mixed_up_or_overwritten(out, tmp_path):
    run, labels = out / "clip0.clear", out.parent / "clips/clip0/labels.json"
    mine = saved(tmp_path / "mine.json", "mine")
    os.mkfifo(pipe := out.with_name("pipe"))
    for folder, path, chosen, message in [
        (run, pipe, Options(overwrite=True), "a device or a pipe"),
        (out, tmp_path / "a.json", Options(), "share image ids"),
        (out, tmp_path / "a.json", Options(labels=out.parent / "clips"), "share image ids"),
        (run, mine, Options(), "exists"),
        (run, tmp_path, Options(), "is a folder"),
        (run, labels, Options(labels=labels, overwrite=True), "one of the inputs"),
        (run, labels, Options(labels=out.parent / "clips", overwrite=True), "one of the inputs"),
        (run, out.parent / "recordings/clip0.clear.npz", Options(overwrite=True), "the inputs"),
        (run, run / "run.json", Options(overwrite=True), "belongs to a run"),
        (tmp_path, tmp_path / "a.json", Options(), "holds no results"),
    ]:
        with pytest.raises(InputError, match=message):
            export(folder, path, "coco", chosen)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == '"mine"'
