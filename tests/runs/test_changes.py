"""Small cases, worked by hand. A box is 10 pixels a side, at (x, label)."""

import json

import numpy as np
import PIL.Image
import pytest

from tests.runs.writing import write_run
from trust_jax import Detections
from trust_jax.runs import summary
from trust_jax.runs.changes import Changes
from trust_jax.runs.outputs import OTHER_VIEW, PLAIN, SKIPPED, Unadapted
from trust_jax.runs.results import BOX


def records(boxes):
    return np.array([(0, (x, 0, x + 10, 10), 1, label, -1) for x, label in boxes], BOX)


def report(before, after, times=None):
    changes = Changes()
    for time, *sides in zip(times or range(len(before)), before, after, strict=True):
        changes.add(time, *map(records, sides))
    return changes.report()


def path(*xs):
    return [[] if x is None else [(x, 0)] for x in xs]


def test_a_filled_gap_a_dropped_blip_and_a_mended_label():
    before = [[(0, 0)], [(50, 0)], [(0, 0)], [(0, 1)], [(0, 0)]]
    assert report(before, path(0, 0, 0, 0, 0)) == {
        "frames": 5,
        "added": 1,
        "removed": 1,
        "relabelled": 1,
        "before": {"boxes": 5, "flicker": 4, "label_flips": 2, "jitter": 0},
        "after": {"boxes": 5, "flicker": 0, "label_flips": 0, "jitter": 0},
    }


def test_holding_a_false_box_for_longer_does_not_lower_flicker():
    found = report(path(None, 0, None, None, None), path(None, 0, 0, 0, None))
    assert found["before"]["flicker"] == found["after"]["flicker"] == found["added"] == 2


def test_two_steady_classes_on_one_object_do_not_flip():
    frames = [[(0, 0), (1, 1)], [(0, 1), (1, 0)]] * 2
    assert report(frames, frames)["before"]["label_flips"] == 0


def test_jitter_is_the_distance_from_steady_motion():
    """The middle box is 1 pixel off in two of its four edges: 2 * 10% / 4."""
    found = report(path(0, 2, 2), path(0, 1, 2))
    assert (found["before"]["jitter"], found["after"]["jitter"]) == (5, 0)
    assert report(path(0, 1, 4), path(0, 1, 4), times=[0, 1, 4])["after"]["jitter"] == 0


def test_boxes_that_only_one_side_has_do_not_count_towards_jitter():
    shaky = path(0, 2, 2)
    with_a_still_one = [[*boxes, (50, 0)] for boxes in shaky]
    assert report(shaky, with_a_still_one)["after"]["jitter"] == 5
    assert report(shaky, path(0, 2, None))["before"]["jitter"] is None


@pytest.mark.parametrize("seed", range(3))
def test_swapping_the_sides_swaps_the_figures(seed):
    rng = np.random.default_rng(seed)
    one, other = (
        [
            [(x + rng.normal(), rng.integers(2)) for x in range(0, 40, 8) if rng.random() < 0.8]
            for _ in range(20)
        ]
        for _ in range(2)
    )
    found, swapped = report(one, other), report(other, one)
    assert (found["before"], found["added"]) == (swapped["after"], swapped["removed"])
    assert (found["after"], found["removed"]) == (swapped["before"], swapped["added"])
    assert all(found["before"].values())


def test_the_summary_counts_shown_boxes_of_the_detector_s_plain_passes(tmp_path):
    """It skips frame 1, sees another view of frame 3, and has only a weak box in frame 2."""
    box, zero = np.float32([[0, 0, 10, 10]]), np.zeros(1, int)
    found = Detections(box, np.float32([0.9]), zero, None, zero, zero, np.array([True]))
    steps, seen = [], [PLAIN, SKIPPED, PLAIN, OTHER_VIEW, PLAIN]
    for frame, score in enumerate(np.float32([[0.9], [0], [0.4], [0], [0.9]])):
        steps.append((frame / 2, found, Unadapted(score, box, score, zero, seen[frame])))
    write_run(tmp_path, steps, classes=["a"], threshold=0.5)
    changes = json.loads((tmp_path / "summary.json").read_text())["changes"]
    assert changes["over_time"] == {"time": [0, 1, 2], "added": [0, 1, 0], "removed": [0, 0, 0]}
    assert summary.counts(tmp_path)[1] == (
        "Changed boxes: 1 added, 0 removed, 0 relabelled; flicker 2 -> 0, label flips 0 -> 0"
    )
    colours = {colour[:3] for _, colour in PIL.Image.open(tmp_path / "summary.png").getcolors(9999)}
    assert {(31, 119, 180), (127, 127, 127)} <= colours
