"""Accuracy against cost, over --size and --detect_every, beside the detector with ByteTrack.

python -m experiments.pixels.cost --data=DATA
"""

import time
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from absl import flags
from matplotlib.figure import Figure

from experiments.harness import Output
from experiments.pixels import clips
from experiments.pixels.accuracy import tracked
from trust_jax.evaluation.report import markdown

_SIZES, _STRIDES = (320, 480), (1, 2, 5, 10)
_STYLES = {"The detector": "x", "With ByteTrack": "s", "trust_plus": "o-", "Offline": "o--"}


def measure() -> Output:
    points: dict[tuple[str, int, int], list[Any]] = defaultdict(list)
    for clip in clips.clear_clips():
        if not (clip.trial.held_out or flags.FLAGS.all_clips):
            continue
        for size in _SIZES:
            detector, score = clip.detector(size), clip.trial.map50
            seconds, plain = _pass_seconds(detector.detector, clip), clip.plain(detector)
            followed = tracked("ByteTrack", plain, clip.trial.recording.fps)
            points["The detector", size, 1].append((seconds, score(plain)))
            points["With ByteTrack", size, 1].append(
                (seconds, score(followed.select(followed.track_id >= 0)))
            )
            for every in _STRIDES:
                *tables, passes = clip.run(detector, every=every)
                for name, found in zip(("trust_plus", "Offline"), tables, strict=True):
                    points[name, size, every].append(
                        (seconds * passes / len(clip.shots), score(found))
                    )

    rows = [[*key, *np.mean(values, axis=0).tolist()] for key, values in points.items()]
    header = ["Run", "--size", "--detect_every", "Network seconds a frame", "mAP@0.5"]
    return Output(
        f"# Accuracy against cost\n\n{markdown(header, rows)}", {"rows": rows}, _plot(rows)
    )


def _pass_seconds(detector: Any, clip: clips.Clip) -> float:
    """The least of four passes, the first of which compiles."""
    seconds = []
    for shot in clip.shots[:4]:
        started = time.perf_counter()
        jax.block_until_ready(detector(shot.image))
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _plot(rows: list[list[Any]]) -> Figure:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for colour, size in enumerate(_SIZES):
        for name, style in _STYLES.items():
            own = [row[2:] for row in rows if row[:2] == [name, size]]
            _, cost, score = zip(*own, strict=True)
            axes.plot(cost, score, style, color=f"C{colour}", label=f"{name}, --size={size}")
            for every, *place in own if name == "Offline" else ():
                axes.annotate(f"K={every}", place, (-8, 6), textcoords="offset points", size=8)
    axes.set(xscale="log", xlabel="Seconds in the network for each frame", ylabel="mAP@0.5")
    axes.set_xticks([0.05, 0.1, 0.2, 0.5, 1], ["0.05", "0.1", "0.2", "0.5", "1"])
    axes.minorticks_off()
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


if __name__ == "__main__":
    flags.DEFINE_bool("all_clips", False, "Also use the clips that the constants were chosen on.")
    clips.main("cost", measure)
