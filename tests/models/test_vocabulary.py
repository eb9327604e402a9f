"""Class lists that are too long for one prompt."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special

from experiments.reference_detector import Answer, ReferenceDetector
from tests.models.helpers import assert_same_answer
from trust_jax.detection.boxes import iou
from trust_jax.detection.methods import make_adapter
from trust_jax.models.detector import load_detector
from trust_jax.models.queries import QueryOutputs, merge_prompts

# At 12 tokens a prompt, these make prompts of unequal lengths and unequal numbers of classes.
PROMPTS = [["Car", "car door", "bus", "cat"], ["t-shirt"], ["traffic light", "truck"]]


def merge_in_numpy(answers):
    """One row for each object, with each class's best logit among that object's rows."""
    boxes, scores, probs, features, embeddings, _ = zip(*answers, strict=True)
    logits = [
        np.log(p / p.max(-1, keepdims=True)) + scipy.special.logit(s)[:, None]
        for p, s in zip(probs, scores, strict=True)
    ]
    odds = scipy.linalg.block_diag(*map(np.exp, logits))
    boxes, scores, features = map(np.concatenate, (boxes, scores, features))
    free, leaders, pooled = np.ones(len(scores), bool), [], []
    for row in np.argsort(-scores):
        if free[row] and len(leaders) < len(answers[0].scores):
            same = free & (iou(boxes[row], boxes) > 0.7)
            leaders.append(row)
            pooled.append(odds[same].max(0) / odds[same].max(0).sum())
            free &= ~same
    kept = boxes[leaders], scores[leaders], np.array(pooled), features[leaders]
    return Answer(*kept, np.concatenate(embeddings), None)


def test_equals_transformers_run_on_each_prompt(edited, image):
    folder = edited("small", max_text_len=12)
    classes = [name for prompt in PROMPTS for name in prompt]
    expected = merge_in_numpy([ReferenceDetector(folder, prompt)(image) for prompt in PROMPTS])
    detector = load_detector(folder, classes)

    asked = np.add.reduceat(expected.class_probs, [0, 4, 5], axis=1) > 0
    assert {1, 2} <= set(asked.sum(1)), "some objects must be found under several prompts"
    assert detector.spec.class_names == tuple(classes) and detector.spec.num_queries == 20
    assert_same_answer(detector(image), expected)


def test_an_object_found_under_every_prompt_takes_one_row_and_keeps_its_rivals():
    car, far = [0.1, 0.1, 0.5, 0.5], [0.7, 0.7, 0.8, 0.8]
    logits = jnp.array([[[2.0], [0.5], [0]], [[1.0], [0], [-3.0]], [[1.5], [0], [0]]])
    answers = QueryOutputs(
        boxes=jnp.array([[car, car, car], [car, car, far], [car, car, car]]),
        scores=jax.nn.sigmoid(logits[..., 0]),
        class_logits=logits,
        features=logits,
        class_embeddings=jnp.ones((3, 1, 1)),
    )
    merged = jax.jit(merge_prompts)(answers, jnp.arange(3))

    np.testing.assert_allclose(merged.boxes[:2], [car, far])
    np.testing.assert_allclose(merged.scores, [*scipy.special.expit([2, -3]), 0], rtol=1e-6)
    assert merged.class_logits.tolist() == [[2, 1, 1.5], [-np.inf, -3, -np.inf], [0, 0, 0]]
    assert merged.features.tolist() == [[2], [-3], [0]]


@pytest.fixture(scope="module")
def lvis_sized(checkpoint):
    return load_detector(checkpoint("small"), [f"Car {index}" for index in range(1203)])


def test_the_program_does_not_grow_with_the_prompts(checkpoint, lvis_sized, image):
    def products(detector):
        program = str(jax.make_jaxpr(detector.infer)(detector.prepare(image)))
        return program.count("dot_general"), program.count("conv_general_dilated")

    assert len(lvis_sized.network.prompts.spans) > 20
    assert products(lvis_sized) == products(load_detector(checkpoint("small"), ["car"]))


def test_1203_classes_through_the_default_method(lvis_sized, image):
    outputs = lvis_sized(image)
    adapter = make_adapter()
    state = adapter.init(lvis_sized.spec)
    for _ in range(4):
        state, found = adapter.step(state, outputs)

    assert outputs.class_probs.shape == (20, 1203) and outputs.class_embeddings.shape == (1203, 64)
    assert all(np.isfinite(field).all() for field in jax.tree.leaves(outputs._replace(time=0)))
    tracked = np.flatnonzero(found.valid & (found.track_ids >= 0))
    assert len(tracked) and np.isfinite(found.class_probs[tracked]).all()
    np.testing.assert_array_equal(found.labels[0], outputs.class_probs[0].argmax())
    tracks, values = len(found.valid) - 20, sum(np.size(leaf) for leaf in jax.tree.leaves(state))
    assert values < 3 * tracks * (1203 + 64)
