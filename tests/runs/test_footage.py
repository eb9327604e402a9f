import dataclasses
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.fakes import squares, write_video
from trust_jax import InputError
from trust_jax.data.inputs import Fingerprint
from trust_jax.data.video.matching import open_matching
from trust_jax.runs.footage import open_footage
from trust_jax.runs.manifest import DetectManifest

OUT = Path("project/out")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run that was started in project/, seen from the folder above."""
    monkeypatch.chdir(tmp_path)
    video = write_video(Path("project/clips/a.mp4"), squares(6))
    OUT.mkdir()
    (OUT / "frames.jsonl").write_text('{"size": [160, 120]}\n' * 6)
    return DetectManifest(
        input="clips/a.mp4",
        input_fingerprint=Fingerprint.of(video).up_to(6),
        working_directory=str(tmp_path / "project"),
        classes=["a"],
        threshold=0.5,
        frames=6,
        fps=10,
        complete=True,
    )


def test_the_footage_is_found_after_the_run_or_the_whole_project_has_moved(run):
    write_video(Path("clips/a.mp4"), squares(6)[::-1])  # A namesake.
    shutil.copytree(OUT, "alone")
    assert open_footage(Path("alone"), run)[0].samefile("project/clips/a.mp4")
    Path("project").rename("moved")
    path, video = open_footage(Path("moved/out"), run)
    assert path.samefile("moved/clips/a.mp4")
    np.testing.assert_allclose([image for _, image in video.frames], squares(6), atol=30)
    with pytest.raises(InputError, match=r"has changed since.*--video"):
        open_footage(Path("alone"), run)
    Path("clips/a.mp4").unlink()
    with pytest.raises(InputError, match=r"cannot be found.*--video"):
        open_footage(Path("alone"), run)


def test_a_replay_needs_its_video(run):
    replay = dataclasses.replace(run, input="a.npz")
    with pytest.raises(InputError, match=r"no images.*--video"):
        open_footage(OUT, replay)
    replay = dataclasses.replace(replay, video=run.input, video_fingerprint=run.input_fingerprint)
    assert open_footage(OUT, replay)[0].name == "a.mp4"


def test_the_times_are_those_of_the_run(run):
    _, video = open_footage(OUT, dataclasses.replace(run, fps=2))
    assert [time for time, _ in video.frames] == [0, 0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_another_video_must_have_the_size_and_the_length(run, suffix):
    def given(images, **changes):
        video = write_video(Path(f"other{suffix}"), images)
        return list(open_footage(OUT, dataclasses.replace(run, **changes), video)[1].frames)

    assert len(given(squares(6))) == 6
    for changes in {"max_frames": 6}, {"complete": False}, {"input": "det.txt"}:
        assert len(given(squares(9), **changes)) == 6
    for images, message in [
        (squares(5), "has 5 frames, but project/out has 6"),
        (squares(7), "has 7 frames"),
        (squares(6, width=200), "is 200x120, but project/out is 160x120"),
    ]:
        with pytest.raises(InputError, match=message):
            given(images)


def test_a_truncated_video_a_short_folder_and_a_stream_are_refused_at_once(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (6, 32, 32, 3), np.uint8)
    video = write_video(tmp_path / "v.mp4", noise, options={"movflags": "faststart"})
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    PIL.Image.fromarray(noise[0]).save(tmp_path / "0.png")
    for given, message in {video: "has . frames", tmp_path: "has 1 fr", "-": "a stream"}.items():
        with pytest.raises(InputError, match=message):
            open_matching(given, "r.npz", 6, (32, 32))
