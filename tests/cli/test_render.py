import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trust_jax
from tests.fakes import contents, recording_arrays, squares, write_video
from trust_jax.data.drawing import class_colour, colour_of
from trust_jax.data.video.write import VideoWriter

RELEASED = Path(__file__).parent / "version_0_1_0"


def images(path):
    return np.array([image for _, image in trust_jax.read_video(path)], int)


def is_drawn(pixels, colour):
    return np.abs(pixels - colour).max(axis=-1).min() < 45


def test_a_run_is_drawn_as_detect_drew_it_from_anywhere_and_without_jax(detect, video, tmp_path):
    detect(inputs=[video.name])
    Path("elsewhere").mkdir()
    command = [sys.executable, "-X", "importtime", "-m", "trust_jax", "render", "../out"]
    done = subprocess.run([*command, "--out=a/b.mp4"], cwd="elsewhere", capture_output=True)
    assert done.returncode == 0 and b" jax\n" not in done.stderr and b" cv2\n" in done.stderr
    np.testing.assert_allclose(images("elsewhere/a/b.mp4"), images("out/annotated.mp4"), atol=8)


def test_thresholds_hide_boxes_and_show_those_without_a_track(detect):
    """The green square is too weak to have been shown."""
    detect("--class_thresholds=red:0.8")
    for flags, red, green in [
        ({}, True, False),
        ({"threshold": 0.05, "trails": True}, True, True),
        ({"threshold": 1}, False, False),
        ({"threshold": 1, "class_thresholds": {"GRÜN": 0.05}}, False, True),
    ]:
        assert trust_jax.render("out", "r.mp4", overwrite=True, **flags) == 12
        image = images("r.mp4")[2]
        assert is_drawn(image[18:28, 14:40], colour_of(0, 0)) == red
        assert is_drawn(image[68:78, 10:40], colour_of(-1, 1)) == green


def test_a_comparison_has_the_detector_on_the_left(cli, detect):
    """The detector misses the box in frame 6, and skips frame 9."""
    scores, observed = np.full((12, 1), 0.99), np.arange(12) != 9
    scores[6] = 0
    arrays = recording_arrays(12, 1, scores=scores, observed=observed)
    arrays["boxes"][:], arrays["class_probs"][:] = (60, 60, 90, 110), (1, 0, 0)
    np.savez("r.npz", **arrays)
    detect("--offline", inputs=["r.npz"])
    assert "--video" in cli("render", "out", "--out=c.mp4")[1]
    write_video(Path("black.mp4"), np.zeros((12, 120, 160, 3), np.uint8))
    assert cli("render", "out", "--out=c.mp4", "--video=black.mp4", "--compare")[0] == 0
    sides = np.split(images("c.mp4"), 2, axis=2)
    left, right = ([is_drawn(x[80:90, 58:64], class_colour(0)) for x in side] for side in sides)
    assert left == [frame != 6 for frame in range(12)] and all(right)
    is_shaded = [x[90, 75].max() > 25 for x in sides[1]]
    assert is_shaded == [frame == 6 for frame in range(12)]


def test_only_its_own_file_is_replaced_and_only_by_a_whole_video(cli, detect, video, monkeypatch):
    detect()
    assert cli("render", "out", "--out=own.mp4")[0] == 0
    write_video(Path("short.mp4"), squares(11))
    Path("notes.mp4").write_text("mine")
    Path("link.mp4").symlink_to("nowhere.mp4")
    before = contents(Path())
    for flags, message in {
        ("--out=own.mp4",): "--overwrite",
        ("--out=own.mp4", "--video=own.mp4", "--overwrite"): "is the footage",
        (f"--out={video}", "--overwrite"): "is the footage",
        ("--out=short.mp4", "--overwrite"): "not written by render",
        ("--out=notes.mp4", "--overwrite"): "not written by render",
        ("--out=link.mp4", "--overwrite"): "not written by render",
        ("--out=out/annotated.mp4", "--overwrite"): "not written by render",
        ("--out=new/a.avi",): "must end in .mp4",
        ("--out=new/a.mp4", "--video=short.mp4"): "has 11 frames, but out has 12",
        ("--out=new/a.mp4", "--video=notes.mp4"): "cannot be read",
        ("--out=new/a.mp4", "--class_thresholds=dog:0.1"): "dog",
    }.items():
        status, error = cli("render", "out", *flags)
        assert status == 1 and message in error and len(error.splitlines()) == 1, error

    write = VideoWriter.write

    def write_until_full(self, time, image):
        if time > 0.5:
            raise OSError(28, "No space left on device")
        write(self, time, image)

    monkeypatch.setattr(VideoWriter, "write", write_until_full)
    assert "No space left" in cli("render", "out", "--out=own.mp4", "--overwrite")[1]
    assert contents(Path()) == before and not Path("new").exists()


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_run_of_the_first_release_is_drawn_but_not_compared(cli, detect, is_resumed):
    shutil.copytree(RELEASED / "out", "out")
    if is_resumed:
        detect("--resume", inputs=[RELEASED / "recording.npz"])
    width, height = np.load(RELEASED / "recording.npz")["image_size"].reshape(-1, 2)[0].astype(int)
    write_video(Path("black.mp4"), np.zeros((12, height, width, 3), np.uint8))
    command = "render", "out", "--video=black.mp4", "--out=r.mp4"
    assert "leave out --compare" in cli(*command, "--compare")[1]
    assert cli(*command)[0] == 0
    assert len(images("r.mp4")) == (12 if is_resumed else 5) and images("r.mp4")[-1].max() > 200


def test_passes_on_other_views_are_noted_and_not_measured(detect):
    detect()
    notes = map(json.loads, Path("out/frames.jsonl").read_text().splitlines())
    plain = sum(note["observed"] and "other_view" not in note for note in notes)
    assert 6 <= json.loads(Path("out/summary.json").read_text())["changes"]["frames"] == plain < 12
