import json
from pathlib import Path

import numpy as np
import pytest

from tests.fakes import raising, read_lines, squares, write_video
from tests.pixels.scenes import draw
from trust_jax import load_recording, read_video

SQUARES = "--model=squares"


def boxes(run):
    return np.load(Path(run, "boxes.npy"))


def calls(run):
    return json.loads(Path(run, "run.json").read_text())["detector_calls"]


def assert_same(run, other):
    ours, theirs = boxes(run), boxes(other)
    assert len(ours) > 10 and calls(run) == calls(other)
    for name in ours.dtype.names:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("every", [1, 3, "auto"])
def test_a_recording_with_views_replays_as_the_video_streams(cli, detect, detector, video, every):
    detect(f"--detect_every={every}")
    assert calls("out") == len(detector.times) and (every == "auto" or calls("out") == 12 / every)
    assert (
        cli("record", video, "--out=r.npz", SQUARES, "--views", f"--detect_every={every}")[0] == 0
    )
    detect(inputs=["r.npz"], out="replay")
    assert_same("out", "replay")
    assert "needs plain frames" in detect("--method=vanilla", inputs=["r.npz"], out="v", status=1)
    assert "only its mirrored" in detect("--detect_every=2", inputs=["r.npz"], out="v", status=1)


@pytest.mark.parametrize("flags", [("--detect_every=auto",), ("--offline",)])
def test_a_resumed_run_chooses_the_same_passes(detect, flags):
    detect(*flags, out="whole")
    detect(*flags, "--max_frames=5")
    detect(*flags, "--resume")
    assert_same("out", "whole")


def test_a_resumed_recording_chooses_the_same_views(cli, detector, video):
    record = "record", video, SQUARES, "--views"
    assert cli(*record, "--out=whole.npz")[0] == 0
    detector.before_frame = raising(KeyboardInterrupt, 0.5)
    assert cli(*record, "--out=r.npz")[0] == 130
    detector.before_frame = lambda time: None
    assert cli(*record, "--out=r.npz")[0] == 0
    whole, resumed = load_recording("whole.npz").rows, load_recording("r.npz").rows
    assert whole["detector_view"][6:].any() and whole["motion_flow"].any()
    for name in whole:
        np.testing.assert_array_equal(resumed[name], whole[name])


@pytest.mark.parametrize("flag", ["--method=vanilla", "--noexposure", "--noviews", "--nomotion"])
def test_some_runs_see_only_plain_frames(detect, detector, video, flag):
    seen, prepare = [], detector.prepare
    detector.prepare = lambda image, time: seen.append(image) or prepare(image, time)
    detect(flag)
    np.testing.assert_array_equal(seen, [image for _, image in read_video(video)])


@pytest.mark.parametrize("every", [3, "auto"])
def test_footage_gives_a_recording_its_motion_and_its_video(cli, detect, video, every):
    assert cli("record", video, "--out=r.npz", SQUARES, "--nomotion")[0] == 0
    detect(f"--detect_every={every}", "--noviews")
    flags = f"--detect_every={every}", f"--video={video}"
    detect(*flags, "--max_frames=5", inputs=["r.npz"], out="replay")
    detect(*flags, "--resume", inputs=["r.npz"], out="replay")
    assert_same("out", "replay")
    assert len(list(read_video("replay/annotated.mp4"))) == 12


def test_a_detection_file_takes_its_size_and_rate_from_the_footage(detect, video, caplog):
    Path("det.txt").write_text("".join(f"{n},-1,{8 + 2 * n},30,30,30,0.99\n" for n in range(1, 11)))
    detect(f"--video={video}", inputs=["det.txt"])
    assert [line["time"] for line in read_lines(Path("out"))] == [n / 10 for n in range(10)]
    assert next(read_video("out/annotated.mp4"))[1].shape == (120, 160, 3)
    assert "assuming" not in caplog.text

    Path("large.txt").write_text("1,-1,10,30,30,30,0.99\n2,-1,400,30,30,30,0.99\n")
    assert "lie outside" in detect(f"--video={video}", inputs=["large.txt"], out="other", status=1)


def test_footage_that_does_not_fit_is_refused_before_anything_is_written(cli, detect, video):
    assert cli("record", video, "--out=r.npz", SQUARES, "--nomotion")[0] == 0
    write_video(Path("short.mp4"), squares(11)), write_video(Path("wide.mp4"), squares(12, 200))
    for flag, inputs, cause in (
        ("--video=short.mp4", ["r.npz"], "has 11 frames"),
        ("--video=wide.mp4", ["r.npz"], "is 200x120"),
        ("--video=none.mp4", ["r.npz"], "does not exist"),
        ("--video=wide.mp4", [video], "footage of one recording"),
        ("--detect_every=auto", ["r.npz"], "needs pixels"),
    ):
        assert cause in detect(flag, inputs=inputs, status=1) and not Path("out").exists()


def test_a_misspelt_auto_is_explained(detect):
    assert "must be auto or" in detect("--detect_every=Auto", status=2)


def test_a_run_says_when_its_passes_are_too_sparse(detect, caplog):
    images = np.zeros((24, 120, 160, 3), np.uint8)
    for image, x in zip(images, np.random.default_rng(0).integers(140, size=24), strict=True):
        image[50:70, x : x + 20, 0] = 250
    detect("--detect_every=2")
    assert "sparse" not in caplog.text
    detect("--detect_every=2", inputs=[write_video(Path("jumps.mp4"), images)], out="jumps")
    assert caplog.text.count("too sparse") == 1


def test_a_cut_does_not_count_as_motion_that_the_passes_missed(detect, caplog):
    shots = [draw([(10, 40, 40, 80)], background=(index + 1) // 2) for index in range(12)]
    images = np.uint8(np.where(np.array(shots) > 140, 250, 0.75 * np.minimum(shots, 100)))
    detect("--detect_every=2", inputs=[write_video(Path("cuts.mp4"), images)])
    assert "sparse" not in caplog.text
