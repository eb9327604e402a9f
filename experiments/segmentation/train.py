"""Supervised training: a source model, or TTAP's warm-up.

python -m experiments.segmentation.train --model=M --images=I --labels=L --out=O --from_scratch
python -m experiments.segmentation.train --model=M --images=I --labels=L --out=O --warm_up
"""

import dataclasses
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import PIL.Image
from absl import flags
from PIL.Image import Resampling

from experiments.harness import run_program
from experiments.segmentation.streams import DriftedSample, LabelledStream
from trust_jax.cli.flags import define, parsed
from trust_jax.data.masks import Mask, Sample, list_samples
from trust_jax.data.storage import check_writable
from trust_jax.errors import InputError
from trust_jax.evaluation.mask_protocols import batches
from trust_jax.iterators import prefetch, progress
from trust_jax.models.segmenter import FreshWeights, Segmenter, SegmenterFiles, save_segmenter
from trust_jax.options import SegmenterSizeOptions
from trust_jax.segmentation.methods import make_segmentation_adapter
from trust_jax.segmentation.state import adapted_segmenter
from trust_jax.segmentation.steps import oracle_step
from trust_jax.types import Image

FLAGS = flags.FLAGS

WARM_UP_IMAGES = 2095
_MIN_CROP = 0.6
_BRIGHTNESS_JITTER = 0.15


def train(
    segmenter: Segmenter, samples: list[Sample], *, epochs: int, batch_size: int, rate: float
) -> Segmenter:
    """AdamW with a linearly falling rate, on random crops, flips and brightness."""
    settings = {"normalisation": "batch", "weight_decay": 0.01}
    state = make_segmentation_adapter("single", **settings).init(segmenter)
    stream, random = _stream(segmenter, samples), np.random.default_rng(0)
    pairs = (
        _augmented(*pair, segmenter.spec.shape, random)
        for epoch in range(epochs)
        for pair in stream.shuffled(epoch)
    )
    total = math.ceil(epochs * len(samples) / batch_size)
    steps = progress(prefetch(batches(pairs, batch_size)), total, "Training", unit="step")
    for index, (images, labels) in enumerate(steps):
        now = jnp.float32(rate * (1 - index / total))
        state = state._replace(settings=dataclasses.replace(state.settings, learning_rate=now))
        state, _ = oracle_step(state, images, labels)
    return adapted_segmenter(state)


def warm_up(segmenter: Segmenter, samples: list[Sample]) -> Segmenter:
    """TTAP's released warm-up: one pass in order, training all weights and random prompts."""
    adapter = make_segmentation_adapter(
        "single", prompt="ttap", learning_rate=1e-5, l2_penalty=1e-4
    )
    neutral, fresh = adapter.init(segmenter).source, FreshWeights.seeded(1)
    outputs = {
        name: jnp.asarray(fresh.take("weight", *value.shape))
        for name, value in neutral.prompts.items()
        if name.startswith("up.") and name.endswith("kernel")
    }
    state = adapter.init(neutral._replace(prompts=neutral.prompts | outputs))
    stream = _stream(segmenter, samples[:WARM_UP_IMAGES])
    for image, labels in progress(prefetch(stream), len(stream.frames), "Warming up"):
        state, _ = oracle_step(state, image, labels)
    return adapted_segmenter(state)


def _stream(segmenter: Segmenter, samples: list[Sample]) -> LabelledStream:
    return LabelledStream(tuple(map(DriftedSample, samples)), segmenter.spec.label_scheme)


def _augmented(
    image: Image, labels: Mask, shape: tuple[int, int], random: np.random.Generator
) -> tuple[Image, Mask]:
    sides = np.array(labels.shape[::-1])
    crop = sides * random.uniform(_MIN_CROP, 1)
    corner = random.uniform(0, sides - crop)
    box, direction = (*corner, *(corner + crop)), random.choice([-1, 1])
    image, labels = (
        np.asarray(PIL.Image.fromarray(array).resize(shape[::-1], how, box))[:, ::direction]
        for array, how in ((image, Resampling.BILINEAR), (labels, Resampling.NEAREST))
    )
    gain = 1 + random.uniform(-_BRIGHTNESS_JITTER, _BRIGHTNESS_JITTER)
    return (image * gain).clip(0, 255).astype(np.uint8), labels


def _main() -> None:
    out = Path(FLAGS.out)
    check_writable(out)
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty. Choose another --out.")
    samples = list_samples(Path(FLAGS.images), Path(FLAGS.labels))
    files = SegmenterFiles(FLAGS.model, parsed(SegmenterSizeOptions).size)
    model = files.untrained() if FLAGS.from_scratch else files.load()
    schedule = {"epochs": FLAGS.epochs, "batch_size": FLAGS.batch_size, "rate": FLAGS.learning_rate}
    trained = warm_up(model, samples) if FLAGS.warm_up else train(model, samples, **schedule)
    save_segmenter(trained, out)


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "The model to start from.", required=True)
    flags.DEFINE_string(
        "images", None, "A folder, or a split such as leftImg8bit/train.", required=True
    )
    flags.DEFINE_string("labels", None, "Their labels, such as gtFine/train.", required=True)
    flags.DEFINE_string("out", None, "A new folder for the trained model.", required=True)
    flags.DEFINE_bool("from_scratch", False, "Take only the configuration files of --model.")
    flags.DEFINE_bool("warm_up", False, "Run TTAP's warm-up, whose schedule is fixed.")
    flags.DEFINE_integer("epochs", 40, "Passes over the images.", 1)
    flags.DEFINE_integer("batch_size", 8, "Images to a step.", 1)
    flags.DEFINE_float("learning_rate", 6e-4, "The first step's.", 0, 1)
    flags.mark_bool_flags_as_mutual_exclusive(["from_scratch", "warm_up"])
    define(SegmenterSizeOptions)
    run_program("train", _main)
