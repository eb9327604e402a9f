"""Pools per-video results into the figures of metrics.json, and lays them out as tables."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from trust_jax.data.labels.table import Labels, Role
from trust_jax.evaluation import conditions
from trust_jax.evaluation.average_precision import MAX_DETECTIONS, Matches, pooled_precision
from trust_jax.evaluation.bootstrap import Interval, paired_interval
from trust_jax.evaluation.tracking import ShownCounts, TrackCounts, pooled_tracking

_RANKING_TITLES = {"map50": "mAP@0.5", "map": "mAP@[.5:.95]"}
_SHOWN_TITLES = {"precision": "Precision", "recall": "Recall", "f1": "F1"}
_TRACK_TITLES = {
    "hota": "HOTA",
    "idf1": "IDF1",
    "id_switches": "ID switches",
    "tracks_per_object": "Tracks per object",
    "tracks_per_found_object": "Per object found",
}
TITLES = _RANKING_TITLES | _SHOWN_TITLES | _TRACK_TITLES

_BREAKDOWNS = {
    "per_condition": conditions.conditions,
    "per_shift_type": conditions.shift_types,
    "per_window": conditions.shift_windows,
    "shift_challenge": conditions.challenge_windows,
}


class VideoResult(NamedTuple):
    """How a method fared on one video.

    Attributes:
        name: The video's.
        clip: Shared by drifted copies of a clip.
        labels: Of the frames that were scored.
        matches: For each requested class.
        tracks: None when tracking was not scored.
        shown: For each requested class; None when no threshold was applied.
    """

    name: str
    clip: str
    labels: Labels
    matches: Mapping[str, Matches]
    tracks: TrackCounts | None = None
    shown: Mapping[str, ShownCounts] | None = None


def summarise(videos: Sequence[VideoResult]) -> dict[str, Any]:
    """Returns figures in percent, pooled over the frames of all `videos`. NaN means undefined."""
    report = {
        **_figures(videos),
        "frames": sum(len(video.labels.frames) for video in videos),
        "max_detections": MAX_DETECTIONS,
        "not_requested": sorted({name for video in videos for name in _not_requested(video)}),
        "per_video": {video.name: _figures([video]) for video in videos},
        **{key: _by_group(videos, groups) for key, groups in _BREAKDOWNS.items()},
    }
    if {"source", "target"} <= (challenge := report["shift_challenge"]).keys():
        drop = {
            key: challenge["source"][key] - challenge["target"][key] for key in ("map50", "map")
        }
        challenge["drop"] = drop
        challenge["overall"] = {key: challenge["all"][key] - 2 * drop[key] for key in drop}
    return report


def gains(
    report: Mapping[str, Any], baseline: Mapping[str, Any], clips: Mapping[str, str]
) -> dict[str, Interval]:
    """Returns, for each metric, the mean gain per video. `clips` gives each video's clip.

    Tracks are compared only if both methods show some, and otherwise their gains are NaN.
    """
    ours, theirs = report["per_video"], baseline["per_video"]
    have_tracks = report["counts"]["tracks"] > 0 and baseline["counts"]["tracks"] > 0
    return {
        metric: paired_interval(
            [ours[name][metric] - theirs[name][metric] for name in clips], list(clips.values())
        )
        if have_tracks or metric not in _TRACK_TITLES
        else Interval(np.nan, np.nan, np.nan)
        for metric in TITLES
    }


def format_report(report: Mapping[str, Any]) -> str:
    """Returns Markdown tables of the boxes and tracks, by class and by each breakdown there is."""
    sections = {
        "Class": {**report["per_class"], "all classes": report},
        "Video": report["per_video"] if len(report["per_video"]) > 1 else {},
        "Condition": report["per_condition"],
        "Shift type": report["per_shift_type"],
        "Window": report["per_window"],
        "SHIFT challenge": report["shift_challenge"],
    }
    tables = []
    for title, rows in sections.items():
        for columns in _RANKING_TITLES | _SHOWN_TITLES, _TRACK_TITLES:
            if metrics := [key for key in columns if _is_defined(key, rows.values())]:
                cells = [[name, *(row[key] for key in metrics)] for name, row in rows.items()]
                tables.append(markdown([title, *(TITLES[key] for key in metrics)], cells))
    if "gain" in report:
        cells = [
            [TITLES[key], str(gain)]
            for key, gain in report["gain"].items()
            if not np.isnan(gain.mean)
        ]
        tables.append(markdown(["Against the baseline", "Mean gain per video [95%]"], cells))
    return "\n\n".join([*tables, f"Scored {report['frames']} labelled frames."])


def _is_defined(metric: str, rows: Iterable[Mapping[str, Any]]) -> bool:
    return any(not np.isnan(row.get(metric, np.nan)) for row in rows)


def markdown(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns a table with two decimals for floats and a dash for NaN."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "-" if np.isnan(value) else f"{value:.2f}"
        return " ".join(str(value).split()).replace("|", r"\|").replace("<", "&lt;")

    alignment = ["left", *["right"] * (len(headers) - 1)]
    cells = [[cell(value) for value in row] for row in rows]
    titles = [cell(header) for header in headers]
    return tabulate(cells, titles, "pipe", disable_numparse=True, colalign=alignment)


def _figures(videos: Sequence[VideoResult]) -> dict[str, Any]:
    precision = pooled_precision([video.matches for video in videos])
    counts = [video.tracks for video in videos if video.tracks is not None]
    tracking = pooled_tracking(counts if len(counts) == len(videos) else [])
    shown = [(name, row) for video in videos for name, row in (video.shown or {}).items()]

    def row(ranking: Sequence, tracks: Sequence | None, only: str | None = None) -> dict[str, Any]:
        return {
            **dict(zip(_RANKING_TITLES, ranking, strict=True)),
            **dict(zip(_TRACK_TITLES, tracks or [np.nan] * 3, strict=False)),
            **_shown_figures([counts for name, counts in shown if only in (name, None)]),
        }

    per_class = {
        name: row(ranking, tracking.per_class.get(name), name)
        for name, ranking in precision.per_class.items()
    }
    overall = row(precision[:2], tracking[:3] if tracking.per_class else None)
    return {**overall, "per_class": per_class}


def _shown_figures(parts: Sequence[ShownCounts]) -> dict[str, Any]:
    def ratio(numerator: float, denominator: float) -> float:
        return numerator / denominator if denominator else np.nan

    total = ShownCounts(*np.reshape(parts, (-1, len(ShownCounts._fields))).sum(axis=0).tolist())
    return {
        "precision": ratio(100 * total.hits, total.boxes),
        "recall": ratio(100 * total.hits, total.true_boxes),
        "f1": ratio(200 * total.hits, total.boxes + total.true_boxes),
        "tracks_per_object": ratio(total.tracks, total.objects),
        "tracks_per_found_object": ratio(total.found_tracks, total.found_objects),
        "counts": {key: n if np.isnan(n) else int(n) for key, n in total._asdict().items()},
    }


def _by_group(
    videos: Sequence[VideoResult], groups_of: Callable[[Labels], conditions.Groups]
) -> dict[str, dict[str, float]]:
    members = collections.defaultdict(list)
    for video in videos:
        for group, frames in groups_of(video.labels).items():
            members[group].append((video.matches, frames))
    figures = {}
    for group, parts in members.items():
        precision = pooled_precision(
            [{name: m.within(frames) for name, m in matches.items()} for matches, frames in parts]
        )
        figures[group] = {"map50": precision.map50, "map": precision.map, "videos": len(parts)}
    return figures


def _not_requested(video: VideoResult) -> set[str]:
    labels = video.labels
    present = np.unique(labels.label[labels.role == Role.OBJECT])
    return {labels.class_names[label] for label in present} - video.matches.keys()
