import collections
import csv
import json

import numpy as np
import pytest

from tests.fakes import read_lines
from tests.runs.writing import write_run
from trust_jax import Detections
from trust_jax.data import growing_array

NAMES = ["=1+1", r"$\frac$", '行人, "x"']


def summarised(folder, frames):
    """Random tracks of unsteady class. The last row coasts."""
    rng = np.random.default_rng(0)
    run = {"classes": NAMES, "threshold": 0.5, "class_thresholds": {"=1+1": 0.2}}
    steps = []
    for frame in range(frames):
        scores, queries = np.float32(rng.uniform(0.1, 1, 4)), np.array([0, 1, 2, -1])
        ids = np.array([-1, 0, 1 + frame // 4, 100 + frame // 20])
        labels = np.where(rng.random(4) < 0.8, ids % 3, 0)
        found = Detections(
            frame + np.tile([0.0, 2, 4, 10], (4, 1)), scores, labels, None, ids, queries, scores > 0
        )
        steps.append((5 + frame / 4, found, scores[:3] - 0.1))
    write_run(folder, steps, **run)
    with (folder / "tracks.csv").open(encoding="utf-8-sig", newline="") as file:
        return json.loads((folder / "summary.json").read_bytes()), list(csv.DictReader(file))


@pytest.mark.filterwarnings("error")
def test_the_summary_agrees_with_the_detections(tmp_path, monkeypatch):
    monkeypatch.setattr(growing_array, "_BLOCK_BYTES", 510)
    report, rows = summarised(tmp_path, 60)

    tracks = collections.defaultdict(list)
    for line in read_lines(tmp_path):
        for box in line["detections"]:
            tracks[box["track_id"]].append((line["time"], box["label"], box["score"]))
    del tracks[None]
    assert [int(row["track_id"]) for row in rows] == sorted(tracks)
    by_class = collections.defaultdict(list)
    for row in rows:
        times, labels, own_scores = zip(*tracks[int(row["track_id"])], strict=True)
        label = max(NAMES, key=labels.count)
        assert row["label"] == ("'=1+1" if label == "=1+1" else label)
        found = [float(row[key]) for key in ("first_time", "last_time", "frames", "mean_score")]
        expected = [times[0], times[-1], len(times), np.mean(own_scores)]
        assert found == pytest.approx(expected, abs=1e-4)
        ends = [float(row[f"{end}_{axis}"]) for end in ("first", "last") for axis in "xy"]
        assert ends == [4 * (times[end] - 5) + centre for end in (0, -1) for centre in (2, 6)]
        assert row["confirmed"] == str(int(len(times) >= 3))
        if len(times) >= 3:
            by_class[label].append(times)
    assert 0 < report["tracks"] == sum(map(len, by_class.values())) < len(rows)
    assert report["per_class"] == {
        name: {
            "tracks": len(own),
            "first_time": min(map(min, own)),
            "last_time": max(map(max, own)),
        }
        for name, own in by_class.items()
    }


def test_a_run_without_frames_has_an_empty_summary(tmp_path):
    report, rows = summarised(tmp_path, 0)
    assert (report["tracks"], report["changes"]["over_time"]["time"], rows) == (0, [], [])
