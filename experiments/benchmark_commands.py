"""Times each command from the shell and from Python, on a recording and on a long repeat of it.

python -m experiments.benchmark_commands --recording=FILE.npz --labels=FILE.json --video=FILE.mp4

A shell time is a whole process, with a warm compilation cache. A Python time is the same call in a
process that has made it before, so it leaves out start-up. The labels are COCO, with `frame_id`.
"""

import functools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from absl import app, flags
from tabulate import tabulate

from experiments.long_runs import RECORDING, VIDEO, repeat_recording
from experiments.timing import describe_machine, median_timing
from trust_jax import load_recording, make_adapter, read_video, run, smooth
from trust_jax.data.formats.registry import WRITERS, Writer
from trust_jax.evaluation import export
from trust_jax.jobs.detect import detect
from trust_jax.jobs.evaluate import evaluate
from trust_jax.models.segmenter import DEFAULT_MODEL
from trust_jax.options import EvaluateOptions

LABELS = flags.DEFINE_string("labels", None, "The recording's labels.", required=True)
COPIES = flags.DEFINE_integer("copies", 10, "How many times the long input repeats the recording.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Runs to take the median of, on the short input.")
ONLY = flags.DEFINE_string(
    "only", "", "Time just the jobs whose name matches. evaluate and export need detect."
)
SEGMENTER = flags.DEFINE_string("segmenter", DEFAULT_MODEL, "The model for segment.")

_DETR = "facebook/detr-resnet-50"


class Workload(NamedTuple):
    """The same work as a command's arguments and as a call. Either may be missing."""

    name: str
    arguments: list[object] | None = None
    call: Callable[[], object] | None = None
    status: int = 0


def repeat_labels(path: Path, frames: int, copies: int, out: Path) -> Path:
    document = json.loads(path.read_text(encoding="utf-8"))
    frame_of = {image["id"]: image["frame_id"] for image in document["images"]}
    document["images"] = [{"id": frame, "frame_id": frame} for frame in range(frames * copies)]
    document["annotations"] = [
        box
        | {"image_id": copy * frames + frame_of[box["image_id"]]}
        | {"track_id": f"{copy}/{box.get('track_id')}"}
        for copy in range(copies)
        for box in document["annotations"]
    ]
    out.write_text(json.dumps(document), encoding="utf-8")
    return out


def answers(out: Path) -> Iterator[Workload]:
    arguments = ["detect", VIDEO.value, f"--out={out}"]
    yield Workload("--help", ["detect", "--help"])
    yield Workload("A bad flag", [*arguments, "--threshold=5"], status=2)
    yield Workload("An unknown method", [*arguments, "--method=none"], status=1)
    yield Workload("A missing file", [*arguments, "missing.mp4"], status=1)
    yield Workload("read_video", call=lambda: sum(1 for _ in read_video(VIDEO.value)))


def slow_jobs(recording: Path, labels: Path, scratch: Path) -> Iterator[Workload]:
    """A network or a search dominates these. On two frames, what shows is their start-up."""
    for clip in "a", "b":
        shutil.copyfile(recording, scratch / f"{clip}.npz")
        shutil.copyfile(labels, scratch / f"{clip}.json")
    inputs = scratch / "a.npz", scratch / "b.npz", f"--labels={scratch}", "--trials=8"
    yield Workload(
        "tune, 8 trials on 2 copies", ["tune", *inputs, f"--out={scratch}/t/t", "--overwrite"]
    )
    for command, model in ("detect", _DETR), ("record", _DETR), ("segment", SEGMENTER.value):
        options = f"--model={model}", "--max_frames=2", f"--out={scratch / command}", "--overwrite"
        yield Workload(f"{command}, 2 frames of video", [command, VIDEO.value, *options])


def replays(recording: Path, labels: Path, out: Path) -> Iterator[Workload]:
    adapter = make_adapter()
    yield Workload("run", call=lambda: run(adapter, load_recording(recording)))
    yield Workload("run, smooth", call=lambda: smooth(run(adapter, load_recording(recording))[1]))
    for offline in ["--offline"], []:
        arguments = ["detect", recording, f"--out={out}", "--overwrite", *offline]
        call = functools.partial(
            detect, recording, None, out, offline=bool(offline), overwrite=True
        )
        yield Workload(" ".join(["detect", *offline]), arguments, call)
    call = functools.partial(evaluate, out, EvaluateOptions(labels=labels))
    yield Workload("evaluate", ["evaluate", out, f"--labels={labels}"], call)
    for name in (name for name, writer in WRITERS.items() if isinstance(writer, Writer)):
        arguments = ["export", out, f"--format={name}", f"--out={out / name}", "--overwrite"]
        call = functools.partial(
            export.export, out, out / name, name, export.Options(overwrite=True)
        )
        yield Workload(f"export, {name}", arguments, call)


def seconds(job: Workload, repeats: int, warm_up: bool) -> list[float | None]:
    """Returns the time from the shell and from Python."""

    def command() -> None:
        program = [sys.executable, "-m", "trust_jax", *map(str, job.arguments or ())]
        done = subprocess.run(program, capture_output=True, text=True)
        if done.returncode != job.status:
            raise RuntimeError(done.stderr)

    times = []
    for work in job.arguments and command, job.call:
        if work and warm_up:
            work()
        times.append(median_timing(work, repeats).seconds if work else None)
    return times


def chosen(*jobs: Workload) -> list[Workload]:
    return [job for job in jobs if re.search(ONLY.value, job.name)]


def main(_: list[str]) -> None:
    short, labels, copies = Path(RECORDING.value), Path(LABELS.value), COPIES.value
    recording = load_recording(short)
    frames = len(recording)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        long = repeat_recording(recording, frames * copies, Path(scratch, "long.npz"))
        long_labels = repeat_labels(labels, frames, copies, Path(scratch, "long.json"))
        jobs = chosen(*answers(out), *replays(short, labels, out))
        rows = {job.name: seconds(job, REPEATS.value, warm_up=True) for job in jobs}
        for job in chosen(*replays(long, long_labels, out)):
            rows[job.name] += seconds(job, 1, warm_up=False)
        (pair := Path(scratch, "pair")).mkdir()
        for job in chosen(*slow_jobs(short, labels, pair)):
            rows[job.name] = seconds(job, 1, warm_up=True)
    sizes = (f"{way}, {n:,}" for n in (frames, frames * copies) for way in ("Shell", "Python"))
    table = [[name, *times] for name, times in rows.items()]
    print(
        tabulate(table, ["Seconds", *sizes], "github", floatfmt=".2f"), describe_machine(), sep="\n"
    )


if __name__ == "__main__":
    app.run(main)
