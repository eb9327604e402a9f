"""Seeded detector outputs with known truth. One spec serves most tests, so steps compile once."""

import dataclasses

import jax
import numpy as np

from trust_jax.detection.frames import pad_detections
from trust_jax.types import SATURATING, DetectorSpec

SPEC = DetectorSpec(("car", "truck", "person"), 24, 16, SATURATING)
INTERVAL = 0.125
IMAGE_SIZE = (1280, 800)


def frame_of(boxes, scores, probs=None, features=None, *, time, spec=SPEC):
    """A frame of the given rows; by default each is a sure car, and all look alike."""
    count, embeddings = len(scores), np.eye(spec.num_classes, spec.feature_dim, dtype=np.float32)
    features = np.ones((count, spec.feature_dim)) if features is None else features
    frame = pad_detections(
        boxes, scores, [0] * count, spec=spec, image_size=IMAGE_SIZE, time=time, features=features
    )
    if probs is not None:
        frame.class_probs[:count] = probs
    return frame._replace(class_embeddings=embeddings)


def street(length=40, seed=0, spec=SPEC, objects=8):
    """Moving objects whose features drift, with misses, wrong labels, duplicates and clutter.

    Returns the frames, and each query's true class ([length, queries], -1 for no object).
    """
    rng = np.random.default_rng(seed)
    classes, dim = spec.num_classes, spec.feature_dim
    labels = np.arange(objects) % classes
    corners = np.c_[np.linspace(100, 1000, objects), rng.uniform(200, 500, objects)]
    sizes, speeds = rng.uniform(50, 90, (objects, 2)), rng.normal(0, 2, (objects, 2))
    looks, drift = 0.1 * rng.normal(size=(objects, dim)), rng.normal(size=dim) / np.sqrt(dim or 1)
    frames, truth = [], np.full((length, spec.num_queries), -1)
    for t in range(length):
        seen = np.flatnonzero(rng.uniform(size=objects) > 0.1)
        seen = seen[(seen != 0) | (t < 10) | (t > 22)]  # One object leaves and comes back.
        rows = np.r_[seen, seen[:2], seen[:3]]
        boxes = np.c_[corners + t * speeds, corners + t * speeds + sizes][rows]
        boxes += rng.normal(0, 1, boxes.shape)
        boxes[-3:] += rng.uniform(100, 200, (3, 1))
        scores = np.r_[rng.uniform(0.55, 0.99, len(seen)), rng.uniform(0.02, 0.3, 5)]
        logits = 3.5 * np.eye(classes)[labels[rows]] + rng.normal(0, 0.5, (len(rows), classes))
        confused = rng.uniform(size=len(rows)) < 0.15
        logits[confused] = (logits[confused] + 1.2 * np.roll(logits[confused], 1, axis=1)) / 2
        probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
        features = np.eye(classes, dim)[labels[rows]] + looks[rows] + drift * t / length
        features += 0.05 * rng.normal(size=features.shape)
        frames.append(frame_of(boxes, scores, probs, features, time=t * INTERVAL, spec=spec))
        truth[t, : len(seen)] = labels[seen]
    return frames, truth


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def play(adapter, frames, spec=SPEC, **changes):
    """Steps through `frames` in a Python loop; returns the last state and stacked detections."""
    state, outputs = adapter.init(dataclasses.replace(spec, **changes)), []
    for frame in frames:
        state, detections = adapter.step(state, frame)
        outputs.append(detections)
    return state, stack(outputs)


def all_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
