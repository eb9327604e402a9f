import dataclasses

import numpy as np
import pytest
import trackeval

from experiments.clips import read_labels
from tests.evaluation.scenes import finish, motchallenge, perfect, scene_labels, start_python
from trust_jax.data.formats.detections import xywh
from trust_jax.data.labels.table import Annotation, Role
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.tracking import count_shown, count_tracks, pooled_tracking
from trust_jax.runs.results import BoxTable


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


def crowd(seed, names):
    """Returns 20 frames of 24 overlapping objects, and tracks of them that jitter and swap."""
    rng = np.random.default_rng(seed)
    frame, track = np.divmod(np.arange(480), 24)
    corner = rng.uniform(0, 40, (24, 2))[track] + frame[:, None]
    truth = np.hstack([corner, corner + rng.uniform(18, 50, (24, 2))[track]])
    box, label = truth + rng.normal(0, 3, truth.shape), track % len(names)
    found = BoxTable(names, 20, frame, box, np.ones(480), label, (track + frame // 8) % 24)
    return rng, frame, track, truth, found.select(rng.random(480) < 0.8)


def write_table(path, delimiter, *columns):
    path.parent.mkdir(parents=True)
    table = np.column_stack([np.asarray(column).astype(str) for column in columns])
    np.savetxt(path, table, "%s", delimiter)
    return path


def trackeval_figures(data):
    clear = trackeval.metrics.CLEAR().eval_sequence(data)
    assert clear["IDSW"] > 0
    hota = trackeval.metrics.HOTA().eval_sequence(data)["HOTA"].mean()
    return 100 * hota, 100 * trackeval.metrics.Identity().eval_sequence(data)["IDF1"], clear["IDSW"]


@pytest.mark.parametrize("seed", range(3))
def test_equals_trackeval_reading_the_same_motchallenge_files(tmp_path, seed):
    rng, frame, track, truth, found = crowd(seed, ("pedestrian",))
    kind = rng.choice([1, 1, 1, 1, 2, 3, 6, 7, 8, 9, 12], 24)[track]
    confidence = (kind == 1) * (rng.random(480) < 0.8).astype(int)
    columns = frame + 1, track + 1, xywh(truth + 1), confidence, kind, frame * 0 + 1
    labels = read_labels(write_table(tmp_path / "truth/seq/gt/gt.txt", ",", *columns))
    columns = found.frame + 1, found.track_id, xywh(found.box + 1), found.score
    write_table(tmp_path / "runs/ours/data/seq.txt", ",", *columns)
    expected = trackeval_figures(motchallenge(tmp_path, 20))
    assert tracking(labels, found)[:3] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_equals_trackeval_reading_the_same_kitti_files(tmp_path, seed):
    def kitti(path, frame, track, kind, levels, box):
        unused = np.zeros((len(frame), 7))
        return write_table(tmp_path / path, " ", frame, track, kind, levels, frame, box, unused)

    rng, frame, track, truth, found = crowd(seed, ("car", "pedestrian"))
    kinds = np.array(["Car", "Pedestrian"] * 9 + ["Van", "Person", "Misc", "Truck", "DontCare"] * 2)
    levels = rng.choice(4, (480, 2), p=[0.7, 0.1, 0.1, 0.1])
    columns = frame, np.where(track == 22, -1, track), kinds[track], levels, truth
    labels = read_labels(kitti("truth/label_02/0.txt", *(c[frame < 18] for c in columns)))
    (tmp_path / "truth/evaluate_tracking.seqmap.training").write_text("0 empty 0 20\n")
    columns = found.frame, found.track_id, kinds[found.label], found.box[:, :2] * 0, found.box
    kitti("runs/ours/data/0.txt", *columns)
    folders = {"GT_FOLDER": str(tmp_path / "truth"), "TRACKERS_FOLDER": str(tmp_path / "runs")}
    dataset = trackeval.datasets.Kitti2DBox(folders)
    for name in found.class_names:
        data = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("ours", "0"), name)
        assert tracking(labels, found).per_class[name] == pytest.approx(trackeval_figures(data))


def test_what_is_shown_is_counted():
    """Car 0 changes its id halfway, car 2 is too weak, and a third track follows nothing."""
    labels = scene_labels(6)
    false_box = Annotation("", 0, "car", (300, 10, 320, 30), 9, Role.OBJECT)
    found = perfect(scene_labels(6, extra=[false_box]))
    track_id = np.where((found.track_id == 0) & (found.frame > 2), 50, found.track_id)
    found = dataclasses.replace(found, track_id=track_id, score=1 - 0.6 * (track_id == 2))
    counts = count_shown(Alignment(labels, found.class_names, 6), found, 0.5)
    assert counts == {"car": (7, 12, 6, 3, 2, 2, 1), "person": (12, 12, 12, 2, 2, 2, 2)}


def test_evaluation_needs_no_opencv_and_no_network_code():
    modules = "import sys, trust_jax.jobs.evaluate, trust_jax.jobs.tune; print(*sys.modules)"
    (loaded,) = finish(start_python("-c", modules))
    assert "trackeval" in loaded.split()
    assert not {"cv2", "flax", "torch", "transformers"} & set(loaded.split())
