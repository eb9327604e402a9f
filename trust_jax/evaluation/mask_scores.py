"""Segmentation metrics, pooled over all labelled pixels at the labels' resolution."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from trust_jax.data.masks import VOID, Mask

BINS = 10


@dataclasses.dataclass
class Tally:
    """Counts from which every metric follows.

    Attributes:
        confusion: Pixels by true class, then predicted class. It has room for any model.
        bins: For each tenth of confidence: its pixels, the right ones, and their summed confidence.
    """

    confusion: Int[np.ndarray, "255 255"] = dataclasses.field(
        default_factory=lambda: np.zeros((VOID, VOID), np.int64)
    )
    bins: Float[np.ndarray, "3 bins"] = dataclasses.field(
        default_factory=lambda: np.zeros((3, BINS))
    )
    frames: int = 0

    def add(self, mask: ArrayLike, confidence: ArrayLike, labels: Mask) -> None:
        """Counts one image, or a stack of them."""
        labelled = labels != VOID
        true, predicted = labels[labelled], np.asarray(mask)[labelled]
        pairs = np.bincount(true.astype(np.int32) * VOID + predicted, minlength=VOID**2)
        self.confusion += pairs.reshape(VOID, VOID)
        sureness = np.asarray(confidence)[labelled]
        bins = np.minimum((np.nan_to_num(sureness) * BINS).astype(np.intp), BINS - 1)
        self.bins += [np.bincount(bins, w, BINS) for w in (None, true == predicted, sureness)]
        self.frames += labels[..., 0, 0].size

    def report(self, class_names: Sequence[str]) -> dict[str, Any]:
        """Returns metrics.json, in percent. NaN means undefined.

        Only a class that is labelled somewhere has an IoU, so that every method's mean is over
        the same classes. Predicting another class still costs the true class its pixels.
        """
        confusion = self.confusion[: len(class_names), : len(class_names)]
        right, true, predicted = np.diag(confusion), confusion.sum(1), confusion.sum(0)
        iou, precision, recall = (
            _percent(right, total) for total in (true + predicted - right, predicted, true)
        )
        iou[true == 0] = np.nan
        pixels, correct, confidence = self.bins
        return {
            "miou": float(np.nanmean(iou)) if true.any() else np.nan,
            "pixel_accuracy": float(_percent(right.sum(), true.sum())),
            "ece": float(_percent(np.abs(correct - confidence).sum(), pixels.sum())),
            "frames": self.frames,
            "per_class": [
                {"class": name, "iou": i, "precision": p, "recall": r, "pixels": n}
                for name, i, p, r, n in zip(
                    class_names, *(x.tolist() for x in (iou, precision, recall, true)), strict=True
                )
            ],
            "confusion": confusion.tolist(),
            "reliability": {
                "pixels": pixels.astype(int).tolist(),
                "accuracy": _percent(correct, pixels).tolist(),
                "confidence": _percent(confidence, pixels).tolist(),
            },
        }


def _percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(100 * part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)
