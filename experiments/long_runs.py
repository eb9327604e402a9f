"""Measures the peak memory and time of `trust-jax detect` on short and long inputs.

python -m experiments.long_runs --recording=FILE.npz --video=FILE.mp4

The inputs are those two files, repeated. Each row is a process of its own, with a warm cache.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from absl import app, flags
from tabulate import tabulate

from experiments.mimic import mimic_grounding_dino
from trust_jax.data.recording.read import Recording, load_recording
from trust_jax.data.recording.write import write_recording
from trust_jax.detection.methods import DEFAULT_METHOD
from trust_jax.runs.folder import CHECKPOINT
from trust_jax.runs.manifest import DetectManifest
from trust_jax.types import Origin

RECORDING = flags.DEFINE_string("recording", None, "A DETR recording.", required=True)
VIDEO = flags.DEFINE_string("video", None, "An MP4 file.", required=True)
METHOD = flags.DEFINE_string("method", DEFAULT_METHOD, "The adaptation method.")

# A small, occasional network leaves the rest of the pipeline to be measured.
_DETR = "--model=facebook/detr-resnet-50", "--classes=car,person", "--size=96", "--detect_every=10"


def repeat_recording(recording: Recording, count: int, path: Path) -> Path:
    frames = list(recording)
    stream = ((index / recording.fps, frames[index % len(frames)]) for index in range(count))
    write_recording(path, stream, recording.spec, Origin())
    return path


def repeat_video(video: str, repeats: int, path: Path) -> Path:
    with av.open(str(path), "w") as output, av.open(video) as template:
        stream = output.add_stream_from_template(template.streams.video[0])
        for repeat in range(repeats):
            with av.open(video) as source:
                shift = repeat * source.streams.video[0].duration
                for packet in filter(lambda packet: packet.size, source.demux(video=0)):
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    output.mux(packet)
    return path


def measure(name: str, out: Path, *arguments: object) -> tuple:
    """Returns a row of the table. A run of a few frames first fills the compilation cache."""
    program = [sys.executable, "-m", "trust_jax", "detect", f"--out={out / name}", "--overwrite"]
    program.append(f"--method={METHOD.value}")
    command = [*program, *map(str, arguments)]
    subprocess.run([*command, "--max_frames=2"], check=True, stdout=subprocess.DEVNULL)
    start = time.perf_counter()
    # Linux counts a parent's memory in its child's peak, so a small process goes between.
    report = subprocess.check_output([sys.executable, "-c", REPORT_USAGE, *command], text=True)
    seconds = time.perf_counter() - start
    kibibytes, cpu_seconds = map(float, report.split()[-2:])
    frames = sum(
        DetectManifest.read(state.parent).frames for state in (out / name).rglob(CHECKPOINT)
    )
    states = (np.load(state) for state in (out / name).rglob(CHECKPOINT))
    numbers = (array for state in states for array in state.values() if array.dtype.kind == "f")
    finite = all(np.isfinite(array).all() for array in numbers)
    return name, frames, round(kibibytes / 1024), round(seconds, 1), round(cpu_seconds, 1), finite


REPORT_USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
"""


def main(_: list[str]) -> None:
    recording, rows = load_recording(RECORDING.value), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        out = folder / "out"
        rows.append(measure("recording", out, RECORDING.value))
        for count in 10_000, 100_000:
            path = repeat_recording(recording, count, folder / "long.npz")
            rows.append(measure(f"recording of {count:,}", out, path))
        path = repeat_recording(mimic_grounding_dino(recording), 400, path)
        copies = [folder / f"{index}.npz" for index in range(57)]
        for copy in copies:
            copy.hardlink_to(path)
        rows.append(measure("57 x 400 frames x 900 queries", out, *copies))
        for repeats in 1, 10:
            path = repeat_video(VIDEO.value, repeats, folder / "long.mp4")
            rows.append(measure(f"video x {repeats}", out, path, *_DETR))
    print(
        tabulate(
            rows,
            ["Input", "Frames", "Peak MiB", "Seconds", "CPU seconds", "Finite state"],
            "github",
        )
    )


if __name__ == "__main__":
    app.run(main)
