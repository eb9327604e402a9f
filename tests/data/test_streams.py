import itertools
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.fakes import piped, served, squares, write_video
from trust_jax import InputError, read_video
from trust_jax.data.video import streams
from trust_jax.data.video.streams import Stream, keeping_up, parse_input


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://admin:secret@10.0.0.5:554/h264", "rtsp://10.0.0.5:554"),
        ("RTSP://admin:se@cret@[::1]:554", "RTSP://[::1]:554"),
        ("rtsp://cam.example/user=admin&password=secret.sdp", "rtsp://cam.example"),
        ("rtmp://cam.example/live/secret", "rtmp://cam.example"),
        ("srt://cam.example:9000?passphrase=secret", "srt://cam.example:9000"),
        ("rtsp://admin:12/secret@cam.example/h264", "rtsp://..."),
        ("http://cam.example/video?password=my@secret", "http://..."),
        ("rtsp://admin:secret", "rtsp://..."),
        ("v4l2:/dev/video0", "v4l2:/dev/video0"),
        ("-", "standard input"),
    ],
)
def test_a_stream_shows_no_secret(address, shown):
    stream = parse_input(address)
    assert isinstance(stream, Stream) and str(stream) == shown and "cret" not in repr(stream)


def test_a_file_is_not_taken_for_a_stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lavfi:a.mp4").touch()
    for name in "lavfi:a.mp4", "12:30.mp4", "missing.mp4":
        assert parse_input(name) == Path(name)


class Camera:
    """Frames that arrive only when `send` says so."""

    def __init__(self):
        self._allowed, self._asked = threading.Semaphore(0), threading.Semaphore(0)
        self.error = None

    def __iter__(self):
        for index in itertools.count():
            yield index / 10, index
            self._asked.release()
            assert self._allowed.acquire(timeout=60)
            if self.error:
                raise self.error

    def send(self, count):
        """Returns once the reader has stored that many more frames, and wants the next."""
        for _ in range(count):
            assert self._asked.acquire(timeout=60)
            self._allowed.release()
        assert self._asked.acquire(timeout=60)
        self._asked.release()

    def fail(self, error):
        self.error = error
        self._allowed.release()


def test_a_slow_reader_gets_the_newest_frame_with_its_own_time(caplog):
    camera = Camera()
    frames = keeping_up(iter(camera), "The camera", started=-100, declared=-1)
    assert next(frames) == (0, 0)
    camera.send(5)
    assert next(frames) == (0.5, 5)
    camera.send(1)
    assert next(frames) == (0.6, 6)
    camera.fail(InputError("Too large."))
    with pytest.raises(InputError, match="Too large"):
        next(frames)
    assert "4 frames were dropped" in caplog.text


def test_frames_that_come_early_wait_for_their_time_but_not_across_a_jump(monkeypatch):
    pauses = []
    monkeypatch.setattr(streams, "sleep", pauses.append)
    monkeypatch.setattr(streams, "monotonic", lambda: sum(pauses))
    times = [0, 0.21, 0.42, 3600, 3600.21]
    list(keeping_up(zip(times, times, strict=True), "", started=0, declared=-1))
    assert pauses == pytest.approx([0.2, 0.2, 1, 0.2])


def times_for_a_slow_reader(pipe, **options):
    before = set(threading.enumerate())
    frames = read_video(pipe, **options)
    for reader in set(threading.enumerate()) - before:
        reader.join(60)
    return [time for time, _ in frames]


@pytest.mark.parametrize("name", ["v.ts", "v.h264", "v.flv", "v.mkv"])
def test_a_slow_pipe_loses_no_frame(tmp_path, name):
    video = write_video(tmp_path / name, squares(40))
    os.mkfifo(pipe := tmp_path / "pipe")

    def trickle():
        with pipe.open("wb", buffering=0) as file:
            for part in np.array_split(np.fromfile(video, np.uint8), 10):
                file.write(part)
                threading.Event().wait(0.005)

    threading.Thread(target=trickle).start()
    assert times_for_a_slow_reader(pipe) == pytest.approx([t for t, _ in read_video(video)])


@pytest.mark.parametrize(("every_frame", "kept"), [(False, 2), (True, 40)])
def test_a_pipe_is_live_when_told_so(tmp_path, monkeypatch, every_frame, kept):
    monkeypatch.setattr(streams, "sleep", lambda seconds: None)
    with piped(write_video(tmp_path / "v.mkv", squares(40))) as pipe:
        times = times_for_a_slow_reader(pipe, live=True, every_frame=every_frame)
    assert len(times) == kept and (times[0], times[-1]) == pytest.approx((0, 3.9))


def test_live_pictures_are_timed_by_their_arrival(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "sleep", lambda seconds: None)
    monkeypatch.setattr(streams, "monotonic", lambda: 7)
    with (tmp_path / "pictures").open("wb") as file:
        for _ in range(100):
            PIL.Image.new("RGB", (8, 8)).save(file, "PNG")
    with piped(tmp_path / "pictures") as pipe:
        assert times_for_a_slow_reader(pipe, live=True) == [0, 0]


def test_standard_input_may_be_a_file_with_its_index_at_the_end(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (20, 120, 160, 3), np.uint8)
    count = "import trust_jax; print(len(list(trust_jax.read_video('-'))))"
    with write_video(tmp_path / "phone.mp4", noise).open("rb") as video:
        assert int(subprocess.check_output([sys.executable, "-c", count], stdin=video)) == 20


def test_a_device_is_named_by_its_format_and_let_go_when_unwanted():
    before = set(threading.enumerate())
    frames = read_video("lavfi:color=red:size=32x24:rate=50")
    (reader,) = set(threading.enumerate()) - before
    times, images = zip(*itertools.islice(frames, 3), strict=True)
    assert 0 == times[0] < times[1] < times[2] and round(50 * times[2], 6).is_integer()
    assert images[2][0, 0] == pytest.approx([255, 0, 0], abs=3)
    del frames
    reader.join(60)
    assert not reader.is_alive()


def test_a_url_is_read_with_its_password_and_refused_without_showing_it(tmp_path):
    with served(write_video(tmp_path / "v.mkv", squares(5)), "me:secret") as host:
        assert len(list(read_video(f"http://me:secret@{host}/v.mkv"))) == 5
        wrong = f"http://me:hunter2@{host}/v.mkv?key=hunter3"
        with pytest.raises(InputError, match=f"http://{host} cannot be read.*401") as caught:
            read_video(wrong)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))
