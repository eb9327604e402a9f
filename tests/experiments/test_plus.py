import json

import numpy as np
import pytest

from experiments.benchmark_step import crowd
from experiments.clips import clip_videos
from experiments.plus import altered, peers, steadiness, trials, tricks
from experiments.plus.trials import Trial
from tests.evaluation.scenes import (
    CLASSES,
    finish,
    perfect,
    scene_labels,
    start_python,
    write_clips,
)
from trust_jax.data.labels.table import Annotation, Labels, Role
from trust_jax.runs.results import BoxTable
from trust_jax.types import MODERATE

CAR, PERSON = 0, 1


def boxes(*rows):
    """Each row is the frame, left edge, score, class and track of a 10 by 10 box."""
    frame, left, score, label, track = map(np.array, zip(*rows, strict=True))
    corners = left[:, None] * [1.0, 0, 1, 0] + [0, 0, 10, 10]
    return BoxTable(CLASSES, frame.max() + 1, frame, corners, score, label, track)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("data"), (12, 9))


def test_seq_nms_takes_the_best_chain_rather_than_the_best_box():
    found = boxes(
        (0, 0, 0.8, CAR, -1),
        (1, 1, 0.3, CAR, -1),
        (1, 5, 0.9, CAR, -1),  # It overlaps the chain by 0.43 here, and links to no neighbour.
        (1, 1, 0.6, PERSON, -1),  # Another class neither links nor is suppressed.
        (1, 1, 0.05, CAR, -1),  # Under the floor.
        (2, 0, 0.7, CAR, -1),
        (4, 0, 0.5, CAR, -1),  # After a gap.
    )
    chains = tricks.seq_nms(found, suppress_iou=0.3, floor=0.1)
    assert chains.track_id.tolist() == [0, 0, 1, -1, 0, 2]
    assert tricks.rescored(chains, np.mean).score == pytest.approx([0.6, 0.6, 0.6, 0.05, 0.6, 0.5])
    assert tricks.rescored(chains, np.max).score == pytest.approx([0.8, 0.8, 0.6, 0.05, 0.8, 0.5])
    assert tricks.seq_nms(found, 0.5, 0.1).track_id.tolist() == [0, 0, 1, 2, -1, 0, 3]


def test_seq_nms_revalues_later_frames_once_a_chain_is_gone():
    found = boxes(
        (0, 3, 0.9, CAR, -1),  # Both branches start here.
        (1, 0, 0.95, CAR, -1),
        (1, 6, 0.2, CAR, -1),
        (2, 6, 0.2, CAR, -1),
        (3, 6, 0.2, CAR, -1),
        (3, 50, 0.7, CAR, -1),  # It beats the second branch only without their shared start.
    )
    assert tricks.seq_nms(found, 0.3, 0.1).track_id.tolist() == [0, 0, 2, 2, 2, 1]


def test_voting_and_running_means_use_only_the_tracks_past():
    found = boxes(
        (0, 0, 0.9, CAR, 7),
        (1, 0, 0.5, PERSON, 7),
        (1, 50, 0.2, PERSON, -1),
        (2, 0, 0.7, PERSON, 7),
        (2, 50, 0.1, CAR, -1),
    )
    assert tricks.voted(found).label.tolist() == [CAR, CAR, PERSON, PERSON, CAR]
    assert tricks.running_mean(found, 2).score == pytest.approx([0.9, 0.7, 0.2, 0.6, 0.1])


def test_flips_follow_the_labelled_track_and_its_best_shown_box():
    annotations = [
        Annotation("", frame, "car", (left, 0, left + 10, 10), left, Role.OBJECT)
        for frame in range(5)
        for left in (0, 100)
    ]
    labels = Labels.from_annotations(CLASSES, annotations)
    found = boxes(
        (0, 0, 0.9, CAR, 1),
        (0, 1, 0.8, PERSON, 2),  # Outscored.
        (1, 0, 0.4, PERSON, 1),  # Not shown.
        (2, 0, 0.9, CAR, 1),
        (2, 5, 0.99, PERSON, 1),  # Not on the object.
        (3, 100, 0.9, PERSON, 1),  # Wrong, but steady.
        (4, 0, 0.9, PERSON, 3),  # A flip, despite the gap and the new id.
        (4, 100, 0.9, PERSON, 1),
    )
    assert steadiness.count_flips(labels, found, 0.7) == (1, 5, 2)
    assert steadiness.count_flips(labels, found, 0.3) == (3, 6, 2)
    assert steadiness.count_absent(found, ["person", "bus"], 0.85) == 4


def test_a_clip_has_no_say_in_its_own_choice():
    scores = np.array([[9, 9, 0, 0], [0, 0, 1, 1]])
    assert trials.held_out_choices(scores, ["a", "a", "b", "c"]).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("name", peers.PEERS)
def test_a_peers_ids_come_back_on_the_right_boxes(name):
    truth, peer = perfect(scene_labels(10)), peers.PEERS[name]
    truth.score[:] = np.random.default_rng(0).uniform(0.98, 1, len(truth.score))
    found = peers.tracked(truth, peer.make(**trials.candidates(peer.ranges, 2)[1]), 0.3)
    settled = truth.frame > 4
    pairs = set(zip(truth.track_id[settled], found.track_id[settled], strict=True))
    assert len(pairs) == len({own for _, own in pairs} - {-1}) == 4


def test_boxes_and_labels_are_altered_alike(clips):
    video = clip_videos(clips)[0]

    def corners_and_errors(trial):
        corners = trial.recording.rows["boxes"][:, :4]
        return corners, corners - trial.scorer.alignment.labels.box.reshape(-1, 4, 4)

    corners, errors = corners_and_errors(Trial.of(video))
    thinned = altered.thinned(video, 5)
    assert thinned.recording.times.tolist() == [0, 0.5, 1]
    np.testing.assert_array_equal(corners_and_errors(thinned)[1], errors[::5])
    moved, jolted_errors = corners_and_errors(altered.jolted(video, 0))
    np.testing.assert_allclose(jolted_errors, errors, atol=1e-3)
    assert np.ptp(moved - corners, axis=0).min() > 2


def test_the_timed_crowd_has_its_stated_size():
    recording = crowd(3)
    spec = recording.spec
    assert (spec.num_queries, spec.feature_dim, spec.score_scale) == (900, 256, MODERATE)
    assert (recording.rows["scores"] > 0.4).sum(axis=1).tolist() == [20] * 3


def test_cross_validation_from_the_command_line(clips, tmp_path):
    flags = f"--data={clips}", f"--out={tmp_path}", "--trials=3"
    finish(start_python("-m", "experiments.plus.cross_validation", *flags))
    details = json.loads((tmp_path / "cross_validation.json").read_text())
    scores = {
        name: [s["map50"] for s in runs] for name, runs in details["scores"]["methods"].items()
    }
    vanilla = scores.pop("vanilla")
    held_out = [max(scores.values(), key=lambda s: s[1 - i])[i] - vanilla[i] for i in (0, 1)]
    gain = details["gains"]["Chosen without the clip scored"]["map50"]["mean"]
    assert gain == pytest.approx(np.mean(held_out))
    assert (tmp_path / "cross_validation.png").stat().st_size
