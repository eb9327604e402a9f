"""What motion and views gain on the clear clips, for all of the detector's passes and a fifth.

python -m experiments.pixels.accuracy --data=DATA
"""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np

from experiments.harness import Output
from experiments.pixels import clips
from experiments.plus import peers
from trust_jax.evaluation.report import markdown
from trust_jax.evaluation.tracking import count_tracks, pooled_tracking
from trust_jax.runs.results import BoxTable

_RUNS: dict[str, dict[str, Any]] = {
    "Every frame": {},
    "Every frame, --noviews": {"views": False},
    "Every frame, --nomotion": {"views": False, "motion": False},
    "A fifth": {"every": 5},
    "A fifth, --noviews": {"every": 5, "views": False},
    "A fifth, --nomotion": {"every": 5, "views": False, "motion": False},
    "auto": {"every": "auto"},
}


def measure() -> Output:
    gains, counts, held_out = defaultdict(dict), defaultdict(list), []
    for clip in clips.clear_clips():
        detector, trial, frames = clip.detector(), clip.trial, len(clip.shots)
        plain, threshold = clip.plain(detector), detector.spec.score_scale.confident
        held_out.append(trial.held_out)
        for name, options in _RUNS.items():
            *tables, passes = clip.run(detector, **options)
            gained = [trial.map50(found) - trial.map50(plain) for found in tables]
            gains[name][trial.name] = [*gained, 100 * passes / frames]
            for suffix, found in zip(("", ", offline"), tables, strict=True):
                counts[name + suffix].append(count_tracks(trial.alignment, found, threshold))
        images = [shot.image for shot in clip.shots]
        for peer in ("ByteTrack", "BoT-SORT with camera compensation"):
            found = tracked(peer, plain, trial.recording.fps, images)
            counts[peer].append(count_tracks(trial.alignment, found, 0))

    def parts(values: list[Any]) -> list[list[Any]]:
        return [[x for x, is_held in zip(values, held_out, strict=True) if is_held], values]

    rows = []
    for name, per_clip in gains.items():
        held, whole = (np.mean(part, axis=0) for part in parts(list(per_clip.values())))
        rows.append([name, whole[2], *map("{:+.1f}".format, [*held[:2], *whole[:2]])])
    header = [f"{kind}, {part}" for part in ("held out", "all") for kind in ("Causal", "Offline")]
    tracking = [
        [name, *(x for part in parts(own) for x in pooled_tracking(part)[:2])]
        for name, own in counts.items()
    ]
    metrics = [f"{metric}, {part}" for part in ("held out", "all") for metric in ("HOTA", "IDF1")]
    sections = (
        "# mAP@0.5 over the detector on every frame",
        markdown(["Run", "Passes, %", *header], rows),
        "# Identities",
        markdown(["Run", *metrics], tracking),
    )
    return Output("\n\n".join(sections), gains, None)


def tracked(peer: str, found: BoxTable, fps: float, images: Any = None) -> BoxTable:
    """The detector's boxes, with the ids that `peer` gives them at its defaults."""
    name, *wants_pixels = peer.split(" with ")
    settings = {"enable_cmc": True} if wants_pixels else {}
    ids = peers.track_ids(name, settings, found, fps, images if wants_pixels else None)
    return dataclasses.replace(found, track_id=ids)


if __name__ == "__main__":
    clips.main("pixels", measure)
