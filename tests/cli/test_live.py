import json
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.fakes import contents, piped, read_lines, served, squares, write_video
from trust_jax import load_recording, read_video
from trust_jax.jobs.signals import between_frames

OUT = Path("out")
CAMERA = "lavfi:color=red:size=160x120:rate=100"


def lagging_until(detector, frames, number=signal.SIGINT):
    """Makes the detector slower than the camera, and sends a signal during its last frame."""

    def before_frame(time):
        threading.Event().wait(0.05)
        if len(detector.times) == frames - 1:
            signal.raise_signal(number)

    detector.before_frame = before_frame


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_ends_a_live_run_with_whole_outputs(detect, detector, caplog, number):
    handler = signal.getsignal(number)
    lagging_until(detector, 6, number)
    detect("--nomotion", inputs=[CAMERA])
    times = [line["time"] for line in read_lines(OUT)]
    assert times == pytest.approx(detector.times) and len(times) == 6 < 100 * times[-1]
    assert [time for time, _ in read_video(OUT / "annotated.mp4")] == pytest.approx(times)
    assert json.loads((OUT / "run.json").read_text())["complete"]
    assert (OUT / "summary.png").exists() and "dropped" in caplog.text
    assert signal.getsignal(number) == handler


def test_ctrl_c_ends_a_live_recording_whole(cli, detector, video):
    lagging_until(detector, 4)
    assert cli("record", CAMERA, "--out=r.npz", "--model=squares", "--every_frame")[0] == 0
    np.testing.assert_allclose(load_recording("r.npz").times, np.arange(4) / 100)


def test_ctrl_c_ends_the_wait_for_a_silent_camera_and_a_second_one_raises():
    def silent():
        yield "first"
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The wait went on.")

    with between_frames(silent(), ends=True) as frames:
        assert list(frames) == ["first"]
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_stream_that_is_cut_short_keeps_its_frames_and_fails(cli, detect):
    whole = write_video(Path("v.mkv"), squares(40)).read_bytes()
    Path("v.mkv").write_bytes(whole[: len(whole) * 3 // 5])
    for command, out in ("detect", "out"), ("record", "r.npz"):
        with piped(Path("v.mkv")) as pipe:
            status, error = cli(command, pipe, f"--out={out}", "--model=squares")
        pipe.unlink()
        assert status == 1 and "stopped after" in error and f"are in {out}" in error
    run, recording = json.loads((OUT / "run.json").read_text()), load_recording("r.npz")
    assert 0 < run["frames"] == len(read_lines(OUT)) == len(recording) < 40
    assert not run["complete"] and not recording.complete


def test_a_password_reaches_no_file_and_no_message(cli, detect, caplog):
    with served(write_video(Path("v.mkv"), squares(5)), "me:secret") as host:
        url = f"http://me:secret@{host}/secret/v.mkv?key=secret"
        said = [
            detect(inputs=[url]),
            detect(inputs=[url], status=1),
            detect("--resume", inputs=[url], status=1),
            detect("--offline", inputs=[url], out="other", status=1),
            detect(inputs=[url, url], out="other", status=1),
            detect(inputs=[url.replace("me:", "you:")], out="other", status=1),
            cli("record", url, "--out=other")[1],
            cli("evaluate", url, "--labels=labels.json")[1],
            cli(url)[1],
        ]
    assert all(host in message for message in said[2:]) and len(read_lines(OUT)) == 5
    assert json.loads((OUT / "run.json").read_text())["input"] == f"http://{host}"
    assert "secret" not in str([said, caplog.text, contents(Path())])
