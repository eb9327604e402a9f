"""What the table and figure scripts share: their flags and the usual table."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from experiments.harness import Output, run_program
from experiments.segmentation.run_cache import VERSION, RunCache
from experiments.segmentation.streams import LabelledStream
from trust_jax.cli.flags import define, parsed
from trust_jax.evaluation.report import markdown
from trust_jax.options import SegmenterSizeOptions

FLAGS = flags.FLAGS


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[Any]]


class Result(NamedTuple):
    """What a script writes: NAME.md and NAME.json from its tables, and NAME.png."""

    tables: list[Table]
    figure: Figure | None = None

    def write(self, stem: Path) -> None:
        text = "\n\n".join(markdown(*table) for table in self.tables)
        Output(text, {"version": VERSION, "tables": self.tables}, self.figure).write(stem)


class Variant(NamedTuple):
    """A method, with keywords for `run_stream`."""

    method: str
    protocol: Mapping[str, Any] = {}


def miou_table(
    runs: RunCache, rows: Mapping[str, Variant], streams: Mapping[str, LabelledStream]
) -> Table:
    """One online pass for each row and stream."""
    cells = []
    for title, (method, protocol) in rows.items():
        scores = [runs.online(method, stream, **protocol)["miou"] for stream in streams.values()]
        rate = runs.tuned(method, **protocol).get("learning_rate")
        cells.append([title, f"{rate:g}" if rate else "-", *scores, float(np.mean(scores))])
    return Table(["Method", "Rate", *streams, "Mean"], cells)


def run(name: str, study: Callable[[RunCache], Result]) -> None:
    """Runs `study` as a program."""
    flags.DEFINE_string("model", "../shared/models/segformer-b0-camvid", "The source model.")
    flags.DEFINE_string("data", "../shared/camvid", "CamVid, or the root of ACDC and Cityscapes.")
    flags.DEFINE_string("out", "out/segmentation", "For the results, and runs/ for finished runs.")
    flags.DEFINE_integer("frames", None, "Evenly spaced frames of each stream. Default: all.", 1)
    define(SegmenterSizeOptions)

    def main() -> None:
        out, size = Path(FLAGS.out), parsed(SegmenterSizeOptions).size
        runs = RunCache(FLAGS.model, Path(FLAGS.data), out / "runs", FLAGS.frames, size)
        study(runs).write(out / name)

    run_program(name, main)
