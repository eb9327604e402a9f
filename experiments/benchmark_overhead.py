"""Measures what `detect` adds to DETR's own time: decoding, exposure, adapting, drawing, encoding.

python -m experiments.benchmark_overhead VIDEO...

Each video is timed as it is, and in 1080p under fog, where the exposure stage works on every pixel.
"The rest" is all of `detect --exposure`, with the network's answers handed in. Times are
CPU time summed over threads, so nothing hides behind the network on an idle core.
"""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import PIL.Image
from absl import app, flags
from tabulate import tabulate

from experiments.timing import describe_machine, timed
from trust_jax import FrameOutputs, read_video
from trust_jax.data.drift import drifting
from trust_jax.data.video.write import VideoWriter
from trust_jax.jobs.detect import detect
from trust_jax.models.detector import Detector, load_detector

SIZE = flags.DEFINE_integer("size", None, "The short side that DETR sees. Default: its own.")
NETWORK_FRAMES = flags.DEFINE_integer("network_frames", 6, "Frames that the network runs on.")
FRAMES = flags.DEFINE_integer("frames", 100, "Frames that the rest runs on.")

_MODEL = "facebook/detr-resnet-50"


class Echo:
    """Resizes as the detector does, and then repeats its answers, forwards and back."""

    def __init__(self, detector: Detector, answers: list[FrameOutputs]) -> None:
        self.spec, self.prepare = detector.spec, detector.prepare
        self.origin = detector.origin
        self._answers = itertools.cycle(answers + answers[-2:0:-1])

    def infer(self, frame: Any) -> FrameOutputs:
        return next(self._answers)._replace(time=frame.time)


def in_fog(video: Path, out: Path) -> Path:
    frames = list(itertools.islice(read_video(video), FRAMES.value))
    writer = VideoWriter(out, 1 / frames[1][0])
    for time, image in drifting(frames, "fog", len(frames)):
        large = PIL.Image.fromarray(image).resize((1920, 1080))
        writer.write(time, np.asarray(large))
    writer.close()
    return out


def measure(detector: Detector, video: Path, out: Path) -> list[Any]:
    frames = list(itertools.islice(read_video(video), NETWORK_FRAMES.value))
    prepared = [detector.prepare(image, time) for time, image in frames]
    jax.block_until_ready(detector.infer(prepared[0]))
    answers, timing = timed(lambda: jax.block_until_ready(list(map(detector.infer, prepared))))
    network = timing.cpu_seconds / len(frames)

    def run(count: int) -> int:
        return detect(
            video, Echo(detector, answers), out, max_frames=count, exposure=True, overwrite=True
        )[out]

    run(2)  # Compiles everything.
    count, timing = timed(lambda: run(FRAMES.value))
    rest = timing.cpu_seconds / count
    height, width, _ = frames[0][1].shape
    return [f"{width}x{height}", round(1000 * network), round(1000 * rest), f"{rest / network:.1%}"]


def main(arguments: list[str]) -> None:
    detector, rows = load_detector(_MODEL, size=SIZE.value), []
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        for video in map(Path, arguments[1:]):
            rows.append([video, *measure(detector, video, out)])
            rows.append(
                ["in fog", *measure(detector, in_fog(video, Path(scratch, "fog.mp4")), out)]
            )
    titles = "Video", "Size", "Network, ms", "The rest, ms", "Added"
    print(tabulate(rows, titles, "github"), describe_machine(), sep="\n")


if __name__ == "__main__":
    app.run(main)
