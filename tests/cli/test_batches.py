"""Batches, which the CPU is made to use here, change no result."""

import itertools
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.fakes import (
    SquareDetector,
    assert_same_results,
    piped,
    raising,
    read_lines,
    squares,
    write_video,
)
from trust_jax.jobs import batching
from trust_jax.jobs.batching import Batcher
from trust_jax.jobs.passes import Planner, run_detector, shots


def assert_same_recordings(folder, other):
    names = sorted(path.name for path in Path(other).iterdir())
    assert names == sorted(path.name for path in Path(folder).iterdir())
    for name in names:
        with np.load(Path(folder, name)) as ours, np.load(Path(other, name)) as theirs:
            np.testing.assert_equal(dict(ours), dict(theirs))


@pytest.mark.parametrize(
    ("every", "batches"),
    [
        (1, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11, 10, 10, 10]]),
        (5, [[0, 5, 10]]),
    ],
)
def test_detect_equals_one_frame_at_a_time(detect, detector, every, batches):
    flags = "--noviews", f"--detect_every={every}"
    detect(*flags, out="single")
    detector.batch_size = 5
    detect(*flags)
    assert detector.batches == (np.array(batches) / 10).tolist()
    assert_same_results("out", "single")


def test_detect_resumes_between_other_batches(detect, detector):
    detect("--noviews", out="single")
    detector.batch_size = 4
    detect("--noviews", "--max_frames=3")
    detector.before_frame = raising(KeyboardInterrupt(), at=0.85)
    detect("--noviews", "--resume", status=130)
    assert len(read_lines(Path("out"))) == 7
    detector.before_frame = lambda time: None
    detect("--noviews", "--resume")
    assert_same_results("out", "single")


def test_a_stream_and_passes_that_adapt_are_not_batched(detect, detector):
    detector.batch_size = 4
    detect(out="views")
    with piped(write_video(Path("v.mkv"), squares(3))) as pipe:
        detect("--noviews", inputs=[pipe])
    assert len(detector.times) == 15 and not detector.batches


@pytest.mark.parametrize("flag", ["--noviews", "--views", "--detect_every=auto"])
def test_videos_share_batches_in_record_and_carry_on(cli, detector, video, monkeypatch, flag):
    for index in range(4):
        write_video(Path(f"set/v{index}.mp4"), squares(1 + 4 * index))
    command = "record", "set", "--model=squares", flag
    assert cli(*command, "--out=single")[0] == 0

    # The device stays busy until every video has handed in its first frames.
    arrivals, submit = threading.Semaphore(0), Batcher.submit

    def noted(self, frames):
        answers = submit(self, frames)
        arrivals.release()
        return answers

    def busy(time):
        assert all(arrivals.acquire(timeout=60) for _ in range(4))
        detector.before_frame = raising(KeyboardInterrupt(), at=1.15)

    monkeypatch.setattr(Batcher, "submit", noted)
    detector.batch_size, detector.before_frame = 2, busy
    assert cli(*command, "--out=out")[0] == (0 if "auto" in flag else 130)
    # Only padding repeats a frame, and without sharing each video's first would start a batch.
    assert flag == "--noviews" or sum(batch[0] == 0 for batch in detector.batches) < 4
    detector.before_frame = lambda time: None
    assert cli(*command, "--out=out")[0] == 0
    assert detector.batches
    assert_same_recordings("out", "single")


def test_a_batch_has_one_shape_and_a_limit_on_its_pixels(monkeypatch):
    monkeypatch.setattr(batching, "MAX_NETWORK_PIXELS", 40)
    detector = SquareDetector()
    detector.infer = lambda frame: frame[-1]
    frames = [(np.zeros(size), np.float32(time)) for time, size in enumerate([5, 30, 5, 30, 30])]
    answers = Batcher(detector, 4).submit(frames)
    assert [answer.result() for answer in answers] == [0, 1, 2, 3, 4]
    assert detector.batches == [[0, 2, 0, 0], [1, 3], [4, 4]]


def test_an_endless_file_is_read_only_a_little_ahead():
    detector, planner, clock = SquareDetector(), Planner(every=2), itertools.count()
    detector.batch_size, image = 4, squares(1)[0]
    frames = shots((time, image) for time in clock)
    found = run_detector(planner.batched(detector), frames, planner)
    assert len(list(itertools.islice(found, 41))) == 41 and planner.schedule.passes == 21
    assert next(clock) <= 56
