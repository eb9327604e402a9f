"""Makes a DETR recording look like Grounding DINO's: lower scores, and many near-duplicates.

It tests that defaults do not depend on one detector's calibration. It says nothing of what the
real Grounding DINO would gain.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit

from trust_jax.data.recording.read import Recording

RESCALINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    # Each keeps the order, and puts DETR's confident boxes between 0.3 and 0.7.
    "logit": lambda scores: expit(0.3 * logit(np.minimum(scores, 1 - 1e-6)) - 1.2),
    "linear": lambda scores: 0.7 * scores,
    "cubic": lambda scores: 0.1 * np.sqrt(scores) + 0.6 * scores**3,
}


def mimic_grounding_dino(
    recording: Recording,
    rescaling: str = "logit",
    *,
    num_queries: int = 900,
    jitter: float = 0.05,
    seed: int = 0,
) -> Recording:
    """Rescales the scores, and fills `num_queries` rows with weak copies of the boxes.

    A copy has 5-50% of its original's score, and each edge moves by `jitter` of the box's size.
    """
    rng = np.random.default_rng(seed)
    frames = next(recording.chunks(len(recording)))
    scores = RESCALINGS[rescaling](frames.scores)
    shape = (len(recording), num_queries - recording.spec.num_queries)
    weights = (scores + 1e-9) / (scores + 1e-9).sum(axis=1, keepdims=True)
    originals = np.stack([rng.choice(len(row), shape[1], p=row) for row in weights])
    copied = np.arange(len(recording))[:, None], originals

    boxes = frames.boxes[copied]
    boxes += jitter * np.tile(boxes[..., 2:] - boxes[..., :2], 2) * rng.normal(size=boxes.shape)
    features = frames.features[copied]
    noise = rng.standard_normal(features.shape[1:], np.float32)
    features += 0.2 * frames.features.std() * noise if features.size else 0
    order = rng.permutation(num_queries)

    def joined(own: np.ndarray, copies: np.ndarray, dtype: type = np.float32) -> np.ndarray:
        return np.concatenate([own, copies], axis=1, dtype=dtype)[:, order]

    return Recording.from_arrays(
        boxes=joined(frames.boxes, boxes),
        scores=joined(scores, scores[copied] * rng.uniform(0.05, 0.5, shape)),
        class_probs=joined(frames.class_probs, frames.class_probs[copied]),
        features=joined(frames.features, features, np.float16),
        class_embeddings=recording.class_embeddings,
        class_names=recording.spec.class_names,
        image_size=recording.image_sizes[0],
        fps=recording.fps,
    )
