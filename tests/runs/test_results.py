import numpy as np
import pytest

from tests.fakes import read_lines
from tests.runs.writing import write_run
from trust_jax import Detections, InputError
from trust_jax.data import growing_array
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.results import BOX, BoxTable, frame_boxes

NAMES = ['say "car"\n', "b"]


def write(folder, threshold, frames, committed):
    rng = np.random.default_rng(0)
    rows = np.arange(300)
    labels, scores = (rows < 50).astype(int), rng.permutation(300).astype(np.float32) / 300
    detections = Detections(rng.random((300, 4)), scores, labels, None, rows - 1, rows, rows != 7)
    steps = [(frame / 10, detections, scores) for frame in range(frames)]
    write_run(folder, steps, committed, classes=NAMES, threshold=threshold)
    return detections


@pytest.mark.parametrize("threshold", [0, 0.9])
def test_the_shown_boxes_and_the_best_hundred_of_each_class_are_kept(tmp_path, threshold):
    given = write(tmp_path, threshold, 1, 1)
    results = BoxTable.from_folder(tmp_path)
    for label in 0, 1:
        ranked = np.sort(given.scores[given.valid & (given.labels == label)])[::-1]
        expected = ranked[:100] if threshold else ranked
        np.testing.assert_array_equal(results.score[results.label == label], expected)
    np.testing.assert_allclose(results.box, given.boxes[results.track_id + 1], rtol=1e-6)
    shown = read_lines(tmp_path)[0]["detections"]
    assert len(shown) == (given.valid & (given.scores >= threshold)).sum()
    assert {box["label"] for box in shown} == set(NAMES)


def test_frames_after_the_last_checkpoint_are_not_read(tmp_path):
    write(tmp_path, 0.5, 3, 2)
    assert set(BoxTable.from_folder(tmp_path).frame) == {0, 1}
    assert set(np.load(tmp_path / "boxes.npy")["frame"]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"version": 3}', "version 3"),
        ("run.json", '{"version": 1}', "damaged"),
        ("run.json", '{"version": 1, "classes": ["a"], "threshold": 0, "frames": 1}', "lacks"),
        ("run.json", '{"version": 1, "classes": ["a", 1], "threshold": 0, "frames": 1}', "classes"),
        ("run.json", "{", "not valid JSON"),
        ("boxes.npy", "", "damaged"),
    ],
)
def test_damaged_results_are_refused(tmp_path, name, content, message):
    write(tmp_path, 0.5, 1, 1)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        BoxTable.from_folder(tmp_path)


@pytest.mark.parametrize("block", [1, 3, 100])
def test_frames_are_read_whole_across_blocks(tmp_path, monkeypatch, block):
    monkeypatch.setattr(growing_array, "_BLOCK_BYTES", block * BOX.itemsize)
    boxes = np.zeros(9, BOX)
    boxes["frame"] = 1, 1, 1, 1, 2, 5, 5, 8, 8
    np.save(tmp_path / "boxes.npy", boxes)
    run = DetectManifest(classes=NAMES, threshold=0, frames=8)
    frames = [found["frame"].tolist() for found in frame_boxes(tmp_path, run)]
    assert frames == [[], [1] * 4, [2], [], [], [5, 5], [], []]
