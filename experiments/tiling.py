"""Measures what tiles find that the whole image does not, on frames of a labelled video.

    python -m experiments.tiling --clip=CLIPS/clips/mot17-04 --tile_size=320

The clip's folder holds video.mp4 and labels.json. The obvious rival, enlarging the whole image,
is measured too.
"""

import functools
from pathlib import Path

import jax
import numpy as np
from absl import app, flags
from tabulate import tabulate

from experiments import timing
from experiments.clips import read_labels
from trust_jax import load_detector, read_video
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Scorer
from trust_jax.models.detector import Detector
from trust_jax.runs.results import BoxTable
from trust_jax.types import Image

FLAGS = flags.FLAGS

_COLUMNS = ["Size", "Tile", "mAP@0.5", "mAP", "Found", "Missed", "False", "CPU s a frame"]


def measure(detector: Detector, images: dict[int, Image], scorer: Scorer) -> list[float]:
    """Scores the detector's own rows. Objects and false boxes count at its confident score."""

    def detect(image: Image) -> tuple[np.ndarray, ...]:
        outputs = jax.device_get(detector(image))
        return outputs.boxes, outputs.scores, outputs.class_probs.argmax(-1)

    runs = [timing.timed(functools.partial(detect, image)) for image in images.values()]
    columns = map(np.concatenate, zip(*(rows for rows, _ in runs), strict=True))
    frame = np.repeat(list(images), detector.spec.num_queries)
    untracked = np.full_like(frame, -1)
    rows = BoxTable(detector.spec.class_names, max(images) + 1, frame, *columns, untracked)
    precision = scorer.precision(rows)
    shown = scorer.matches(rows.select(rows.score >= detector.spec.score_scale.confident)).values()
    found = sum((x.matched & ~x.ignored)[:, 0].sum() for x in shown)
    false = sum((~x.matched & ~x.ignored)[:, 0].sum() for x in shown)
    missed = sum(len(x.object_frame) for x in shown) - found
    seconds = float(np.median([cost.cpu_seconds for _, cost in runs]))
    return [precision.map50, precision.map, found, missed, false, seconds]


def main(_: list[str]) -> None:
    labels = read_labels(Path(FLAGS.clip, "labels.json"))
    labels = labels.select(labels.frames % FLAGS.every == 0)
    frames = enumerate(read_video(Path(FLAGS.clip, "video.mp4")))
    images = {index: image for index, (_, image) in frames if index in labels.frames}
    scorer = Scorer(Alignment(labels, FLAGS.classes, max(images) + 1))
    table = []
    for size, tile in [(FLAGS.size, None), (FLAGS.enlarged, None), (FLAGS.size, FLAGS.tile_size)]:
        detector = load_detector(FLAGS.model, FLAGS.classes, size=size, tile_size=tile)
        table.append([size, tile, *measure(detector, images, scorer)])
    print(f"{len(images)} frames. {timing.describe_machine()}\n")
    print(tabulate(table, _COLUMNS, "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    flags.DEFINE_string("clip", None, "A folder with video.mp4 and labels.json.", required=True)
    flags.DEFINE_list("classes", ["person", "car", "truck"], "What to look for.")
    flags.DEFINE_string("model", "facebook/detr-resnet-50", "A Hugging Face id or a folder.")
    flags.DEFINE_integer("tile_size", 320, "A tile's side, in pixels of the video.")
    flags.DEFINE_integer("size", 480, "The short side at which the network sees each view.")
    flags.DEFINE_integer("enlarged", 800, "The short side for the rival.")
    flags.DEFINE_integer("every", 6, "Scores one frame in so many.", lower_bound=1)
    app.run(main)
