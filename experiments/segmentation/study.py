"""What the table and figure scripts share: flags, the usual table, and output files."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

from experiments.segmentation.lab import VERSION, Lab
from experiments.segmentation.streams import Stream
from trust_jax.cli.flags import define, parsed
from trust_jax.data.storage import write_json
from trust_jax.errors import InputError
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


class Row(NamedTuple):
    """A method, with keywords for `run_stream`."""

    method: str
    protocol: Mapping[str, Any] = {}


def miou_table(lab: Lab, rows: Mapping[str, Row], streams: Mapping[str, Stream]) -> Table:
    """One online pass for each row and stream."""
    cells = []
    for title, (method, protocol) in rows.items():
        scores = [lab.online(method, stream, **protocol)["miou"] for stream in streams.values()]
        rate = lab.tuned(method, **protocol).get("learning_rate")
        cells.append([title, f"{rate:g}" if rate else "-", *scores, float(np.mean(scores))])
    return Table(["Method", "Rate", *streams, "Mean"], cells)


def write(result: Result, stem: Path) -> None:
    """Saves and prints a result."""
    content = {"version": VERSION, "command": sys.argv[1:], "tables": result.tables}
    write_json(stem.with_suffix(".json"), content)
    text = "\n\n".join(markdown(*table) for table in result.tables)
    stem.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    if result.figure:
        result.figure.savefig(stem.with_suffix(".png"), dpi=120)
    print(text)


def run_program(main: Callable[[], object]) -> None:
    """Runs `main` as an absl program that takes only flags. Bad input becomes one line."""

    def guarded(argv: list[str]) -> None:
        if argv[1:]:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
        try:
            main()
        except InputError as error:
            sys.exit(str(error))

    app.run(guarded)


def run(name: str, study: Callable[[Lab], Result]) -> None:
    """Runs `study` as a program."""
    flags.DEFINE_string("model", "../shared/models/segformer-b0-camvid", "The source model.")
    flags.DEFINE_string("data", "../shared/camvid", "CamVid, or the root of ACDC and Cityscapes.")
    flags.DEFINE_string("out", "out/segmentation", "For the results, and runs/ for finished runs.")
    flags.DEFINE_integer("frames", None, "Evenly spaced frames of each stream. Default: all.", 1)
    define(SegmenterSizeOptions)

    def main() -> None:
        out = Path(FLAGS.out)
        lab = Lab(
            FLAGS.model,
            Path(FLAGS.data),
            out / "runs",
            FLAGS.frames,
            parsed(SegmenterSizeOptions).size,
        )
        write(study(lab), out / name)

    run_program(main)
