"""Checks the detectors against transformers on this machine's accelerator, and times both.

    python -m experiments.accelerators.check [--models=facebook/detr-resnet-50,tiny]

It prints a report in Markdown. The exit status is 1 if the float32 answers differ. Each library
has the device to itself, in a fresh process, so they are imported inside the functions.
"""

import contextlib
import importlib.metadata
import io
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags
from tabulate import tabulate

from experiments import benchmark_detectors as benchmark
from experiments import timing

_GOAL = 3
_COLUMNS = [
    "Model", "dtype", "transformers (ms)", "trust-jax (ms)", "Speed-up", "Same answers",
    "Batch", "In a batch (ms)", "Rows as when alone",
]  # fmt: skip


class Batched(NamedTuple):
    """A batch of the size that suits the device: its first frame's answer, and a frame's time."""

    answer: dict[str, np.ndarray]
    size: int
    seconds: float
    device: str


class Result(NamedTuple):
    """One model in one dtype."""

    row: list[Any]
    errors: str
    devices: str
    has_failed: bool


def run_peer(folder: Path, image: np.ndarray, repeats: int, dtype: str) -> benchmark.Run:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
        return benchmark.run_peer(folder, image, repeats)


def run_batched(folder: Path, image: np.ndarray, repeats: int, dtype: str) -> Batched:
    import jax

    from trust_jax import load_detector

    detector = load_detector(folder, benchmark.CLASSES, dtype=dtype)
    images = [np.roll(image, 16 * index, axis=1) for index in range(detector.batch_size)]

    def run() -> Any:
        return jax.device_get(detector.infer_batch(list(map(detector.prepare, images))))

    first = jax.tree.map(lambda rows: rows[0], run())._asdict()
    seconds = timing.median_timing(run, repeats).seconds / len(images)
    return Batched(first, len(images), seconds, jax.devices()[0].device_kind)


def check(model: str, size: tuple[int, int], repeats: int) -> list[Result]:
    """Speed is compared in the same dtype, and answers with transformers' in float32."""
    results, exact = [], None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        image = timing.in_fresh_process(benchmark.prepare, model, folder, size)
        for dtype in "float32", "bfloat16":
            peer, ours, batched = (
                timing.in_fresh_process(run, folder, image, repeats, dtype)
                for run in (run_peer, benchmark.run_product, run_batched)
            )
            exact = exact or peer.answer
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                agrees = benchmark.report_errors(ours.answer, exact, folder, image, dtype)
            scores, boxes = benchmark.row_errors(batched.answer, ours.answer)
            alike = (scores <= benchmark.MAX_SCORE_ERROR) & (boxes <= benchmark.MAX_BOX_ERROR)
            theirs, alone = peer.frame.seconds, ours.frame.seconds
            verdict = "Yes" if agrees else "No"
            row = [model, dtype, 1e3 * theirs, 1e3 * alone, theirs / alone, verdict]
            row += [batched.size, 1e3 * batched.seconds, f"{alike.sum()} of {len(alike)}"]
            errors = f"- {model}, {dtype}. {' '.join(printed.getvalue().split())}"
            devices = f"trust-jax ran on {batched.device}, and transformers on {peer.device}."
            results.append(Result(row, errors, devices, dtype == "float32" and not agrees))
    return results


def report(results: list[Result], size: tuple[int, int]) -> str:
    names = "trust-jax", "jax", "torch", "transformers"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    return "\n\n".join(
        [
            f"{results[0].devices} The host has {timing.describe_machine()}. Versions: {versions}.",
            f"Times are medians for a {size[0]}x{size[1]} frame, from its pixels to its boxes on "
            f"the host. On an accelerator, the goal is a speed-up of {_GOAL} in bfloat16.",
            tabulate([each.row for each in results], _COLUMNS, "pipe", floatfmt=".1f"),
            "Differences from transformers in float32, which bfloat16 is not expected to equal:",
            "\n".join(each.errors for each in results),
        ]
    )


def main(_: list[str]) -> int:
    options = flags.FLAGS
    size = options.width, options.height
    results = [each for model in options.models for each in check(model, size, options.repeats)]
    print(report(results, size))
    return int(any(each.has_failed for each in results))


if __name__ == "__main__":
    flags.DEFINE_list("models", ["facebook/detr-resnet-50", "tiny"], "Ids, folders or shapes.")
    flags.DEFINE_integer("width", 1280, "Of the image.", lower_bound=1)
    flags.DEFINE_integer("height", 800, "Of the image.", lower_bound=1)
    flags.DEFINE_integer("repeats", 10, "Timed runs, after the first.", lower_bound=1)
    app.run(main)
