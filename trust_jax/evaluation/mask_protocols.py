"""How a segmentation method meets labelled streams: online, episodic or continual."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trust_jax.data.masks import Mask
from trust_jax.errors import InputError
from trust_jax.evaluation.mask_scores import Tally
from trust_jax.segmentation.state import State
from trust_jax.segmentation.steps import detailed_step, oracle_step
from trust_jax.types import Image

LabelledStream = Iterable[tuple[Image, Mask]]


def run_stream(
    state: State,
    stream: LabelledStream,
    *,
    batch_size: int = 1,
    episodic: bool = False,
    true_share: float | None = None,
) -> tuple[State, dict[str, Any]]:
    """Makes one pass, and returns the last state and the metrics.

    Args:
        batch_size: Images to a step. They must have one size.
        episodic: Starts every step from the given state.
        true_share: An ORACLE experiment: this share of the pixels learn from their true labels.
            Each image is still predicted before they are used. With None, no label is seen.
    """
    tally, latest = Tally(), state
    for images, labels in batches(stream, batch_size):
        start = state if episodic else latest
        if true_share is None:
            latest, prediction = detailed_step(start, images)
        else:
            latest, prediction = oracle_step(start, images, labels, true_share)
        tally.add(prediction.mask, prediction.confidence, labels)
    return latest, tally.report(state.source.spec.class_names)


def run_continual(
    state: State, streams: Sequence[LabelledStream], rounds: int, **protocol: Any
) -> Iterator[dict[str, Any]]:
    """Yields the metrics of each stream in each round. Nothing is reset or told of a change.

    Streams are iterated once a round. `protocol` goes to `run_stream`.
    """
    for _, stream in itertools.product(range(rounds), streams):
        state, report = run_stream(state, stream, **protocol)
        yield report


def shuffled[Item](items: Sequence[Item], seed: int) -> list[Item]:
    """Returns the items in an order that `seed` fixes."""
    order = np.random.default_rng(seed).permutation(len(items))
    return [items[index] for index in order.tolist()]


def batches(stream: LabelledStream, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields stacks of images and of labels. The last may be short."""
    if size < 1:
        raise InputError(f"batch_size must be at least 1, not {size}.")
    pairs = iter(stream)
    while batch := list(itertools.islice(pairs, size)):
        images, labels = zip(*batch, strict=True)
        if len(shapes := {image.shape for image in images}) > 1:
            raise InputError(f"A batch needs images of one size, not {sorted(shapes)}.")
        yield np.stack(images), np.stack(labels)
