import numpy as np
import pytest

from experiments.benchmark_step import crowd
from experiments.clips import clip_videos
from experiments.plus import detection, peers, trials
from tests.evaluation.scenes import CLASSES, write_clips
from trust_jax.runs.results import BoxTable
from trust_jax.types import GRADED, MODERATE


def boxes(*rows):
    """Each row is the frame, left edge, class and track of a 10 by 10 box."""
    frame, left, label, track = map(np.array, zip(*rows, strict=True))
    corners = left[:, None] * [1.0, 0, 1, 0] + [0, 0, 10, 10]
    return BoxTable(CLASSES, frame.max() + 1, frame, corners, np.full(len(rows), 0.9), label, track)


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    video = clip_videos(write_clips(tmp_path_factory.mktemp("data"), (12, 9)))[0]
    return trials.Trial(video.name, False, video.load(), video.labels)


@pytest.mark.parametrize("peer", peers.PEERS)
def test_a_peer_gives_each_object_one_id_whatever_its_class(peer):
    found = boxes(*((t, t + 50 * i, i // 2, -1) for t in range(8) for i in range(3)))
    for settings in peers.candidates(peer, 2):
        ids = peers.track_ids(peer, settings, found, 10).reshape(8, 3)[3:]
        assert (ids == ids[0]).all() and len(set(ids[0]) - {-1}) == 3


def test_filling_bridges_short_gaps_and_drops_short_tracks():
    found = peers.filled(boxes((0, 0, 0, 5), (1, 99, 0, 6), (3, 6, 0, 5), (30, 9, 0, 5)), 10)
    assert found.frame.tolist() == [0, 1, 2, 3, 30] and set(found.track_id) == {5}
    assert found.box[:, 0].tolist() == [0, 2, 4, 6, 9]


def test_thinning_and_padding_keep_boxes_and_labels_together(trial):
    altered = trial.padded(40).thinned(2)
    frames = next(altered.recording.chunks(9))
    assert altered.recording.times.tolist() == [0, 0.5, 1]
    given, queries = trial.recording.rows["boxes"], trial.recording.spec.num_queries
    np.testing.assert_allclose(frames.boxes[:, :queries], given[::5], rtol=1e-6)
    assert not frames.scores[:, queries:].any()
    np.testing.assert_array_equal(altered.labels.box, trial.labels.box[trial.labels.frame % 5 == 0])


def test_yolo_like_scores_are_recognised(shared):
    video = clip_videos(shared)[0]
    trial = trials.Trial(video.name, False, video.load(), video.labels)
    assert detection.yolo_like(trial).recording.spec.score_scale == GRADED


def test_the_timed_crowd_has_its_stated_size():
    recording = crowd(3)
    spec = recording.spec
    assert (spec.num_queries, spec.feature_dim, spec.score_scale) == (900, 256, MODERATE)
    assert (recording.rows["scores"] > 0.4).sum(axis=1).tolist() == [20] * 3
