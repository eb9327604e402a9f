"""HOTA, IDF1 and identity switches, computed by TrackEval."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from hotcoco.primitives import bbox_iou
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment
from trackeval import metrics

from trust_jax.data.labels.table import Role
from trust_jax.evaluation.predictions import Alignment, Predictions, xywh

TrackCounts = Mapping[str, list[dict[str, Any]]]
"""TrackEval's results for one video: for each class, one entry for each of `_METRICS`."""

_METRICS = (
    metrics.HOTA(),
    metrics.Identity({"PRINT_CONFIG": False}),
    metrics.CLEAR({"PRINT_CONFIG": False}),
)
_MIN_OVERLAP = 0.5
_ROUNDING = np.finfo(float).eps


class Tracking(NamedTuple):
    """Tracking quality over the requested classes that have objects.

    Attributes:
        hota: The mean over classes, in percent; NaN without objects.
        idf1: Likewise.
        id_switches: The sum over classes.
        per_class: The three figures for each class.
    """

    hota: float
    idf1: float
    id_switches: int
    per_class: dict[str, tuple[float, float, int]]


def count_tracks(
    alignment: Alignment, predictions: Predictions, threshold: float | Float[np.ndarray, " classes"]
) -> TrackCounts:
    """Compares the tracked boxes that score `threshold` or more with the labelled tracks.

    The threshold is one number, or one for each of the predictions' classes.
    """
    lowest = threshold[predictions.label] if isinstance(threshold, np.ndarray) else threshold
    shown = (predictions.track_id >= 0) & (predictions.score >= lowest)
    found = alignment(predictions.select(shown))
    counts = {}
    for label in np.flatnonzero(alignment.requested).tolist():
        sequence = _sequence(alignment, found.select(found.label == label), label)
        counts[found.class_names[label]] = [metric.eval_sequence(sequence) for metric in _METRICS]
    return counts


def pooled_tracking(videos: Sequence[TrackCounts]) -> Tracking:
    """Combines videos as TrackEval combines sequences."""
    per_class = {}
    for name in dict.fromkeys(name for video in videos for name in video):
        results = zip(*(video[name] for video in videos if name in video), strict=True)
        hota, identity, clear = (
            metric.combine_sequences(dict(enumerate(sequences)))
            for metric, sequences in zip(_METRICS, results, strict=True)
        )
        if identity["IDTP"] + identity["IDFN"]:
            percent = 100 * float(hota["HOTA"].mean()), 100 * float(identity["IDF1"])
            per_class[name] = (*percent, int(clear["IDSW"]))
    if not per_class:
        return Tracking(np.nan, np.nan, 0, {})
    hotas, idf1s, switches = zip(*per_class.values(), strict=True)
    return Tracking(float(np.mean(hotas)), float(np.mean(idf1s)), sum(switches), per_class)


def _sequence(alignment: Alignment, found: Predictions, label: int) -> dict[str, Any]:
    """Returns one class of one video as TrackEval's metrics take it."""
    labels = alignment.labels
    rows = labels.label == label
    true_frame, true_id, role = labels.frame[rows], labels.track_id[rows], labels.role[rows]
    true_box, found_box = xywh(labels.box[rows]), xywh(found.box)

    true_ids, found_ids, similarities = [], [], []
    for frame in labels.frames:
        truth = slice(*np.searchsorted(true_frame, [frame, frame + 1]))
        boxes = slice(*np.searchsorted(found.frame, [frame, frame + 1]))
        # Against a region, the overlap is the share of the box that lies inside it.
        overlap = bbox_iou(found_box[boxes], true_box[truth], role[truth] == Role.REGION)
        overlap = overlap.reshape(len(found_box[boxes]), len(role[truth])).T
        kept, objects = ~_ignored(overlap, role[truth]), role[truth] == Role.OBJECT
        true_ids.append(true_id[truth][objects])
        found_ids.append(found.track_id[boxes][kept])
        similarities.append(overlap[objects][:, kept])
    return {
        "num_timesteps": len(similarities),
        "similarity_scores": similarities,
        **_numbered("gt", true_ids),
        **_numbered("tracker", found_ids),
    }


def _ignored(
    overlap: Float[np.ndarray, "labels boxes"], role: Int[np.ndarray, " labels"]
) -> Bool[np.ndarray, " boxes"]:
    """TrackEval's rule: drop boxes that match a distractor, and unmatched ones inside a region."""
    is_region = role == Role.REGION
    ignored = (overlap[is_region] > _MIN_OVERLAP + _ROUNDING).any(axis=0)
    gated = np.where(overlap >= _MIN_OVERLAP - _ROUNDING, overlap, 0)[~is_region]
    rows, columns = linear_sum_assignment(gated, maximize=True)
    matched = gated[rows, columns] > 0
    ignored[columns[matched]] = role[~is_region][rows[matched]] == Role.DISTRACTOR
    return ignored


def _numbered(side: str, ids: list[np.ndarray]) -> dict[str, Any]:
    """Renumbers identities from 0 without gaps, since TrackEval indexes arrays by them."""
    distinct = np.unique(np.concatenate(ids))
    return {
        f"{side}_ids": [np.searchsorted(distinct, frame_ids) for frame_ids in ids],
        f"num_{side}_ids": len(distinct),
        f"num_{side}_dets": sum(map(len, ids)),
    }
