import jax
import numpy as np
import pytest

from tests.detection.synthetic import SPEC, frame_of, play
from trust_jax import make_adapter
from trust_jax.detection.frames import Clock, mask_malformed, pad_detections
from trust_jax.errors import InputError
from trust_jax.types import NOMINAL_INTERVAL, FrameOutputs, split_time

ROWS = {"boxes": [[1, 2, 3, 4]], "scores": [0.5], "labels": [2], "features": np.ones((1, 16))}


def test_padding_keeps_the_rows():
    frame = pad_detections(**ROWS, spec=SPEC, image_size=(64, 48))
    assert frame.boxes[0].tolist() == [1, 2, 3, 4]
    assert frame.scores.tolist() == [0.5] + [0] * 23
    assert frame.class_probs[0].tolist() == [0, 0, 1]
    assert frame.observed and np.isnan(frame.time)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [50]}, "from 0 to 1"),
        ({"labels": [3]}, "class indices from 0 to 2"),
        ({"labels": ["car"]}, "class indices"),
        ({"labels": ["1"]}, "class indices"),
        ({"boxes": [[1, 2, 3]]}, r"boxes of shape \(1, 4\)"),
        ({"boxes": [[1, 2, 3, 4], [1]]}, "boxes must be an array of numbers"),
        ({"image_size": (48, 64, 3)}, r"a width and a height, not \(48, 64, 3\)"),
        ({"image_size": (0, 0)}, "a width and a height"),
        ({"features": None}, r"features of shape \(1, 16\)"),
        ({"scores": [0.5] * 25}, "num_queries is 24"),
    ],
)
def test_padding_names_what_is_wrong(change, message):
    with pytest.raises(InputError, match=message):
        pad_detections(**{**ROWS, "image_size": (64, 48), **change}, spec=SPEC)


def test_a_frame_of_another_detector_is_refused():
    with pytest.raises(InputError, match="does not fit the spec") as refusal:
        mask_malformed(frame_of([], [], time=0), SPEC.num_classes + 1, SPEC.feature_dim)
    assert "\n" not in str(refusal.value)


def test_unusable_times_keep_the_pace():
    clock, found = Clock.start(), []
    for time in [7, 7.5, None, 9, 9.25, 3, 3]:
        clock = clock.tick(frame_of([], [], time=time))
        found.append(float(clock.interval))
    assert found == pytest.approx([NOMINAL_INTERVAL, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25])


@jax.jit
def _intervals(frames):
    def tick(clock, frame):
        return (clock := clock.tick(frame)), clock.interval

    return jax.lax.scan(tick, Clock.start(), frames)[1]


def intervals(times, remainder="exact"):
    """What the clock makes of `times`, given their own remainders, none, or other times'."""
    time, exact = split_time(times)
    remainders = {
        "exact": exact,
        "none": None,
        "zero": 0 * exact,
        "constant": 0 * exact + 0.002,
        "stale": split_time(np.arange(len(times)) / 30)[1],
    }
    frames = FrameOutputs(*[None] * 6, time, np.ones(len(time), bool), remainders[remainder])
    return np.asarray(_intervals(frames))


HOUR, TICKS = 3600, np.arange(600)
inexact = pytest.mark.parametrize("remainder", ["none", "zero", "constant", "stale"])


@pytest.mark.parametrize("start", [0, 55 * HOUR, 4400 * HOUR, 1.8e9])
def test_intervals_are_exact_however_late_the_stream(start):
    steps = np.random.default_rng(0).choice([1 / 120, 1 / 30, 0.1, 2.1], len(TICKS))
    np.testing.assert_allclose(intervals(start + np.cumsum(steps))[1:], steps[1:], atol=2e-5)


@inexact
@pytest.mark.parametrize(
    ("start", "gap", "at"),
    [(0, 72 * HOUR, 100), (0, 72 * HOUR, 1), (55 * HOUR, 2, 100), (0, 2000 * HOUR, 100)],
)
def test_rounded_times_return_to_their_pace_after_a_gap(start, gap, at, remainder):
    found = intervals(start + TICKS / 30 + gap * (at <= TICKS), remainder)
    assert found[at] == pytest.approx(min(gap, HOUR), abs=0.1)
    assert found[at + 1 :].max() < 0.1
    np.testing.assert_allclose(found[at + 150 :], 1 / 30, rtol=0.1)


@inexact
def test_rounded_wall_clock_times_make_no_gaps(remainder):
    found = intervals(1.8e9 + TICKS / 2, remainder)  # float32 steps by 128 s here.
    np.testing.assert_allclose(found, NOMINAL_INTERVAL, rtol=0.1)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(("start", "gap"), [(0, 72 * HOUR), (55 * HOUR, 2), (1.8e9, 2)])
def test_tracks_keep_their_ids_after_a_gap(start, gap, exact):
    times = start + TICKS[:40] / 30 + gap * (TICKS[:40] >= 10)
    frames = [frame_of([[9, 9, 60, 90]], [0.9], time=time) for time in times]
    if not exact:
        frames = [frame._replace(time_remainder=np.float32(0)) for frame in frames]
    ids = play(make_adapter(), frames)[1].track_ids[:, 0]
    assert ids.min() == 0 and len(set(ids[:10])) == len(set(ids[10:])) == 1
