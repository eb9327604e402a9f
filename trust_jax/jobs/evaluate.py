"""`evaluate`: scores the folders that `detect` wrote, and writes metrics.json."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trust_jax.data.class_names import abridged
from trust_jax.data.storage import printable
from trust_jax.errors import InputError
from trust_jax.evaluation.average_precision import Scorer
from trust_jax.evaluation.pairing import LabelledRun, chosen_labels, find_runs, pair_runs
from trust_jax.evaluation.report import VideoResult, gains, summarise
from trust_jax.evaluation.tracking import count_shown, count_tracks
from trust_jax.options import EvaluateOptions
from trust_jax.runs.folder import write_metrics
from trust_jax.runs.results import BoxTable

VERSION = 1

logger = logging.getLogger(__name__)


def evaluate(folder: Path, options: EvaluateOptions) -> dict[str, Any]:
    """Scores the run in `folder`, or those in its subfolders, and returns what it wrote."""
    options.require_labels()
    runs = find_runs(folder)
    baseline_runs = find_runs(options.baseline) if options.baseline else []
    label_set = chosen_labels(options)
    videos = list(map(_score, pair_runs(runs, label_set, options.class_map)))
    report = {"version": VERSION, **summarise(videos), "labels": printable(options.labels)}
    _explain_gaps(report, videos)
    if baseline_runs:
        others = list(map(_score, pair_runs(baseline_runs, label_set, options.class_map)))
        _check_paired(videos, others, f"{folder} and {options.baseline}")
        report["baseline"] = str(options.baseline)
        clips = {video.name: video.clip for video in videos}
        report["gain"] = gains(report, summarise(others), clips)
    write_metrics(folder, report)
    return report


def _score(paired: LabelledRun) -> VideoResult:
    predictions, alignment = BoxTable.from_folder(paired.run.folder), paired.alignment
    matches = Scorer(alignment).matches(predictions)
    thresholds = paired.run.manifest.thresholds
    has_tracks = alignment.labels.has_tracks
    tracks = count_tracks(alignment, predictions, thresholds) if has_tracks else None
    shown = count_shown(alignment, predictions, thresholds)
    return VideoResult(paired.name, paired.clip, alignment.labels, matches, tracks, shown)


def _explain_gaps(report: Mapping[str, Any], videos: list[VideoResult]) -> None:
    if report["not_requested"]:
        logger.warning(
            "Labelled but never requested, so left out of the means: %s. "
            "If the run has another name for one, pass --class_map=REQUESTED:LABELLED.",
            abridged(report["not_requested"]),
        )
    if not report["per_class"]:
        logger.warning("No requested class has an object in the frames that ran: nothing to score.")
    if untracked := [video.name for video in videos if video.tracks is None]:
        logger.warning("No HOTA: the labels of %s lack track ids, or repeat one.", untracked[0])


def _check_paired(ours: list[VideoResult], theirs: list[VideoResult], names: str) -> None:
    others = {video.name: video for video in theirs}
    for name in sorted(others.keys() ^ {video.name for video in ours}):
        raise InputError(f"{names} cannot be compared: only one of them has {name}.")
    for video in ours:
        other = others[video.name]
        same_frames = np.array_equal(video.labels.frames, other.labels.frames)
        if not same_frames or video.matches.keys() != other.matches.keys():
            raise InputError(f"{names} ran on different frames or classes of {video.name}.")
