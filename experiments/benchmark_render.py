"""Measures the speed and peak memory of `trust-jax render` at 720p, on a short and a long video.

python -m experiments.benchmark_render --recording=FILE.npz --video=FILE.mp4

The inputs are those of `benchmark_export`. Each row is a whole process, with its start-up.
"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app
from tabulate import tabulate

from experiments.benchmark_export import COPIES, FRAMES, write_run, write_video
from experiments.long_runs import REPORT_USAGE, repeat_video
from experiments.timing import describe_machine, timed

_PROGRAM = sys.executable, "-c", REPORT_USAGE, sys.executable, "-m", "trust_jax", "render"


def main(_: list[str]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        short = write_video(Path(scratch, "short.mp4"), FRAMES.value)
        for copies in 1, COPIES.value:
            frames = copies * FRAMES.value
            video = repeat_video(str(short), copies, Path(scratch, "drive.mp4"))
            run = write_run(Path(scratch, f"run{len(rows)}"), frames)
            for flags in [], ["--trails"], ["--compare"]:
                files = str(run), f"--video={video}", f"--out={scratch}/out.mp4", "--overwrite"
                command = [*_PROGRAM, *files, *flags]
                report, timing = timed(functools.partial(subprocess.check_output, command))
                kibibytes, cpu_seconds = map(float, report.split()[-2:])
                figures = frames / timing.seconds, 1000 * cpu_seconds / frames, kibibytes / 1024
                rows.append([" ".join(["render", *flags]), frames, *figures])
    headers = "Command", "Frames", "Frames a second", "CPU ms a frame", "Peak MiB"
    print(tabulate(rows, headers, "github", floatfmt=".1f"), describe_machine(), sep="\n")


if __name__ == "__main__":
    app.run(main)
