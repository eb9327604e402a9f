import io
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest

from tests.fakes import recording_arrays
from trust_jax import GRADED, MODERATE, SATURATING, InputError, Recording, load_recording
from trust_jax.data.recording import read as recording_module


@pytest.fixture
def save(tmp_path):
    def save(writer=np.savez, **changes):
        writer(tmp_path / "r.npz", **recording_arrays(**changes))
        return tmp_path / "r.npz"

    return save


def joined(recording, length=2, start=0):
    chunks = list(recording[start:].chunks(length))
    return jax.tree.map(lambda *fields: np.concatenate(fields), *chunks)


@pytest.mark.parametrize("in_memory_bytes", [0, 2**25])
@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_chunks_give_the_arrays_however_they_were_stored(
    save, monkeypatch, writer, in_memory_bytes
):
    monkeypatch.setattr(recording_module, "_IN_MEMORY_BYTES", in_memory_bytes)
    arrays = recording_arrays()
    boxes, scores = np.asfortranarray(arrays["boxes"]), arrays["scores"].astype(">f8")
    recording = load_recording(save(writer, boxes=boxes, scores=scores, other=np.ones(2)))
    frames = joined(recording, start=1)
    for name in "boxes", "scores", "class_probs", "features":
        expected = arrays[name][1:].astype(np.float32)
        np.testing.assert_array_equal(getattr(frames, name), expected, strict=True)
    np.testing.assert_allclose(frames.time, [0.1, 0.2, 0.3, 0.4])
    np.testing.assert_array_equal(frames.class_embeddings, [np.eye(3, 4)] * 4)
    assert frames.observed.all() and frames.image_size.tolist() == [[160, 120]] * 4
    for part in slice(3), slice(1, None, 2), slice(None, None, 3), slice(2, -1):
        assert [frame.time for frame in recording[part]] == pytest.approx(recording.times[part])
        np.testing.assert_allclose(joined(recording[part]).boxes, boxes[part], rtol=1e-6)
    np.testing.assert_allclose(recording[1:][-2].boxes, boxes[3], rtol=1e-6)
    with pytest.raises(IndexError):
        recording[5]


def test_integers_byte_names_and_no_features_are_accepted(save):
    path = save(
        boxes=np.ones((5, 3, 4), int),
        class_probs=np.tile(np.eye(3, dtype=bool), (5, 1, 1)),
        class_names=[b"a", b"b", "é".encode()],
        features=None,
        fps=[30],
        observed=[1, 0, 1, 1, 1],
    )
    recording = load_recording(path)
    frames = joined(recording)
    assert recording.spec.class_names == ("a", "b", "é") and recording.fps == 30
    assert frames.features.shape == (5, 3, 0) and frames.class_embeddings.shape == (5, 3, 0)
    assert frames.boxes.dtype == frames.class_probs.dtype == np.float32
    assert frames.observed.tolist() == [True, False, True, True, True]


def test_wall_clock_times_stay_exact_and_still_differ_in_float32(save):
    times = 1.7e9 + np.arange(5) / 30
    recording = load_recording(save(time=times))
    np.testing.assert_array_equal(recording.times, times)
    np.testing.assert_allclose(joined(recording).time, np.arange(5) / 30, atol=1e-6)


@pytest.mark.parametrize(
    ("best", "scale"),
    [
        ([0.9] * 5, SATURATING),
        ([0, 0, 0, 0, 0.95], SATURATING),
        ([0.2, 0.3, 0.4, 0.95, 0.99], SATURATING),
        ([0.5, 0.6, 0.6, 0.7, 0.99], MODERATE),
        ([np.nan, np.inf, np.inf, 0.5, 0.5], MODERATE),
        ([0.3, 0.5, 0.6, 0.85, 0.9], GRADED),
        ([0.3, 0.5, 0.6, 0.92, 0.94], GRADED),
        ([0] * 5, MODERATE),
    ],
)
def test_the_score_scale_follows_the_scores(save, best, scale):
    path = save(scores=np.float32(best)[:, None] * np.float32([0.1, 1, 0.5]))
    assert load_recording(path).spec.score_scale == scale
    for override in MODERATE, SATURATING:
        assert load_recording(path, score_scale=override).spec.score_scale == override


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": None, "fps": None}, "lacks boxes, fps"),
        ({"scores": np.ones((5, 4))}, r"scores has shape \[5, 4\]; expected \[5, 3\]"),
        ({"class_names": ["a", "b"]}, "class_probs has shape"),
        ({"class_names": ["a", "b", "a"]}, "'a' more than once"),
        ({"class_names": [1, 2, 3]}, "must hold text"),
        ({"class_names": np.array(["a", "b", "c"], object)}, "pickled"),
        ({"scores": np.full((5, 3), 87.0)}, "between 0 and 1, but one is 87"),
        ({"class_probs": np.full((5, 3, 3), -2.0)}, "class_probs must lie between"),
        ({"class_embeddings": np.full((3, 4), [[0], [np.nan], [0]])}, "'grün' is not finite"),
        ({"time": [0, 1, 2, 1, 4]}, "at frame 3"),
        ({"time": [0, np.nan, 2, 3, 4]}, "at frame 1"),
        ({"fps": 0}, "fps must be positive"),
        ({"image_size": (np.nan, 3)}, "image_size must be positive"),
        ({"version": 2}, "version 2.*upgrade"),
    ],
)
def test_a_malformed_recording_is_refused_with_its_cause(save, changes, message):
    with pytest.raises(InputError, match=rf"r\.npz.*{message}"):
        load_recording(save(**changes))


def test_any_damage_is_an_input_error(save):
    path = save(np.savez_compressed)
    data, rng = path.read_bytes(), np.random.default_rng(0)
    expected = joined(load_recording(path))
    for position in rng.integers(len(data), size=150):
        path.write_bytes(data[:position])
        with pytest.raises(InputError):
            load_recording(path)
        path.write_bytes(data[:position] + bytes([data[position] ^ 0x55]) + data[position + 1 :])
        try:
            found = joined(load_recording(path))
        except InputError:
            continue
        np.testing.assert_array_equal(found.boxes, expected.boxes)


def test_a_small_file_that_claims_a_huge_array_is_refused(save):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 900, 4)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path := save(boxes=None), "a") as archive:
        archive.writestr("boxes.npy", header.getvalue())
    with pytest.raises(InputError, match="claims shape"):
        load_recording(path)


def test_limits_hold_for_arrays_that_take_no_space():
    empty = {name: np.zeros((10**9, 0, *tail)) for name, tail in (("boxes", [4]), ("scores", []))}
    arrays = recording_arrays(**empty, class_probs=np.zeros((10**9, 0, 3)), features=None)
    with pytest.raises(InputError, match="1,000,000,000 frames; the limit is"):
        Recording.from_arrays(**arrays)


def test_a_long_recording_stays_on_disk(save):
    features = np.zeros((400, 200, 256), np.float16)
    path = save(frames=400, queries=200, features=features, class_embeddings=None)
    tracemalloc.start()
    count = sum(len(chunk.time) for chunk in load_recording(path).chunks(4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400 and peak < features.nbytes / 4


def test_a_detection_file_loads_as_a_recording(tmp_path):
    (path := tmp_path / "det.txt").write_text("1,-1,10,20,30,40,0.5\n3,-1,11,20,30,40,0.6\n")
    recording = load_recording(path, fps=5, classes=["dog"], score_scale=SATURATING)
    assert recording.spec.class_names == ("dog",) and recording.spec.score_scale == SATURATING
    np.testing.assert_allclose(recording.times, [0, 0.2, 0.4])
    np.testing.assert_allclose(joined(recording).scores, [[0.5], [0], [0.6]])
