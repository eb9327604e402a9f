"""Measures what the detectors' exposure stage does to DETR on real weather.

    python -m experiments.exposure --data=WEATHER

Each folder of WEATHER has images/ and a COCO labels.json with the classes vehicle and person. It is
either a drive at one frame a second, named like night-10082223, or unrelated stills, named like
fog. The constants were chosen on --split=tuning: the first two drives of each condition, and the
stills at even places.
"""

import contextlib
import functools
import hashlib
import io
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import PIL.Image
from absl import app, flags
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from experiments.reference_detector import ReferenceDetector
from trust_jax.evaluation.report import markdown
from trust_jax.filters import exposure
from trust_jax.models.checkpoint import ModelCheckpoint
from trust_jax.models.detector import Detector, load_detector
from trust_jax.types import Image

_MODEL, _SHORT_SIDE = "facebook/detr-resnet-50", 512
_CATEGORIES = {"car": 1, "truck": 1, "bus": 1, "person": 2}
_TUNING_DRIVES = 2
_RESAMPLES = 1000
_WORTH_COMPILING = 3  # Images of one size.
_SEEN_SHAPES: Counter[tuple[int, ...]] = Counter()


class Example(NamedTuple):
    """An image with its COCO annotations."""

    plain: Image
    annotations: list[dict[str, Any]]


def read_drives(root: Path, tuning: bool) -> Iterator[tuple[str, list[list[Example]]]]:
    """Yields each condition's name and its images in one of the two splits, drive by drive."""
    conditions = defaultdict(list)
    for path in sorted(root.glob("*/labels.json")):
        conditions[path.parent.name.split("-")[0]].append(path.parent)
    for name, folders in conditions.items():
        if len(folders) == 1:
            yield name, [_read(folders[0], slice(0 if tuning else 1, None, 2))]
        else:
            drives = folders[:_TUNING_DRIVES] if tuning else folders[_TUNING_DRIVES:]
            yield name, [_read(drive, slice(None)) for drive in drives]


def _read(folder: Path, part: slice) -> list[Example]:
    labels = json.loads((folder / "labels.json").read_bytes())
    entries = labels["images"][part]
    images = [np.asarray(PIL.Image.open(folder / "images" / e["file_name"])) for e in entries]
    return [
        Example(image, [a for a in labels["annotations"] if a["image_id"] == entry["id"]])
        for entry, image in zip(entries, images, strict=True)
    ]


@functools.cache
def _own_detector() -> Detector:
    return load_detector(_MODEL, _CATEGORIES, size=_SHORT_SIDE)


@functools.cache
def _reference_detector() -> ReferenceDetector:
    """transformers' DETR, which equals ours but need not compile for each of a hundred sizes."""
    sides = _own_detector().preprocessor.target_shape  # Also downloads it.
    detector = ReferenceDetector(ModelCheckpoint(_MODEL).folder, list(_CATEGORIES))
    detector.images.size = type(detector.images.size)(
        shortest_edge=sides.short, longest_edge=sides.long
    )
    return detector


def detect(cache: Path, image: Image) -> np.ndarray:
    """Returns rows of x, y, width, height, score and category. Equal pixels share one pass."""
    path = cache / f"{hashlib.sha256(image.tobytes()).hexdigest()}.npy"
    if not path.exists():
        _SEEN_SHAPES[image.shape] += 1
        is_common = _SEEN_SHAPES[image.shape] > _WORTH_COMPILING
        found = jax.device_get((_own_detector if is_common else _reference_detector)()(image))
        corners, sizes = found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]
        categories = np.array(list(_CATEGORIES.values()))[found.class_probs.argmax(-1)]
        np.save(path, np.column_stack([corners, sizes, found.scores, categories]))
    return np.load(path)


def scorer(examples: list[Example], found: list[np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from a choice of examples to pycocotools' AP@0.5 of each category."""
    categories, truth = sorted(set(_CATEGORIES.values())), COCO()
    boxes = [box | {"image_id": i} for i, e in enumerate(examples) for box in e.annotations]
    truth.dataset = {
        "images": [{"id": index} for index in range(len(examples))],
        "categories": [{"id": category} for category in categories],
        "annotations": [box | {"id": number} for number, box in enumerate(boxes, 1)],
    }
    rows = np.concatenate([np.insert(boxes, 0, i, axis=1) for i, boxes in enumerate(found)])
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        coco = COCOeval(truth, truth.loadRes(rows), "bbox")
        coco.params.iouThrs, coco.params.maxDets = np.array([0.5]), [100]
        coco.params.areaRng = coco.params.areaRng[:1]
        coco.evaluate()
    matches = np.reshape(coco.evalImgs, (len(categories), -1))

    def score(chosen: np.ndarray) -> np.ndarray:
        coco.evalImgs = matches[:, chosen].ravel().tolist()
        with contextlib.redirect_stdout(io.StringIO()):
            coco.accumulate()
        return 100 * coco.eval["precision"][0, :, :, 0, 0].mean(0)

    return score


def compare(drives: list[list[Example]], run: Callable[[Image], np.ndarray]) -> list[str]:
    """Returns the images changed, and each category's AP with a paired bootstrap over images."""
    examples = [example for drive in drives for example in drive]
    after = [
        image
        for drive in drives
        for _, image in exposure.corrected(
            enumerate(e.plain for e in drive), **exposure.FOR_DETECTORS
        )
    ]
    count = len(examples)
    changed = sum(not np.array_equal(e.plain, x) for e, x in zip(examples, after, strict=True))
    if not changed:
        return [f"0 of {count}", "the same", "the same"]
    plain = scorer(examples, [run(example.plain) for example in examples])
    corrected = scorer(examples, list(map(run, after)))
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    intervals = np.percentile([corrected(draw) - plain(draw) for draw in draws], [2.5, 97.5], 0)
    scores = zip(plain(np.arange(count)), corrected(np.arange(count)), *intervals, strict=True)
    return [
        f"{changed} of {count}",
        *(
            f"{a:.1f} to {b:.1f}: {b - a:+.1f} [{low:+.1f}, {high:+.1f}]"
            for a, b, low, high in scores
        ),
    ]


def main(_: list[str]) -> None:
    root, cache = Path(flags.FLAGS.data).expanduser(), Path(flags.FLAGS.cache).expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    rows = [
        [name, *compare(drives, functools.partial(detect, cache))]
        for name, drives in read_drives(root, flags.FLAGS.split == "tuning")
    ]
    if not rows:
        raise app.UsageError(f"No folder of {root} has a labels.json. Choose another with --data.")
    print(markdown(["Condition", "Images changed", "Vehicles", "People"], rows))


def define_flags() -> None:
    flags.DEFINE_string("data", None, "The folder of labelled images.", required=True)
    flags.DEFINE_enum("split", "held_out", ["held_out", "tuning"], "Which images to score.")
    flags.DEFINE_string("cache", "out/experiments/exposure", "Keeps the detector's answers.")


if __name__ == "__main__":
    define_flags()
    app.run(main)
