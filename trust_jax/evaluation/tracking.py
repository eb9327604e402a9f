"""How good the shown boxes are: their hits and tracks, and TrackEval's HOTA, IDF1 and switches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from hotcoco.primitives import bbox_iou
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment
from trackeval import metrics

from trust_jax.data.formats.detections import xywh
from trust_jax.data.labels.table import Labels, Role
from trust_jax.evaluation.alignment import Alignment
from trust_jax.runs.results import BoxTable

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


class ShownCounts(NamedTuple):
    """What a viewer sees of one class in one video. Counts add up over classes and videos.

    Attributes:
        boxes: Those shown, except any that the labels say to ignore.
        true_boxes: Those labelled.
        hits: Pairs of the two, at IoU 0.5.
        tracks: The identities among `boxes`.
        objects: The identities among `true_boxes`; NaN if the labels have none.
        found_tracks: The `tracks` with a hit.
        found_objects: The `objects` that one of those hit; NaN likewise.
    """

    boxes: float
    true_boxes: float
    hits: float
    tracks: float
    objects: float
    found_tracks: float
    found_objects: float


class _Overlaps(NamedTuple):
    """The objects of one class, the boxes that count for or against them, and their IoU."""

    true_ids: Int[np.ndarray, " objects"]
    found_ids: Int[np.ndarray, " boxes"]
    overlap: Float[np.ndarray, "objects boxes"]

    def hits(self) -> Int[np.ndarray, "2 hits"]:
        """Returns the object's and the box's identity in each matched pair."""
        rows, columns = _matched(self.overlap)
        return np.stack([self.true_ids[rows], self.found_ids[columns]])


Threshold = float | Float[np.ndarray, " classes"]
"""The score from which a box is shown: one number, or one for each of the predictions' classes."""


def count_shown(
    alignment: Alignment, predictions: BoxTable, threshold: Threshold
) -> dict[str, ShownCounts]:
    """Compares the boxes that reach `threshold`, tracked or not, with each class's labels."""
    counts, has_tracks = {}, alignment.labels.has_tracks
    for name, frames in _by_class(alignment, predictions, threshold):
        true_ids, found_ids, _ = zip(*frames, strict=True)
        hits = np.hstack([frame.hits() for frame in frames])
        truth, found = np.concatenate(true_ids), np.concatenate(found_ids)
        found_objects, found_tracks = hits[:, hits[1] >= 0]
        counts[name] = ShownCounts(
            boxes=len(found),
            true_boxes=len(truth),
            hits=hits.shape[1],
            tracks=len(np.unique(found[found >= 0])),
            objects=len(np.unique(truth)) if has_tracks else np.nan,
            found_tracks=len(np.unique(found_tracks)),
            found_objects=len(np.unique(found_objects)) if has_tracks else np.nan,
        )
    return counts


def count_tracks(alignment: Alignment, predictions: BoxTable, threshold: Threshold) -> TrackCounts:
    """Compares the tracked boxes that reach `threshold` with the labelled tracks."""
    counts, tracked = {}, predictions.select(predictions.track_id >= 0)
    for name, frames in _by_class(alignment, tracked, threshold):
        true_ids, found_ids, overlaps = zip(*frames, strict=True)
        sequence = {
            "num_timesteps": len(frames),
            "similarity_scores": overlaps,
            **_numbered("gt", true_ids),
            **_numbered("tracker", found_ids),
        }
        counts[name] = [metric.eval_sequence(sequence) for metric in _METRICS]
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


def _by_class(
    alignment: Alignment, predictions: BoxTable, threshold: Threshold
) -> Iterator[tuple[str, list[_Overlaps]]]:
    lowest = threshold[predictions.label] if isinstance(threshold, np.ndarray) else threshold
    shown = alignment(predictions.select(predictions.score >= lowest))
    for label in np.flatnonzero(alignment.requested).tolist():
        frames = _frames(alignment.labels, label, shown.select(shown.label == label))
        yield shown.class_names[label], list(frames)


def _frames(labels: Labels, label: int, found: BoxTable) -> Iterator[_Overlaps]:
    """Leaves out what TrackEval's MOTChallenge and KITTI readers do, for any format's labels.

    Those are boxes that match a distractor, and unmatched ones inside a region or too small.
    """
    rows = labels.label == label
    true_frame, true_id, true_role = labels.frame[rows], labels.track_id[rows], labels.role[rows]
    true_box, found_box = xywh(labels.box[rows]), xywh(found.box)
    for frame in labels.frames:
        truth = slice(*np.searchsorted(true_frame, [frame, frame + 1]))
        boxes = slice(*np.searchsorted(found.frame, [frame, frame + 1]))
        role = true_role[truth]
        is_region, is_object = role == Role.REGION, role == Role.OBJECT
        # Against a region, the overlap is the share of the box that lies inside it.
        overlap = bbox_iou(found_box[boxes], true_box[truth], is_region)
        overlap = overlap.reshape(len(found_box[boxes]), len(role)).T

        ignored = (overlap[is_region] > _MIN_OVERLAP + _ROUNDING).any(axis=0)
        ignored |= found_box[boxes, 3] <= labels.min_height
        matches, columns = _matched(overlap[~is_region])
        ignored[columns] = role[~is_region][matches] == Role.DISTRACTOR
        kept_ids = found.track_id[boxes][~ignored]
        yield _Overlaps(true_id[truth][is_object], kept_ids, overlap[is_object][:, ~ignored])


def _matched(overlap: Float[np.ndarray, "labels boxes"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and columns of the pairs, of IoU 0.5 or more, with the most IoU in all."""
    gated = np.where(overlap >= _MIN_OVERLAP - _ROUNDING, overlap, 0)
    rows, columns = linear_sum_assignment(-gated)
    is_pair = gated[rows, columns] > 0
    return rows[is_pair], columns[is_pair]


def _numbered(side: str, ids: Sequence[np.ndarray]) -> dict[str, Any]:
    """Renumbers identities from 0 without gaps, since TrackEval indexes arrays by them."""
    distinct = np.unique(np.concatenate(ids))
    return {
        f"{side}_ids": [np.searchsorted(distinct, frame_ids) for frame_ids in ids],
        f"num_{side}_ids": len(distinct),
        f"num_{side}_dets": sum(map(len, ids)),
    }
