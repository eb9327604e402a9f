import json
import re
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.fakes import (
    SPEC,
    assert_same_results,
    contents,
    raising,
    read_lines,
    recording_arrays,
    squares,
    start_cli,
    write_video,
)
from trust_jax import load_recording, load_state, make_adapter, read_video
from trust_jax.detection import replay
from trust_jax.detection.offline import window as smoothing
from trust_jax.runs.outputs import Records
from trust_jax.runs.results import BoxTable

OUT = Path("out")
RELEASED = Path(__file__).parent / "version_0_1_0"


@pytest.mark.parametrize("every", ["--detect_every=1", "--detect_every=4"])
def test_resuming_after_ctrl_c_equals_an_uninterrupted_run(detect, detector, every):
    detect(every, out="whole")
    all_times, detector.times = detector.times, []
    detector.before_frame = raising(KeyboardInterrupt(), at=0.75)
    assert "--resume" in detect(every, status=130)
    assert BoxTable.from_folder(OUT).num_frames == len(list(read_video(OUT / "annotated.mp4"))) == 8
    detector.before_frame = lambda time: None
    for _ in range(2):  # The second finds nothing left to do.
        detect(every, "--resume")
        assert_same_results(OUT, "whole")
        assert detector.times == all_times


def test_resuming_after_kill_9_equals_an_uninterrupted_run(detect, detector, video):
    process = start_cli("detect", video, "--out=out", KILL_AT="0.95")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert len(read_lines(OUT)) > BoxTable.from_folder(OUT).num_frames == 1
    with (OUT / "detections.jsonl").open("a") as file:
        file.write('{"frame": 9, "ti')
    detect("--resume")
    assert detector.times[0] == 0.1
    detect(out="whole")
    assert_same_results(OUT, "whole")


def test_a_replay_resumes_after_a_full_disk(detect, monkeypatch):
    np.savez("r.npz", **recording_arrays(150))
    detect(inputs=["r.npz"], out="whole")
    write = Records.write

    def write_until_full(self, frame):
        if frame.number == 140:
            raise OSError(28, "No space left on device")
        return write(self, frame)

    with monkeypatch.context() as patch:
        patch.setattr(Records, "write", write_until_full)
        assert "No space left" in detect(inputs=["r.npz"], status=1)
    assert BoxTable.from_folder(OUT).num_frames == 2 * replay.chunk_length(SPEC)
    detect("--resume", inputs=["r.npz"])
    assert_same_results(OUT, "whole")


def test_a_trial_can_be_extended_but_not_with_other_input_or_settings(detect):
    detect("--max_frames=5")
    before = contents(OUT)
    Path("s.json").write_text('{"nms_iou": 0.55}')
    for flag, message in {
        "--method=vanilla": "method=",
        "--settings=s.json": "nms_iou=",
        "--threshold=0.1": "threshold=",
        "--detect_every=2": "detect_every=",
        "--size=64": "size=",
        "--tile_size=64": "tile_size=",
        "--score_scale=moderate": "score_scale=",
        "--class_thresholds=red:0.1": "class_thresholds=",
        "--max_frames=3": "already has 5 frames",
    }.items():
        assert message in detect("--resume", flag, status=1)
    other = write_video(Path("other.mp4"), squares(12)[::-1])
    assert "another input" in detect("--resume", inputs=[other], status=1)
    assert contents(OUT) == before
    detect("--resume")
    detect("--resume", out="whole")
    assert_same_results(OUT, "whole")


def test_a_run_keeps_the_score_scale_that_it_began_with(detect):
    np.savez("r.npz", **recording_arrays())
    detect("--score_scale=moderate", "--max_frames=2", inputs=["r.npz"])
    detect("--resume", inputs=["r.npz"])
    detect("--score_scale=moderate", inputs=["r.npz"], out="whole")
    assert_same_results(OUT, "whole")


def test_changed_weights_are_refused(detect, detector):
    detect("--max_frames=2")
    detector.origin = detector.origin._replace(revision="second")
    assert "other weights" in detect("--resume", status=1)


def test_a_folder_resumes_once_a_bad_image_is_repaired_or_more_are_added(detect):
    def save(indices):
        for index in indices:
            PIL.Image.fromarray(squares(9)[index]).save(f"frames/{index}.png")

    Path("frames").mkdir()
    save(range(7))
    Path("frames/4.png").write_text("broken")
    assert "4.png cannot be read" in detect(inputs=["frames"], status=1)
    Path("frames/1.png").replace("kept.png")
    assert "another input" in detect("--resume", inputs=["frames"], status=1)
    save([1, 4])
    detect("--resume", inputs=["frames"])
    save([7, 8])
    detect("--resume", inputs=["frames"])
    detect(inputs=["frames"], out="whole")
    assert len(read_lines(OUT)) == 9
    assert_same_results(OUT, "whole")


def test_scores_go_when_their_run_changes(cli, detect, video):
    Path("gt").mkdir()
    for name in "ab":
        np.savez(name, **recording_arrays())
        Path(f"gt/{name}.txt").write_text("".join(f"{i},1,9,9,30,30,1\n" for i in range(1, 6)))
    inputs = ["a.npz", "b.npz"]
    detect("--max_frames=3", inputs=inputs)
    for folder, labels in {OUT: "gt", OUT / "a": "gt/a.txt"}.items():
        assert cli("evaluate", folder, f"--labels={labels}", "--class_map=red:pedestrian")[0] == 0
    detect("--max_frames=3", "--resume", inputs=inputs)
    assert len(list(OUT.rglob("metrics.json"))) == 2
    detect("--resume", inputs=inputs)
    assert not list(OUT.rglob("metrics.json"))


def test_sigterm_keeps_every_frame_so_far(video):
    process = start_cli("detect", video, "--out=out", KILL_AT="0.95", SIGNAL="15")
    process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert BoxTable.from_folder(OUT).num_frames > 5


def test_settings_that_were_given_must_be_given_again(detect):
    Path("s.json").write_text('{"nms_iou": 0.55}')
    detect("--max_frames=2", "--settings=s.json")
    assert "nms_iou=0.55" in detect("--resume", status=1)


@pytest.mark.parametrize("room", [3000, 100_000])
def test_a_video_resumes_after_the_system_refuses_a_write(detect, room):
    """Files may grow only so far: the first checkpoint does not fit, or else the video."""
    noise = np.random.default_rng(0).integers(0, 60, (40, 120, 160, 3), np.uint8)
    inputs = [write_video(Path("noisy.mp4"), np.maximum(squares(40), noise))]
    detect(inputs=inputs, out="whole")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        error = detect(inputs=inputs, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert re.search("Cannot write out.*too large.*--resume", error.splitlines()[-1])
    detect("--resume", inputs=inputs)
    assert_same_results(OUT, "whole")
    assert not list(OUT.glob("*.partial"))


def test_an_offline_run_carries_on_from_where_it_stopped(detect, detector):
    """The red square is hidden long enough to lose its id, which hindsight gives back."""
    images = np.tile(squares(1), (130, 1, 1, 1))
    images[50:66, ..., 0] = 0
    flags, inputs = ("--offline", "--noexposure"), [write_video(Path("long.mp4"), images)]
    detect(*flags, inputs=inputs, out="whole")
    boxes = [box for line in read_lines(Path("whole")) for box in line["detections"]]
    assert {box["track_id"] for box in boxes if box["label"] == "red"} == {0}

    all_times, detector.times = detector.times, []
    for stop, written in (2.05, 0), (10.05, smoothing.BLOCK):
        detector.before_frame = raising(KeyboardInterrupt(), at=stop)
        detect(*flags, "--resume", inputs=inputs, status=130)
        assert len(read_lines(OUT)) == written
    detector.before_frame = lambda time: None
    assert "has 101 frames" in detect(
        *flags, "--resume", "--max_frames=80", inputs=inputs, status=1
    )
    detect(*flags, "--resume", "--max_frames=110", inputs=inputs)
    assert len(read_lines(OUT)) == 110
    detect(*flags, "--resume", inputs=inputs)
    assert_same_results(OUT, "whole")
    assert detector.times == all_times


def test_an_offline_run_resumes_after_kill_9(detect, video):
    process = start_cli("detect", video, "--out=out", "--offline", KILL_AT="0.95")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    detect("--offline", "--resume")
    detect("--offline", out="whole")
    assert_same_results(OUT, "whole")


@pytest.mark.parametrize("flags", [(), ("--offline",)])
def test_a_run_of_the_first_release_resumes_under_its_own_settings(detect, flags):
    """The folder has 5 of the recording's 12 frames."""
    earlier = json.loads((RELEASED / "out/run.json").read_text()) | {"offline": bool(flags)}
    earlier["settings"]["nms_iou"] = 0.123  # As if the default had changed since.
    shutil.copytree(RELEASED / "out", OUT)
    (OUT / "run.json").write_text(json.dumps(earlier))
    detect(*flags, "--resume", inputs=[RELEASED / "recording.npz"])

    lines, before = read_lines(OUT), read_lines(RELEASED / "out")
    assert len(lines) == 12 and (flags or lines[:5] == before)
    ids = [{box["track_id"] for box in line["detections"]} for line in (before[-1], lines[-1])]
    assert ids[0] == ids[1] == {0, 1, 2}
    assert json.loads((OUT / "run.json").read_text())["settings"]["nms_iou"] == 0.123
    assert np.load(OUT / "timeline.npy")["time"].tolist() == [line["time"] for line in lines]


@pytest.mark.parametrize("method", ["trust_plus", "trust"])
def test_a_state_of_the_first_release_opens(method):
    like = make_adapter(method).init(load_recording(RELEASED / "recording.npz").spec)
    state = load_state(RELEASED / f"{method}.npz", like)
    assert state.clock.time == pytest.approx(0.4)


@pytest.mark.parametrize("flags", [(), ("--offline",), ("--detect_every=2",)])
@pytest.mark.parametrize("inputs", [["vidéo 1.mp4"], ["r.npz"]])
def test_a_resumed_run_has_the_boxes_that_vanilla_gives(detect, flags, inputs):
    arrays = recording_arrays(12, score_scale=[0.2, 0.4, 0.9, 0])
    arrays["boxes"][:, 1] = arrays["boxes"][:, 0] + 1  # A duplicate.
    arrays["scores"][4] = 0
    np.savez("r.npz", **arrays)
    detect(*flags, "--noviews", "--max_frames=5", inputs=inputs)
    detect(*flags, "--resume", inputs=inputs)
    every = 2 if "--detect_every=2" in flags else 1
    detect("--method=vanilla", f"--detect_every={every}", inputs=inputs, out="vanilla")
    own = np.load(OUT / "detector_boxes.npy")
    np.testing.assert_array_equal(own, np.load("vanilla/boxes.npy"))
    assert len(own) >= 10 and (inputs != ["r.npz"] or np.bincount(own["frame"]).max() == 2)
    notes = map(json.loads, (OUT / "frames.jsonl").read_text().splitlines())
    assert [note["observed"] for note in notes] == [t % every == 0 for t in range(12)]
