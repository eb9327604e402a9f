import json

import numpy as np
import pytest

from trust_jax.data.recording.read import load_recording
from trust_jax.errors import InputError

DET = "3,-1,11,21,30,40,0.5,-1,-1,-1\n1,-1,1,1,5,5,0.9,-1,-1,-1\n3,-1,2,2,5,5,0.75,-1,-1,-1\n"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def results(*pairs):
    box = {"bbox": [10, 20, 30, 40], "score": 0.5}
    return [{"image_id": image, "category_id": category, **box} for image, category in pairs]


def frames_of(recording):
    return next(recording.chunks(len(recording)))


def test_det_txt_keeps_empty_frames_and_counts_from_0(tmp_path, caplog):
    recording = load_recording(write(tmp_path / "det.txt", DET))
    frames = frames_of(recording)
    np.testing.assert_allclose(frames.scores, [[0.9, 0], [0, 0], [0.5, 0.75]])
    assert frames.boxes[2, 0].tolist() == [10, 20, 40, 60]
    assert (recording.spec.class_names, recording.spec.feature_dim) == (("pedestrian",), 0)
    assert not recording.has_image_size
    assert "no frame rate" in caplog.text


def test_seqinfo_describes_the_video_unless_overridden(tmp_path):
    info = "[Sequence]\nframeRate=14\nseqLength=5\nimWidth=640\nimHeight=480\n"
    write(tmp_path / "seqinfo.ini", info)
    path = write(tmp_path / "det/det.txt", DET)
    recording = load_recording(path)
    assert (len(recording), recording.fps, *recording.image_sizes[0]) == (5, 14, 640, 480)
    assert recording.has_image_size
    recording = load_recording(path, classes=["person"], fps=7, image_size=(9, 8))
    assert (*recording.spec.class_names, recording.fps, *recording.image_sizes[0]) == (
        "person",
        7,
        9,
        8,
    )
    write(tmp_path / "seqinfo.ini", "frameRate=14")
    with pytest.raises(InputError, match="seqinfo"):
        load_recording(path)


def test_unbounded_scores_keep_their_order(tmp_path):
    path = write(tmp_path / "det.txt", DET.replace("0.5", "-0.4").replace("0.9", "80"))
    scores = frames_of(load_recording(path)).scores
    assert 0 < scores[2, 0] < scores[2, 1] < scores[0, 0] <= 1


@pytest.mark.parametrize(
    ("ids", "classes", "expected"),
    [((3, 1), None, "31"), ((3, 1), "ab", "ba"), ((3, 1), "abc", "ca"), ((2, 0), "abc", "ca")],
)
def test_coco_results_on_their_own(tmp_path, ids, classes, expected):
    path = write(tmp_path / "r.json", results(*enumerate(ids)))
    recording = load_recording(path, classes=classes and list(classes))
    labels = frames_of(recording).class_probs[:, 0].argmax(axis=-1)
    assert [recording.spec.class_names[label] for label in labels] == list(expected)


@pytest.mark.parametrize(
    ("lowest", "given", "taken"), [(0, None, 0), (1, None, 1), (1, 0, 0), (7, 5, 5)]
)
def test_coco_results_keep_the_id_that_was_taken_for_frame_0(tmp_path, lowest, given, taken):
    path = write(tmp_path / "r.json", results((lowest, 1)))
    recording = load_recording(path, first_frame=given)
    assert recording.first_image_id == taken
    assert frames_of(recording).scores[:, 0].tolist() == [0] * (lowest - taken) + [0.5]


def test_a_det_txt_that_counts_from_0_must_say_so(tmp_path):
    path = write(tmp_path / "det.txt", "0,-1,1,1,5,5,0.25\n2,-1,1,1,5,5,0.5")
    with pytest.raises(InputError, match=r"line 1.*--first_frame=0"):
        load_recording(path)
    scores = frames_of(load_recording(path, first_frame=0)).scores
    assert scores[:, 0].tolist() == [0.25, 0, 0.5]


def test_seqinfo_as_typed_by_hand_bounds_the_frames(tmp_path):
    info = '[sequence]\nframeRate = 12,5 ; Hz\n  seqlength={}\nimWidth="640"\nimHeight=480\n'
    path = write(tmp_path / "det.txt", DET)
    write(tmp_path / "seqinfo.ini", info.format(3))
    assert load_recording(path).fps == 12.5
    for length, message in (2, "line 1: frame 3, but"), ("1,050", "seqLength must be a whole"):
        write(tmp_path / "seqinfo.ini", info.format(length))
        with pytest.raises(InputError, match=message):
            load_recording(path)


def test_coco_results_take_frames_and_names_from_their_labels(tmp_path):
    images = [{"id": 90 - n, "frame_id": n, "width": 64, "height": 48} for n in range(3)]
    images[1]["file_name"] = "clip\\b.jpg"
    document = {"info": {"fps": 5}, "images": images, "categories": [{"id": 3, "name": "car"}]}
    labels = write(tmp_path / "labels.json", document)
    recording = load_recording(write(tmp_path / "r.json", results((89, 3), (89, 8))), labels=labels)
    assert (recording.spec.class_names, recording.fps) == (("car", "8"), 5)
    assert frames_of(recording).scores.sum(axis=1).tolist() == [0, 1, 0]
    assert (recording.frame_names, recording.first_image_id) == (("", "b.jpg", ""), None)
    with pytest.raises(InputError, match="image_id 4 is not defined"):
        load_recording(write(tmp_path / "r.json", results((4, 3))), labels=labels)


@pytest.mark.parametrize(
    ("content", "classes", "message"),
    [
        ("", None, "no detections"),
        ([], None, "no detections"),
        (DET, ["a", "b"], "one class"),
        ("1,-1,1,1,5,5", None, "line 1: found 6 columns"),
        ("1e15,-1,1,1,5,5,1", None, "over 10,000,000"),
        ("9000000,-1,1,1,5,5,1\n" * 20, None, "too large"),
        ({"images": []}, None, "not a COCO results file"),
        ([{"image_id": 1, "category_id": 1}], None, "'score' is missing"),
        (results((1, 7)), ["a", "b"], r"category ids \[7\]"),
        (results((0, 1), (0, 2)), ["a", "b", "c"], r"category ids \[1, 2\]"),
        (results(("frame_1", 1)), None, "needs --coco_labels"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, classes, message):
    with pytest.raises(InputError, match=message):
        load_recording(write(tmp_path / "det.txt", content), classes=classes)


def test_a_real_det_txt_loses_no_box(shared):
    path = shared / "mot15/TUD-Campus/det/det.txt"
    table = np.loadtxt(path, delimiter=",")
    frames = frames_of(load_recording(path))
    np.testing.assert_allclose(frames.scores[frames.scores > 0], table[:, 6], rtol=1e-6)
    np.testing.assert_allclose(frames.boxes[frames.scores > 0, :2], table[:, 2:4] - 1, atol=1e-4)


def test_coco_labels_give_each_image_its_own_size_and_a_repeated_class_once(tmp_path):
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 80 * n, "height": 60 * n} for n in (1, 2)]
    categories = [{"id": 0, "name": "car"}, {"id": 1, "name": "car"}]  # As Roboflow lists them.
    labels = write(tmp_path / "labels.json", {"images": images, "categories": categories})
    recording = load_recording(write(tmp_path / "r.json", results((2, 1))), labels=labels)
    assert recording.image_sizes.tolist() == [[80, 60], [160, 120]]
    assert recording.spec.class_names == ("car",)


@pytest.mark.parametrize("kinds", [(1, 4), ("car", "bus")])
def test_a_det_txt_of_several_classes_is_not_taken_for_pedestrians(tmp_path, kinds):
    path = write(tmp_path / "det.txt", "".join(f"1,-1,1,1,5,5,0.9,{k},-1,-1\n" for k in kinds))
    with pytest.raises(InputError, match="2 classes in column 8"):
        load_recording(path)
    assert load_recording(path, classes=["object"]).spec.class_names == ("object",)
