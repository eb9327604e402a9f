"""Measures the speed and peak memory of `trust-jax export` at 720p, on a short and a long video.

python -m experiments.benchmark_export --recording=FILE.npz --video=FILE.mp4

The video is resized to 1280x720 and repeated, and so are the recording's boxes. Each row is a whole
process, with its start-up.
"""

import itertools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
from absl import app, flags
from tabulate import tabulate

from experiments.long_runs import RECORDING, REPORT_USAGE, VIDEO, repeat_video
from experiments.timing import describe_machine, timed
from trust_jax import detect, load_recording, read_video

FRAMES = flags.DEFINE_integer("frames", 300, "The length of the short video.")
COPIES = flags.DEFINE_integer("copies", 10, "How many times the long video repeats it.")

_SIZE = 1280, 720
_CASES = ("yolo", 1), ("coco_dataset", 1), ("cvat", 1), ("yolo", 10), ("csv", 1)


def write_video(path: Path, frames: int) -> Path:
    images = itertools.chain.from_iterable(map(read_video, itertools.repeat(VIDEO.value)))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = _SIZE
        for _, image in itertools.islice(images, frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image).reformat(*_SIZE)))
        container.mux(stream.encode())
    return path


def write_run(out: Path, frames: int) -> Path:
    recording = load_recording(RECORDING.value)
    given, order = next(recording.chunks(len(recording))), np.arange(frames) % len(recording)
    np.savez(
        path := out.with_suffix(".npz"),
        boxes=given.boxes[order] * np.tile(np.divide(_SIZE, recording.image_sizes[0]), 2),
        scores=given.scores[order],
        class_probs=given.class_probs[order],
        class_names=recording.spec.class_names,
        image_size=_SIZE,
        fps=30,
    )
    detect(path, None, out)
    return out


def measure(frames: int, *arguments: object) -> tuple[float, float, float]:
    """Returns frames a second, milliseconds of CPU for each, and the peak memory in MiB."""
    command = [sys.executable, "-m", "trust_jax", "export", *map(str, arguments)]
    wrapped = [sys.executable, "-c", REPORT_USAGE, *command]
    report, timing = timed(lambda: subprocess.check_output(wrapped, text=True))
    kibibytes, cpu_seconds = map(float, report.split()[-2:])
    return frames / timing.seconds, 1000 * cpu_seconds / frames, kibibytes / 1024


def main(_: list[str]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        short, out = write_video(Path(scratch, "short.mp4"), FRAMES.value), Path(scratch, "out")
        for copies in 1, COPIES.value:
            frames = copies * FRAMES.value
            video = repeat_video(str(short), copies, Path(scratch, "drive.mp4"))
            run = write_run(Path(scratch, f"run{len(rows)}"), frames)
            for name, every in _CASES:
                chosen = f"--format={name}", f"--every={every}", f"--video={video}"
                figures = measure(frames, run, *chosen, f"--out={out / name}")
                rows.append([name, every, frames, *figures])
                shutil.rmtree(out)
    headers = "Format", "--every", "Frames", "Frames a second", "CPU ms a frame", "Peak MiB"
    print(tabulate(rows, headers, "github", floatfmt=".1f"), describe_machine(), sep="\n")


if __name__ == "__main__":
    app.run(main)
