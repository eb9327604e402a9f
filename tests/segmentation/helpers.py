"""Fixtures that the segmentation tests of every package import."""

import functools

import numpy as np
import PIL.Image
import pytest

from experiments.segmentation.reference import write_random_segformer

CLASSES = 5


@pytest.fixture
def model(tmp_path_factory):
    """The folder of a random two-stage SegFormer. Do not change it."""
    return _written(tmp_path_factory.getbasetemp() / "two-stage")


@functools.cache
def _written(folder):
    return write_random_segformer(folder, "two-stage", (40, 24), CLASSES)


def picture(seed):
    rng = np.random.default_rng(seed)
    blocks = np.kron(rng.integers(0, 200, (5, 6, 3)), np.ones((6, 9, 1)))
    return (blocks + rng.integers(0, 56, blocks.shape)).astype(np.uint8)


def labels(seed):
    """For `picture`, with a void row."""
    ids = np.kron(np.random.default_rng(seed).integers(0, CLASSES, (5, 6)), np.ones((6, 9)))
    ids[0] = 255
    return ids.astype(np.uint8)


def save(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(array).save(path)
    return path


def write_folders(root, count):
    for index in range(count):
        save(picture(index), root / "images" / f"{index}.png")
        save(labels(index), root / "labels" / f"{index}.png")
    return root / "images", root / "labels"
