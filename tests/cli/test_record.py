import json
import re
import signal
import socket
import tarfile
from pathlib import Path

import chex
import numpy as np
import PIL.Image
import pytest

from tests.fakes import (
    SPEC,
    contents,
    raising,
    recording_arrays,
    squares,
    start_cli,
    write_video,
)
from trust_jax import load_recording, read_video
from trust_jax.data.drift import DRIFTS, PROFILES
from trust_jax.types import Origin


@pytest.fixture
def record(cli, detector, video):
    def record(*arguments, status=0):
        found, error = cli("record", "--model=squares", "--noexposure", *arguments)
        assert found == status, error
        return error

    return record


@pytest.fixture
def data_set(video):
    for index in range(5):
        write_video(Path(f"set/v{index}.mp4"), squares(3 + index))
    return "set"


def lengths(folder):
    files = sorted(Path(folder).rglob("*.npz"))
    return {file.relative_to(folder).as_posix(): len(load_recording(file)) for file in files}


def test_a_recording_holds_the_detectors_outputs_and_its_origin(record, detector, video):
    record(video, "--out=new/r.npz", "--size=64")
    expected = [detector(image, time) for time, image in read_video(video)]
    with np.load("new/r.npz") as file:
        for name in "boxes", "scores", "class_probs", "features":
            np.testing.assert_array_equal(file[name], [getattr(row, name) for row in expected])
        assert (file["version"], file["fps"], file["exposure"]) == (1, 10, False)
        assert (file["features"].dtype, file["time"].dtype) == (np.float16, np.float64)
        assert file["image_size"].tolist() == [160, 120]
    recording = load_recording("new/r.npz")
    assert recording.spec == SPEC and recording.origin == Origin(
        "squares", size=64, revision="first"
    )
    assert recording.complete and recording.source == str(video)
    assert [path.name for path in Path("new").iterdir()] == ["r.npz"]


def test_a_recording_is_replaced_only_on_request_and_by_a_whole_one(record, detector, video):
    record(video, "--out=out/r.npz", "--max_frames=2")
    before = Path("out/r.npz").read_bytes()
    assert "exists" in record(video, "--out=out/r.npz", status=1)
    detector.before_frame = raising(KeyboardInterrupt(), at=0.55)
    record(video, "--out=out/r.npz", "--overwrite", status=130)
    assert Path("out/r.npz").read_bytes() == before
    detector.before_frame, detector.times = lambda time: None, []
    record(video, "--out=out/r.npz")
    assert detector.times[0] == 0.6 and lengths("out") == {"r.npz": 12}


@pytest.mark.parametrize("out", ["out", "out/vidéo 1.npz"])
def test_a_file_that_record_did_not_write_is_never_replaced(record, video, out):
    Path("out").mkdir()
    np.savez("out/vidéo 1.npz", **recording_arrays())
    before = contents(Path("out"))
    assert "not written by record" in record(video, f"--out={out}", "--overwrite", status=1)
    assert contents(Path("out")) == before


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_recording_survives_a_signal_and_resumes_within_its_video(
    record, detector, video, number
):
    flags = video, "--out=r.npz", "--noexposure"
    process = start_cli("record", *flags, KILL_AT="0.85", SIGNAL=str(int(number)))
    process.communicate()
    assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGHUP)
    so_far = load_recording("r.npz")
    assert not so_far.complete and 5 < len(so_far) < 12
    record(*flags)
    assert detector.times[0] == len(so_far) / 10
    record(video, "--out=whole.npz")
    with np.load("r.npz") as resumed, np.load("whole.npz") as whole:
        np.testing.assert_equal(dict(resumed), dict(whole))
    assert not list(Path().glob("*.partial"))


def test_a_data_set_keeps_the_exposure_that_it_began_with(cli, detector, data_set):
    assert cli("record", "set/v0.mp4", "--out=out", "--exposure")[0] == 0
    assert cli("record", data_set, "--out=out")[0] == 0
    assert [load_recording(path).origin.exposure for path in Path("out").iterdir()] == [True] * 5


def test_a_trial_is_extended_on_request(record, detector, video):
    record(video, "--out=r.npz", "--max_frames=5")
    for _ in range(2):
        record(video, "--out=r.npz", "--resume")
        assert detector.times == [index / 10 for index in range(12)]
    assert len(load_recording("r.npz")) == 12


@pytest.mark.parametrize("is_old", [False, True])
def test_a_recording_of_another_video_or_model_is_not_taken_for_finished(record, detector, is_old):
    write_video(Path("day1/cam.mp4"), squares(8))
    write_video(Path("day2/cam.mp4"), squares(8)[::-1])
    record("day1/cam.mp4", "--out=out")
    if is_old:
        with np.load("out/cam.npz") as file:
            new = "source", "source_fingerprint", "revision", "complete"
            arrays = {name: file[name] for name in file if name not in new}
        np.savez("out/cam.npz", **arrays)
    assert "another video" in record("day2/cam.mp4", "--out=out", status=1)
    record(Path("day1/cam.mp4").rename("cam.mp4"), "--out=out")
    detector.origin = detector.origin._replace(revision="second")
    assert is_old or "other weights" in record("cam.mp4", "--out=out", status=1)


def test_an_edit_to_any_one_image_of_many_is_noticed(record):
    Path("frames").mkdir()
    for index in range(70):
        PIL.Image.new("RGB", (8, 4)).save(f"frames/{index}.bmp")
    record("frames", "--out=out")
    PIL.Image.new("RGB", (8, 4), "red").save("frames/33.bmp")
    assert "another video" in record("frames", "--out=out", status=1)


def test_videos_among_many_photographs_are_recorded_too(record):
    write_video(Path("phone/a.mp4"), squares(2))
    write_video(Path("phone/more/b.mp4"), squares(4))
    for index in range(3):
        PIL.Image.new("RGB", (8, 4)).save(f"phone/{index}.png")
    record("phone", "--out=out")
    assert lengths("out") == {"a.npz": 2, "more.npz": 4, "phone.npz": 3}


def test_a_data_set_carries_on_after_an_interruption(record, detector, data_set):
    detector.before_frame = raising(KeyboardInterrupt(), at=0.45)
    record(data_set, "--out=out", status=130)
    assert lengths("out") == {"v0.npz": 3, "v1.npz": 4, "v2.npz": 5, "v3.npz": 5}
    detector.before_frame, detector.times = lambda time: None, []
    finished = {path: path.stat().st_ino for path in Path("out").glob("v[012].npz")}
    record(data_set, "--out=out")
    assert detector.times[:2] == [0.5, 0]
    assert list(lengths("out").values()) == [3, 4, 5, 6, 7]
    assert all(path.stat().st_ino == inode for path, inode in finished.items())  # Not made again.
    for flag, message in {"--size=64": "size=0, not 64", "--max_frames=2": "max_frames=2"}.items():
        assert message in record(data_set, "--out=out", flag, status=1)


def test_videos_are_found_in_the_usual_layouts(record):
    write_video(Path("set/clip.a/video.mp4"), squares(2))
    write_video(Path("set/drive.MOV"), squares(3))
    Path("set/empty").mkdir()
    for name, size in {
        "mot/img1/1": 8,
        "mot/img1/2": 6,
        "k/0/1": 8,
        "k/1/1": 8,
        "cover": 8,
    }.items():
        (path := Path(f"set/{name}.png")).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (size, 4)).save(path)
    record("set", "--out=out")
    expected = {"clip.a.npz": 2, "drive.npz": 3, "k/0.npz": 1, "k/1.npz": 1, "mot.npz": 2}
    assert lengths("out") == expected
    assert load_recording("out/mot.npz").image_sizes.tolist() == [[8, 4], [6, 4]]


def test_a_deep_folder_is_searched_at_once(record):
    write_video(Path(*["deep"] * 40, "drive.mp4"), squares(2))
    record("deep", "--out=out")
    assert lengths("out") == {"deep.npz": 2}


def test_shift_is_recorded_straight_from_its_archive(record, video):
    folder = Path("shift/continuous/videos/1x/val/front")
    folder.mkdir(parents=True)
    with tarfile.open(folder / "img.tar", "w") as archive:
        archive.add(video, "028b-3dfe.mp4")
    frames = [
        {"name": f"{i:08}_img_front.jpg", "videoName": "028b-3dfe", "frameIndex": i, "labels": []}
        for i in range(12)
    ]
    (folder / "det_2d.json").write_text(json.dumps({"frames": frames}))
    record("shift", "--out=out")
    assert lengths("out") == {"028b-3dfe.npz": 12}

    with tarfile.open(folder / "img.tar", "w") as archive:
        archive.add(video, "../up.mp4")
    frames = [frame | {"videoName": "../up"} for frame in frames]
    (folder / "det_2d.json").write_text(json.dumps({"frames": frames}))
    record("shift", "--out=out", status=1)
    assert not Path("up.npz").exists()


def test_the_flags_know_every_drift(record, video):
    assert ", ".join(DRIFTS) in record(video, "--out=out", "--drift=fgo", status=2)
    assert ", ".join(PROFILES) in record(video, "--out=out", "--drift_profile=up", status=2)


def test_drift_deepens_over_the_video(record, video):
    record(video, "--out=out", "--drift=night")
    recording = load_recording("out/vidéo 1.night.npz")
    red = next(recording.chunks(12)).scores[:, 0]
    assert 0.5 < red[0] < 0.7 and red[-1] < red[0] - 0.2
    assert recording.origin.edits == "drift=night"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["set", "--out=r.npz"], "5 videos"),
        (["set", "missing.mp4", "--out=out"], "does not exist"),
        (["lavfi:color", "--out=out"], "must be a file"),
        (["lavfi:color", "--out=r.npz", "--drift=fog"], "is a stream"),
    ],
)
def test_bad_input_is_one_line_before_the_model_loads(
    record, detector, data_set, arguments, message
):
    (line,) = record(*arguments, status=1).splitlines()
    assert message in line and not detector.loads


def test_two_hosts_of_two_devices_record_what_one_device_does(record, data_set):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    flags = [data_set, "--out=shared", f"--coordinator={address}", "--num_processes=2"]
    flags.append("--noexposure")  # As the `record` fixture has it.
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    hosts = [  # They finish further apart than the 30 s that a collective waits.
        start_cli("record", *flags, f"--process_id={i}", DELAY=str(40 * i), **environment)
        for i in range(2)
    ]
    try:
        printed = [host.communicate(timeout=300)[0] for host in hosts]  # Gloo prints there too.
    finally:
        for host in hosts:
            host.kill()
    work = [json.loads(re.findall("{.*}", text)[-1]) for text in printed]
    assert [host.returncode for host in hosts] == [0, 0]
    assert work == [{"frames": 3 + 5 + 7, "devices": 2}, {"frames": 4 + 6, "devices": 2}]
    record(data_set, "--out=single")
    for name in lengths("single"):
        chex.assert_trees_all_equal(
            *(next(load_recording(Path(folder, name)).chunks(9)) for folder in ("shared", "single"))
        )


def test_a_host_that_fails_before_its_work_does_not_hang_the_other(video):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    flags = [video, f"--coordinator={address}", "--num_processes=2"]
    environment = {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    hosts = [
        start_cli("record", *flags, f"--process_id={i}", f"--out={out}", **environment)
        for i, out in enumerate(["out", video / "cannot be a folder"])
    ]
    try:
        for host in hosts:
            host.communicate(timeout=120)
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [1, 1]
    assert list(lengths("out").values()) == [12]
