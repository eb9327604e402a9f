"""Runs an experiment as a program, and writes its output files."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import app, flags
from matplotlib.figure import Figure

import trust_jax
from trust_jax.data.storage import write_json
from trust_jax.errors import InputError

VERSION = 1


class Output(NamedTuple):
    """What a study writes, as NAME.md, NAME.json and, with a figure, NAME.png."""

    markdown: str
    details: Mapping[str, Any]
    figure: Figure | None

    def write(self, stem: Path) -> None:
        """Also prints the Markdown. Of several hosts, only the first writes."""
        if jax.process_index() != 0:
            return
        run = {
            "command": sys.argv[1:],
            "versions": {module.__name__: module.__version__ for module in (trust_jax, jax)},
            "devices": [device.device_kind for device in jax.devices()],
        }
        write_json(stem.with_suffix(".json"), {"version": VERSION, **run, **self.details})
        stem.with_suffix(".md").write_text(self.markdown + "\n", encoding="utf-8")
        if self.figure:
            self.figure.savefig(stem.with_suffix(".png"), dpi=120)
        print(f"{self.markdown}\n\nWrote {stem}.*")


def run_program(name: str, main: Callable[[], object]) -> None:
    """Runs `main` as an absl program that takes only flags. Bad input becomes one line."""

    def guarded(argv: list[str]) -> None:
        if argv[1:]:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}. Give it with a flag.")
        try:
            main()
        except (InputError, flags.Error) as error:
            sys.exit(f"{name}: {error}")

    app.run(guarded)
