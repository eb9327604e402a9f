"""HOTA and IDF1 of trust_plus and of other trackers, all tuned alike without the clip scored.

python -m experiments.plus.tracking --data=CLIPS
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from absl import flags
from jaxtyping import Float

from experiments import study
from experiments.plus import peers, trials, tricks
from experiments.plus.trials import Trial
from trust_jax.detection.methods import make_adapter
from trust_jax.evaluation.bootstrap import paired_interval
from trust_jax.evaluation.report import markdown
from trust_jax.runs.results import BoxTable

FLAGS = flags.FLAGS

THRESHOLDS = (0.5, 0.7, 0.85)
_OURS = "trust_plus, tuned"
_PEER_NMS = {"nms_iou": (0.5, 0.8)}


def measure() -> study.Output:
    data = trials.load_data()
    videos = [Trial.of(video) for video in data.videos]
    clips = [video.clip for video in videos]
    searches: dict[str, tuple[Callable[..., BoxTable], trials.Ranges]] = {
        name: (functools.partial(_run_peer, peer), {**_PEER_NMS, **peer.ranges})
        for name, peer in peers.PEERS.items()
    }
    searches[_OURS] = _run_ours, trials.FITTED

    results, searched = {}, {}
    for name, (run, ranges) in searches.items():
        settings = trials.candidates(ranges, FLAGS.trials)
        scores = np.concatenate([_tracking(videos, run, candidate) for candidate in settings])
        choices = trials.held_out_choices(scores[..., 0], clips)
        results[name] = scores[choices, np.arange(len(videos))]
        searched[name] = {
            "trials": list(itertools.product(settings, THRESHOLDS)),
            "scores": scores,
            "choices": choices,
        }
    untuned = [
        {name: video.tracking(run) for name, run in video.causal_and_offline().items()}
        for video in videos
    ]
    results |= {f"{name}, untuned": np.array([u[name] for u in untuned]) for name in untuned[0]}

    leads = {
        f"{ours} over {peer}": [
            paired_interval(column, clips) for column in (results[ours] - results[peer]).T[:2]
        ]
        for ours in (_OURS, "trust_plus, untuned")
        for peer in peers.PEERS
    }
    sections = [
        "# Tracking",
        f"The mean per recording. Each search has {FLAGS.trials} settings, the defaults among "
        f"them, at {len(THRESHOLDS)} output thresholds. {data.describe()}",
        markdown(
            ["Tracker", "HOTA", "IDF1", "Identity switches"],
            [[name, *scores.mean(axis=0)] for name, scores in results.items()],
        ),
        markdown(["Lead", "HOTA", "IDF1"], [[name, *lead] for name, lead in leads.items()]),
    ]
    figure = trials.plot_intervals(
        "Lead over other trackers", "HOTA", {name: lead[0] for name, lead in leads.items()}
    )
    details = {"videos": [v.name for v in videos], "results": results, "searches": searched}
    return study.Output("\n\n".join(sections), details, figure)


def _run_ours(video: Trial, **settings: Any) -> BoxTable:
    return video.predict(make_adapter("trust_plus", **settings))


def _run_peer(peer: peers.Peer, video: Trial, nms_iou: float = 0.7, **settings: Any) -> BoxTable:
    """A peer has no NMS and no class of its own for a track, so it is given both."""
    found = video.predict(make_adapter("vanilla", nms_iou=nms_iou, duplicate_weight=0))
    tracker = peer.make(frame_rate=video.recording.fps, **settings)
    return tricks.voted(peers.tracked(found, tracker, video.recording.spec.score_scale.weak))


def _tracking(
    videos: Iterable[Trial], run: Callable[..., BoxTable], settings: dict[str, Any]
) -> Float[np.ndarray, "thresholds videos metrics"]:
    runs = ((video, run(video, **settings)) for video in videos)
    return np.stack([[video.tracking(found, t) for t in THRESHOLDS] for video, found in runs], 1)


if __name__ == "__main__":
    flags.DEFINE_integer("trials", 6, "How many settings each tracker tries.", 1)
    study.run("tracking", measure)
