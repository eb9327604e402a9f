"""trust_plus beside the cheap tricks: mAP, label flips, and boxes of classes that are absent.

python -m experiments.plus.baselines --data=CLIPS
"""

import collections

import numpy as np

from experiments import study
from experiments.plus import peers, steadiness, trials, tricks
from experiments.plus.trials import Scores, Trial
from trust_jax.detection.methods import make_adapter
from trust_jax.evaluation.report import markdown
from trust_jax.runs.results import BoxTable

ABSENT = {
    "kitti-0005": ("bus", "motorcycle"),
    "kitti-raw-0001": ("truck", "motorcycle"),
    "kitti-raw-0095": ("bus",),
    "mot15-eth-sunnyday": ("truck", "bus", "motorcycle"),
    "mot15-tud-campus": ("car", "truck", "bus", "motorcycle", "bicycle"),
    "mot17-04": ("truck", "bus"),
    "pets09": ("bus", "motorcycle", "bicycle"),
}
"""Model-labelled from 12 evenly spaced frames of each clip. Doubtful classes are left out."""

_FLOOR = 0.1  # Weaker boxes pass through the tricks unchanged.


def measure() -> study.Output:
    data = trials.load_data()
    counts = collections.defaultdict(list)

    def runs(video: Trial) -> dict[str, BoxTable]:
        found = _runs(video)
        for name, predictions in found.items():
            counts[name].append(_count_faults(video, predictions))
        return found

    scores = Scores.of(map(Trial.of, data.videos), runs)
    gains = {name: scores.gain(name, "vanilla") for name in scores.methods if name != "vanilla"}
    totals = {name: np.sum(videos, axis=0) for name, videos in counts.items()}
    with np.errstate(invalid="ignore"):  # No frames, when no clip is in ABSENT.
        tables = [
            markdown(
                [title, "Flips", "Flips per track", "Objects found", "Absent boxes per frame"],
                [
                    [name, flips, f"{flips / tracks:.3f}", sightings, f"{absent / frames:.4f}"]
                    for name, total in totals.items()
                    for flips, sightings, tracks, absent, frames in [total[level]]
                ],
            )
            for level, title in enumerate(("At the default threshold", "At the weak score"))
        ]
    sections = [
        "# trust_plus and the cheap tricks",
        f"Points over vanilla without NMS. {data.describe()}",
        trials.gain_table("Method", gains),
        *tables,
    ]
    figure = trials.plot_intervals(
        "Gain over vanilla", "mAP@0.5", {name: gain.map50 for name, gain in gains.items()}
    )
    details = {"gains": gains, "scores": scores, "faults": counts}
    return study.Output("\n\n".join(sections), details, figure)


def _runs(video: Trial) -> dict[str, BoxTable]:
    raw = video.raw()
    demoted = video.predict(make_adapter("vanilla", duplicate_weight=_FLOOR / 2))
    runs = {"vanilla": raw, "NMS that demotes": demoted}
    for name, found in (("ByteTrack", raw), ("NMS, ByteTrack", demoted)):
        tracker = peers.PEERS["ByteTrack"].make(frame_rate=video.recording.fps)
        tracks = peers.tracked(found, tracker, _FLOOR)
        runs[f"{name}, class voting"] = tricks.voted(tracks)
        for window in (3, 10):
            runs[f"{name}, mean of {window} scores"] = tricks.running_mean(tracks, window)
    for overlap in (0.3, 0.7):
        chains = tricks.seq_nms(raw, overlap, _FLOOR)
        for rule in (np.mean, np.max):
            runs[f"Seq-NMS at {overlap}, {rule.__name__}"] = tricks.rescored(chains, rule)
    runs["trust"] = video.predict(make_adapter("trust"))
    return runs | video.causal_and_offline()


def _count_faults(video: Trial, found: BoxTable) -> list[tuple[int, ...]]:
    """At two thresholds: `Flips`, boxes of absent classes, and the frames that lack a class."""
    scale, absent = video.recording.spec.score_scale, ABSENT.get(video.clip, ())
    return [
        (
            *steadiness.count_flips(video.scorer.alignment.labels, found, threshold),
            steadiness.count_absent(found, absent, threshold),
            found.num_frames if absent else 0,
        )
        for threshold in (scale.confident, scale.weak)
    ]


if __name__ == "__main__":
    study.run("baselines", measure)
