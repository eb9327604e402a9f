"""The `evaluate` job: scores the folders that `detect` wrote, and writes metrics.json."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trust_jax.data.dataset import labels_for
from trust_jax.data.images import IMAGE_SUFFIXES, list_files
from trust_jax.data.labels.files import own_name, read_label_set
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name
from trust_jax.evaluation.precision import Scorer
from trust_jax.evaluation.predictions import Alignment, Predictions
from trust_jax.evaluation.report import VideoResult, gains, summarise, write_json
from trust_jax.evaluation.tracking import count_tracks
from trust_jax.pipeline import results

VERSION = 1

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of `trust-jax evaluate`, which docs/evaluation.md describes."""

    class_map: Mapping[str, str] = dataclasses.field(default_factory=dict)
    video: str | None = None
    first_frame: int | None = None
    baseline: Path | None = None
    evaluator: str = "pycocotools"


def evaluate(folder: Path, labels: Path, options: Options) -> dict[str, Any]:
    """Scores the run in `folder`, or those in its subfolders, and returns what it wrote."""
    runs = _find_runs(folder)
    baseline_runs = _find_runs(options.baseline) if options.baseline else []
    label_set = read_label_set(labels, options.first_frame)
    if options.video is not None:
        if options.video not in label_set:
            raise unknown_name("labelled video", options.video, label_set)
        label_set = {options.video: label_set[options.video]}

    videos = _score_runs(runs, label_set, options)
    report = {"version": VERSION, **summarise(videos), "labels": str(labels)}
    _explain_gaps(report, videos)
    if baseline_runs:
        others = _score_runs(baseline_runs, label_set, options)
        _check_paired(videos, others, f"{folder} and {options.baseline}")
        report["baseline"] = str(options.baseline)
        clips = {video.name: video.clip for video in videos}
        report["gain"] = gains(report, summarise(others), clips)
    write_json(folder / results.METRICS, report)
    return report


def _find_runs(folder: Path) -> list[Path]:
    inside = [] if (folder / results.RUN).exists() else sorted(folder.rglob(results.RUN))
    runs = [path.parent for path in inside] or [folder]
    for run in runs:
        if not results.read_run(run).get("complete", True):
            logger.warning("%s did not finish; scoring the frames that ran.", run)
    return runs


def _score_runs(
    runs: list[Path], label_set: Mapping[str, Labels], options: Options
) -> list[VideoResult]:
    videos: dict[str, VideoResult] = {}
    for run in runs:
        source = Path(results.read_run(run).get("input", run))
        name = _video_name(run, source, label_set, is_alone=len(runs) == 1)
        if name in videos:
            raise InputError(f"{run} is a second run on {name}. Evaluate each method's own folder.")
        clip, labels = labels_for(name, label_set)
        if options.first_frame is None and source.is_dir():
            labels = labels.matching_files([f.name for f in list_files(source, IMAGE_SUFFIXES)])
        try:
            videos[name] = _score_run(run, name, clip, labels, options)
        except InputError as error:
            raise InputError(f"{run}: {error}") from None
    return list(videos.values())


def _video_name(run: Path, source: Path, label_set: Mapping[str, Labels], is_alone: bool) -> str:
    """Looks for a labelled name on the input, on its folder (NAME/img1), then on the results."""
    if is_alone and len(label_set) == 1:
        return next(iter(label_set))
    for name in (own_name(source), source.name, source.parent.name, run.name):
        if name in label_set or name.rpartition(".")[0] in label_set:
            return name
    raise InputError(
        f"Cannot tell which labelled video {run} shows. Name it with --video, or name the folder "
        f"after it, as in {min(label_set)!r}."
    )


def _score_run(run: Path, name: str, clip: str, labels: Labels, options: Options) -> VideoResult:
    found = results.read_results(run)
    fields = (field.name for field in dataclasses.fields(Predictions))
    predictions = Predictions(*(getattr(found, field) for field in fields))
    alignment = Alignment(labels, found.class_names, found.num_frames, options.class_map)
    matches = Scorer(alignment, options.evaluator).matches(predictions)
    has_tracks = alignment.labels.has_tracks
    tracks = count_tracks(alignment, predictions, found.threshold) if has_tracks else None
    return VideoResult(name, clip, alignment.labels, matches, tracks)


def _explain_gaps(report: Mapping[str, Any], videos: list[VideoResult]) -> None:
    if report["not_requested"]:
        logger.warning(
            "Labelled but never requested, so left out of the means: %s. "
            "If the run has another name for one, pass --class_map=REQUESTED:LABELLED.",
            ", ".join(report["not_requested"]),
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
