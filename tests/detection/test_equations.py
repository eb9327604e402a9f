"""trust_plus and the offline pass, against their transcriptions into plain NumPy."""

import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.detection import offline_reference, plus_reference
from tests.detection.synthetic import IMAGE_SIZE, INTERVAL, frame_of, play, street
from trust_jax import make_adapter, smooth
from trust_jax.detection.offline import linking
from trust_jax.detection.settings import settings_of

PAN, ZOOM, CUT = 9, 15, 28
TRACK_SECONDS = 5, 0.2  # Under the second, a miss breaks a track, for the offline pass to mend.
RIDER_AND_MOUNT = [[600, 610, 660, 690], [600, 628, 660, 690]]
PARKED = [[14 * i**2, 130, 14 * i**2 + 20 + 3 * i, 170] for i in range(1, 9)]  # To fill the vote.


def film(seed):
    """A street through a shaky camera that pans and zooms, and then a cut to other boxes.

    The first object in view has a close duplicate of another class.
    """
    rng, centre, frames = np.random.default_rng(seed), np.tile(IMAGE_SIZE, 2) / 2, []
    for t, frame in enumerate(street(CUT + 6, seed)[0]):
        count = np.count_nonzero(frame.scores) - 2 * (t % 4 > 0)  # With less clutter.
        boxes, scores, probs = (field[:count] for field in frame[:3])
        boxes = np.vstack([boxes, boxes[0] + [4, 2, 5, 3], RIDER_AND_MOUNT, PARKED])
        scores = np.r_[
            scores, 0.9 * scores[0], rng.uniform(0.96, 0.99, 2), rng.uniform(0.8, 0.9, 8)
        ]
        probs = np.vstack([probs, np.roll(probs[0], 1), np.eye(3)[[1, 2] + [0] * 8]])
        boxes += np.tile(rng.normal(0, 3, 2) + (t >= PAN) * np.array([120, -40]), 2)
        boxes = centre + (boxes - centre) * (1.2 if t >= ZOOM else 1)
        boxes = 0.4 * boxes[:, [1, 0, 3, 2]] if t >= CUT else boxes
        frames.append(frame_of(boxes, scores, probs, time=t * INTERVAL))
    return frames


@functools.cache
def both_ways(seed):
    frames = film(seed)
    state, found = play(make_adapter(track_seconds=TRACK_SECONDS[seed % 2]), frames)
    settings = SimpleNamespace(**settings_of(state))
    return found, list(plus_reference.follow(frames, INTERVAL, settings)), settings


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def assert_same_tracks(found, expected):
    pairs = set()
    for frame, rows in zip(found, expected, strict=True):
        assert np.sum(frame.valid & (frame.scores > 0.35)) == sum(row[3] > 0.35 for row in rows)
        for query, track, label, score, *box in (row for row in rows if row[3] > 0.01):
            own = np.flatnonzero(frame.valid & (frame.source_query == query))
            row = own[abs(frame.boxes[own] - box).sum(axis=1).argmin()]
            np.testing.assert_allclose(frame.boxes[row], box, atol=0.05)
            assert (frame.labels[row], frame.scores[row]) == (label, pytest.approx(score, abs=2e-3))
            pairs |= {(track, frame.track_ids[row])} if score >= 0.7 else set()
    assert len(pairs) == len(dict(pairs)) == len({ours for _, ours in pairs}) > 16


@pytest.mark.parametrize("seed", range(2))
def test_the_step_follows_its_equations(seed):
    found, expected, _ = both_ways(seed)
    assert expected[PAN].shift[0] > 100 and expected[ZOOM].zoom > 1.1 and expected[CUT].cut
    np.testing.assert_array_equal(found.trace.cut, [frame.cut for frame in expected])
    np.testing.assert_allclose(found.trace.camera_shift, [x.shift for x in expected], atol=0.05)
    assert_same_tracks(found, [frame.rows for frame in expected])


@pytest.mark.parametrize("seed", range(2))
def test_the_offline_pass_follows_its_equations(seed):
    found, followed, settings = both_ways(seed)
    with spy(linking, "best_pairs") as ours, spy(offline_reference, "best_pairs") as theirs:
        expected = offline_reference.smooth(followed, IMAGE_SIZE, INTERVAL, settings)
        assert_same_tracks(smooth(found), list(expected))
    if seed % 2:  # A wrong gain may still pick the right links, so the gains are compared too.
        gains = (each.call_args_list[0].args[-1] for each in (ours, theirs))
        ours, theirs = (np.sort(each[each > 0]) for each in gains)
        np.testing.assert_allclose(ours, theirs, atol=0.02)
        assert len(ours) > 10
