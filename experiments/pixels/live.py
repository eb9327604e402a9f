"""Plays a labelled clip as a camera would, and scores what a viewer of `detect` sees.

    python -m experiments.pixels.live --data=DATA

Boxes are on screen from when the run takes its next frame, so latency and drops both count.
"""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import trust_jax
from experiments.harness import Output
from experiments.pixels import clips
from trust_jax.evaluation.report import markdown
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.results import TIMELINE, BoxTable

FLAGS = flags.FLAGS


def measure() -> Output:
    clip = next(clip for clip in clips.clear_clips() if clip.trial.name == FLAGS.clip)
    rows = []
    for size in map(int, FLAGS.sizes):
        detector = trust_jax.load_detector(
            clips.DETR, clip.trial.recording.spec.class_names, size=size
        )
        for method in ("vanilla", "trust_plus"):
            _watch(clip, detector, method=method, max_frames=3)  # Compiles.
            rows.append([size, method, *_watch(clip, detector, method=method)])
    header = ["--size", "Method", "Frames out a second", "Passes a second", "mAP@0.5 on screen"]
    return Output(
        f"# Live, at {FLAGS.rate} a second\n\n{markdown(header, rows)}", {"rows": rows}, None
    )


def _watch(clip: clips.Clip, detector: Any, **options: Any) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        out, video = Path(folder, "run"), Path(folder, "camera.mp4")
        video.symlink_to(clip.video.resolve())  # A name that FFmpeg's filters need no escapes for.
        camera = f"lavfi:movie={video},settb=1/{FLAGS.rate},setpts=N"
        trust_jax.detect(camera, detector, out, **options)
        found, calls = BoxTable.from_folder(out), DetectManifest.read(out).detector_calls or 0
        taken = np.rint(np.load(out / TIMELINE)["time"] * FLAGS.rate).astype(int)
    frames = len(clip.trial.recording)
    seconds = frames / FLAGS.rate
    return [
        len(taken) / seconds,
        calls / seconds,
        clip.trial.map50(on_screen(found, taken, frames)),
    ]


def on_screen(found: BoxTable, taken: np.ndarray, frames: int) -> BoxTable:
    """The boxes that are on screen at each of the camera's `frames`, of which some were `taken`."""
    latest = np.searchsorted(taken, np.arange(frames), side="right") - 2
    frame, row = np.nonzero(latest[:, None] == found.frame)
    return dataclasses.replace(found.select(row), frame=frame, num_frames=frames)


if __name__ == "__main__":
    flags.DEFINE_string("clip", "mot15-eth-sunnyday", "The clip to play.")
    flags.DEFINE_integer("rate", 25, "The camera's frames a second.", 1)
    flags.DEFINE_list("sizes", ["320", "480"], "The short sides that DETR sees.")
    clips.main("live", measure)
