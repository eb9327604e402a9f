"""The published checkpoints: their tensor listings, and transformers' golden outputs for them."""

import json
import math
import shutil
import struct

import jax
import numpy as np
import PIL.Image
import pytest

from tests.models.helpers import from_hub
from trust_jax.models.detector import DEFAULT_MODEL, load_detector


@pytest.fixture(scope="module")
def cats(shared):
    return np.asarray(PIL.Image.open(shared / "formats/000000039769.png").convert("RGB"))


def write_zeros(listing, path):
    """Writes a safetensors file with the listed tensors, as a hole that takes no disk space."""
    header, end = {}, 0
    for line in listing.read_text().splitlines():
        name, dtype, shape = line.split("\t")
        start, end = end, end + math.prod(json.loads(shape)) * int(dtype[1:]) // 8
        header[name] = {"dtype": dtype, "shape": json.loads(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


@pytest.mark.parametrize("name", ["grounding-dino-tiny", "grounding-dino-base"])
def test_published_listing_loads_and_traces(shared, checkpoint, tmp_path, cats, name):
    published = shared / "formats" / name
    for path in [*published.glob("*.json"), checkpoint("small") / "tokenizer.json"]:
        shutil.copy(path, tmp_path)
    write_zeros(published / "tensors.tsv", tmp_path / "model.safetensors")

    detector = load_detector(tmp_path, ["car", "person"])
    frame = detector.prepare(cats)
    outputs = jax.eval_shape(detector.infer, frame)

    assert frame.pixels.shape == (800, 1066, 3)
    assert (outputs.features.shape, outputs.class_probs.shape) == ((900, 256), (900, 2))


def centre_and_width(boxes):
    x0, y0, x1, y1 = np.asarray(boxes).T
    return np.stack([(x0 + x1) / 2 / 640, (y0 + y1) / 2 / 480, (x1 - x0) / 640], -1)


def test_golden_detr(cats):
    detector = from_hub(load_detector, "facebook/detr-resnet-50")
    outputs = jax.device_get(detector(cats))

    logits = [[-19.1194, -0.0893, -11.0154], [-17.3640, -1.8035, -14.0219]]
    with jax.default_matmul_precision("highest"):
        actual = detector.network.classifier(outputs.features)
    np.testing.assert_allclose(actual[:2, :3], logits, atol=2e-4, rtol=2e-5)
    boxes = [[0.4433, 0.5302, 0.8852], [0.5494, 0.2517, 0.0529]]
    np.testing.assert_allclose(centre_and_width(outputs.boxes[:2]), boxes, atol=2e-4)
    found = outputs.scores > 0.3
    labels = [detector.spec.class_names[i] for i in outputs.class_probs[found].argmax(-1)]
    assert labels == ["remote", "remote", "couch", "cat", "cat"]
    scores = [0.9982, 0.9960, 0.9955, 0.9988, 0.9987]
    np.testing.assert_allclose(outputs.scores[found], scores, atol=2e-4)
    np.testing.assert_allclose(outputs.boxes[found][0], [40.16, 70.81, 175.55, 117.98], atol=0.01)


@pytest.mark.parametrize(
    ("model", "token_logits", "boxes", "scores"),
    [
        (
            DEFAULT_MODEL,
            [[-0.1900, -0.2161], [-0.3719, -0.3950]],
            [[0.7674, 0.4136, 0.4572], [0.2566, 0.5463, 0.4760]],
            [0.4526, 0.4082],
        ),
        (
            "openmmlab-community/mm_grounding_dino_tiny_o365v1_goldg_v3det",
            [[-0.2143, -0.2089], [-0.4269, -0.4169]],
            [[0.7666, 0.4142, 0.4590], [0.2557, 0.5480, 0.4812]],
            [0.4480, 0.3973],
        ),
    ],
)
def test_golden_grounding_dino(cats, model, token_logits, boxes, scores):
    detector = from_hub(load_detector, model, ["a cat"])
    outputs = jax.device_get(detector(cats))

    np.testing.assert_allclose(outputs.scores[outputs.scores > 0.35], scores, atol=1e-3)
    np.testing.assert_allclose(centre_and_width(outputs.boxes[:2]), boxes, atol=2e-4)
    # The class embedding is the mean of "a" and "cat", so its logit is the mean of theirs.
    mean_logits = detector.network.token_logits(outputs.features[:2], outputs.class_embeddings)
    np.testing.assert_allclose(mean_logits[:, 0], np.mean(token_logits, -1), atol=1e-3)
