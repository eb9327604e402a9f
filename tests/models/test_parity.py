"""Agreement with transformers on checkpoints in which every parameter is random."""

import jax
import numpy as np
import pytest
import transformers

from experiments.random_checkpoints import write_random_checkpoint
from experiments.reference_detector import ReferenceDetector
from tests.models.helpers import assert_same_answer, rewrite_tensors
from trust_jax.models.detector import load_detector
from trust_jax.types import MODERATE, SATURATING, DetectorSpec

PHRASES = ["Car", "car door", "St. Bernard", "t-shirt", "traffic light"]
LABELS = ["truck", "traffic light", "person"]


@pytest.mark.parametrize(
    ("shape", "classes", "portrait"),
    [("small", PHRASES, False), ("small-base", ["cat"], True), ("small-mm", PHRASES[:3], False)],
)
def test_grounding_dino(checkpoint, image, shape, classes, portrait):
    image = image.swapaxes(0, 1) if portrait else image
    expected = ReferenceDetector(checkpoint(shape), classes)(image)
    detector = load_detector(checkpoint(shape), classes)

    assert detector.spec == DetectorSpec(tuple(classes), 20, 64, MODERATE)
    assert expected.scores.std() > 0.005, "the oracle must tell its queries apart"
    assert_same_answer(detector(image), expected)


def test_grounding_dino_with_untied_heads_at_a_size_that_runs_in_chunks(tmp_path, image):
    folder = write_random_checkpoint(tmp_path, "small", tie_word_embeddings=False)
    reference = ReferenceDetector(folder, PHRASES)
    reference.images.size = type(reference.images.size)(shortest_edge=203, longest_edge=338)

    assert_same_answer(load_detector(folder, PHRASES, size=203)(image), reference(image))


@pytest.mark.parametrize("formulation", ["cpu", "gpu"])
def test_detr(checkpoint, image, monkeypatch, formulation):
    monkeypatch.setattr(jax, "default_backend", lambda: formulation)
    expected = ReferenceDetector(checkpoint("small-detr"), LABELS)(image)
    detector = load_detector(checkpoint("small-detr"), LABELS)

    assert detector.spec == DetectorSpec(tuple(LABELS), 20, 64, SATURATING)
    assert_same_answer(detector(image), expected)


@pytest.mark.parametrize(
    ("shape", "options", "classes"),
    [("small-detr", {"auxiliary_loss": True}, LABELS), ("small", {}, PHRASES)],
)
def test_fine_tuned_with_padding(edited, image, shape, options, classes):
    """The settings of transformers' run_object_detection.py, with padding on both sides."""
    folder = edited(shape, **options)
    (folder / "processor_config.json").unlink(missing_ok=True)
    transformers.DetrImageProcessorPil(
        size={"max_height": 120, "max_width": 120}, pad_size={"height": 150, "width": 171}
    ).save_pretrained(folder)

    expected = ReferenceDetector(folder, classes)(image)
    assert_same_answer(load_detector(folder, classes)(image), expected)


def test_detr_under_timm_names(checkpoint, edited, image):
    renames = {"embedder.embedder.convolution": "conv1", "embedder.embedder.normalization": "bn1"}
    renames |= {"shortcut.convolution": "downsample.0", "shortcut.normalization": "downsample.1"}
    for i in range(4):
        renames[f"encoder.stages.{i}.layers"] = f"layer{i + 1}"
        renames[f"layer.{i}.convolution"] = f"conv{i + 1}"
        renames[f"layer.{i}.normalization"] = f"bn{i + 1}"

    def to_timm(tensors):
        for old, new in renames.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        assert any(".layer3.2.bn2." in name for name in tensors)
        return tensors

    detector = load_detector(rewrite_tensors(edited("small-detr"), to_timm), LABELS)
    expected = ReferenceDetector(checkpoint("small-detr"), LABELS)(image)
    assert_same_answer(detector(image), expected)


@pytest.mark.parametrize(("shape", "classes"), [("small", PHRASES), ("small-detr", LABELS)])
def test_bfloat16_is_close_and_answers_in_float32(checkpoint, image, shape, classes):
    expected = ReferenceDetector(checkpoint(shape), classes)(image)
    outputs = load_detector(checkpoint(shape), classes, dtype="bfloat16")(image)

    assert {field.dtype.name for field in jax.tree.leaves(outputs)} == {"float32", "bool"}
    # The median, because rounding may swap two of Grounding DINO's nearly tied proposals.
    assert 1e-5 < np.median(abs(outputs.scores - expected.scores)) < 0.01
    assert np.median(abs(outputs.boxes - expected.boxes)) < 0.5
