"""The default command against `vanilla` in real weather, at one pass an image.

    python -m experiments.pixels.weather --data=WEATHER

experiments/exposure.py describes WEATHER and its two splits.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from absl import app, flags

import trust_jax
from experiments import exposure
from trust_jax.evaluation.report import markdown
from trust_jax.runs.results import BoxTable
from trust_jax.types import Image

_RUNS: dict[str, dict[str, Any]] = {
    "vanilla": {"method": "vanilla"},
    "Default": {},
    "With --fps=1": {"fps": 1},
    "With --noviews": {"views": False},
}


def detect(images: list[Image], run: Callable[[Image], np.ndarray], **options: Any) -> list[Any]:
    """Runs `detect` on a folder of the images. Rows are as `exposure.detect` gives them."""

    def function(image: Image) -> tuple[np.ndarray, ...]:
        corner, size, score, category = np.split(run(image), [2, 4, 5], axis=1)
        return np.hstack([corner, corner + size]), score[:, 0], category[:, 0].astype(int) - 1

    with tempfile.TemporaryDirectory() as folder:
        for index, image in enumerate(images):
            PIL.Image.fromarray(image).save(Path(folder, f"{index}.bmp"))
        out, options = Path(folder, "out"), options | {"classes": ["vehicle", "person"]}
        trust_jax.detect(folder, function, out, score_scale="saturating", **options)
        found = BoxTable.from_folder(out)
    corners, sizes = found.box[:, :2], found.box[:, 2:] - found.box[:, :2]
    rows = np.column_stack([corners, sizes, found.score, found.label + 1])
    return [rows[found.frame == frame] for frame in range(len(images))]


def main(_: list[str]) -> None:
    root, cache = Path(flags.FLAGS.data).expanduser(), Path(flags.FLAGS.cache).expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    run, rows = functools.partial(exposure.detect, cache), []
    for name, drives in exposure.read_drives(root, flags.FLAGS.split == "tuning"):
        examples, cells = [example for drive in drives for example in drive], []
        for options in _RUNS.values():
            found = [
                x for drive in drives for x in detect([e.plain for e in drive], run, **options)
            ]
            scores = exposure.scorer(examples, found)(np.arange(len(examples)))
            cells.append(" / ".join(f"{score:.1f}" for score in scores))
        categories = [
            box["category_id"] for x in examples for box in x.annotations if not box["iscrowd"]
        ]
        rows.append([name, " / ".join(map(str, np.bincount(categories, minlength=3)[1:])), *cells])
    print(
        "AP@0.5 of vehicles / people", markdown(["Condition", "Objects", *_RUNS], rows), sep="\n\n"
    )


if __name__ == "__main__":
    exposure.define_flags()
    app.run(main)
