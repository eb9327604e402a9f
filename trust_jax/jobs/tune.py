"""`tune`: optuna proposes settings, which are replayed in batches under `vmap`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution

from trust_jax.data import settings_file
from trust_jax.data.dataset import LabelledRecording, check_not_input, labelled_recordings
from trust_jax.data.storage import check_out_file
from trust_jax.detection.methods import make_adapter
from trust_jax.detection.settings import search_space, settings_of, with_settings
from trust_jax.errors import InputError, unknown_name
from trust_jax.evaluation.benchmark import METRICS, Benchmark
from trust_jax.evaluation.bootstrap import Interval, paired_interval
from trust_jax.evaluation.report import TITLES, markdown
from trust_jax.iterators import progress
from trust_jax.jobs.adapters import check_views
from trust_jax.options import TuneOptions
from trust_jax.runs.folder import check_not_part_of_run
from trust_jax.types import Adapter, Location

_BATCH = 8
_MOVES_PER_TRIAL = 4
_LOG_SCALE_RATIO = 20


class Comparison(NamedTuple):
    """The starting settings against the best found, as means over some videos."""

    videos: list[str]
    before: float
    after: float
    gain: Interval


class Tuned(NamedTuple):
    """The outcome of a search.

    Attributes:
        settings: For `make_adapter`: the best found, or the starting ones if those do better on
            the held-out videos.
        searched: On the videos that chose the settings, which flatters them.
        held_out: On videos that the search never saw.
    """

    settings: settings_file.TunedSettings
    searched: Comparison
    held_out: Comparison


def tune(
    recordings: Location | Sequence[Location],
    labels: Location,
    out: Location | None = None,
    **flags: Any,
) -> Tuned:
    """Does what `trust-jax tune` does: searches for the settings with the best mean metric.

    Args:
        recordings: A folder of recordings, or a list of them.
        labels: A label file or folder that names the same videos.
        out: A settings file to write, for `detect --settings`.
        **flags: The command's flags, as in `trials=32`. `method` may also be your own `Adapter`,
            whose state holds its numbers as `Settings`.
    """
    options, path = TuneOptions(labels=labels, **flags), Path(out).expanduser() if out else None
    options.require_labels()
    _adapter(options, {})  # Refuses bad settings before any work.
    given = [recordings] if isinstance(recordings, str | os.PathLike) else recordings
    videos = labelled_recordings(
        [Path(one).expanduser() for one in given], options.labels, options.first_frame
    )
    if path:
        if not settings_file.is_settings(path):
            check_not_input(path, [options.labels, *(video.path for video in videos)])
        check_not_part_of_run(path)
        check_out_file(path, options.overwrite)
    tuned = search(videos, options)
    if path and jax.process_index() == 0:
        method = options.method if isinstance(options.method, str) else None
        settings_file.write_settings(path, method, tuned.settings)
    return tuned


def search(videos: Sequence[LabelledRecording], options: TuneOptions) -> Tuned:
    """Searches on some of the videos, and checks the best settings on the others."""
    searched, held_out = (Benchmark(part, options.class_map) for part in split(videos, options))
    specs = searched.specs + held_out.specs
    for part in searched, held_out:
        for video, spec, origin in zip(part.videos, part.specs, part.origins, strict=True):
            settings_file.check_score_scale(options.settings, spec.score_scale, video.path)
            check_views(options.method, origin, video.path)
    changes, before, after = _search(searched, options)
    checked = _compare(held_out, *_scores(held_out, [{}, changes], options))
    kept = options.settings | changes if checked.gain.mean >= 0 else options.settings
    kept = settings_file.tuned_on(kept, (spec.score_scale for spec in specs))
    return Tuned(kept, _compare(searched, before, after), checked)


def format_tuned(tuned: Tuned, options: TuneOptions) -> str:
    """Returns the gains as a Markdown table, and what was concluded from them."""
    rows = [
        [name, len(part.videos), part.before, part.after, str(part.gain)]
        for name, part in {"searched": tuned.searched, "held out": tuned.held_out}.items()
    ]
    table = markdown([TITLES[options.metric], "Videos", "Start", "Tuned", "Gain [95%]"], rows)
    lines = [table, "", f"Held out: {', '.join(tuned.held_out.videos)}."]
    if tuned.settings == options.settings:
        lines.append("Nothing found beats the starting settings there, so they are kept.")
    return "\n".join(lines)


def split(
    videos: Sequence[LabelledRecording], options: TuneOptions
) -> tuple[list[LabelledRecording], list[LabelledRecording]]:
    """Holds out the named clips, or else a third of them. A clip's drifted copies go with it."""
    clips = sorted({video.clip for video in videos})
    for name in set(options.held_out) - set(clips):
        raise unknown_name("clip", name, clips)
    shuffled = np.random.default_rng(options.seed).permutation(clips).tolist()
    held_out = set(options.held_out or shuffled[: max(round(len(clips) / 3), 1)])
    if len(held_out) == len(clips):
        raise InputError("Tuning needs a clip to search on and another to hold out.")
    return (
        [video for video in videos if video.clip not in held_out],
        [video for video in videos if video.clip in held_out],
    )


def search_ranges(state: Any, names: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Returns the ranges of the named settings of a method's state, or of all that can be swept."""
    ranges = search_space(state)
    for name in set(names) - ranges.keys():
        raise unknown_name("setting to search", name, ranges)
    if not ranges:
        raise InputError("This method has no setting with a range to search.")
    return {name: ranges[name] for name in names or ranges}


def is_logarithmic(low: float, high: float) -> bool:
    """Returns whether a range is wide enough to be searched by ratios rather than steps."""
    return 0 < _LOG_SCALE_RATIO * low <= high


def _search(
    benchmark: Benchmark, options: TuneOptions
) -> tuple[dict[str, float], np.ndarray, np.ndarray]:
    """Returns the best changes found, and each video's score before and after them."""
    state = _adapter(options, {}).init(benchmark.specs[0])
    ranges = search_ranges(state, options.search)
    if not options.search and options.metric in METRICS and len(ranges) > 1:
        # It is also the threshold from which boxes are shown, which mAP takes no notice of.
        ranges.pop("confident_score", None)
    if options.metric == "hota" and "max_tracks" not in settings_of(state):
        raise InputError("HOTA scores tracks, and this method has none. Choose another --metric.")
    start = {name: settings_of(state)[name] for name in ranges}
    space = {name: _distribution(*ranges[name], value) for name, value in start.items()}

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    rng = np.random.default_rng(options.seed)
    sampler = optuna.samplers.TPESampler(seed=options.seed, n_startup_trials=_BATCH)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial(start)
    size = min(_BATCH, options.trials)
    rounds = range(0, options.trials, size)
    history: list[tuple[dict[str, float], np.ndarray]] = []
    for first in progress(rounds, len(rounds), "Searching", unit="batch"):
        # Nearly every point drawn at random from dozens of ranges is worse than the start. So a
        # trial keeps most of the best settings so far, and leaves a few to the sampler.
        best = study.best_params if first else start
        for _ in range(size if first else size - 1):
            kept = rng.permutation(list(best))[rng.integers(_MOVES_PER_TRIAL) + 1 :]
            study.enqueue_trial({name: best[name] for name in kept.tolist()})
        trials = [study.ask(space) for _ in range(size)]
        changes = [{k: v for k, v in trial.params.items() if v != start[k]} for trial in trials]
        scores = _scores(benchmark, changes, options)
        for trial, per_video in zip(trials, scores, strict=True):
            study.tell(trial, float(np.nanmean(per_video)))
        history += zip(changes, scores, strict=True)
    # The earliest of equals, so that a change which earns nothing is not kept.
    best_changes, after = max(history, key=lambda entry: np.nanmean(entry[1]))
    return best_changes, history[0][1], after


def _adapter(options: TuneOptions, changes: dict[str, float]) -> Adapter:
    make = make_adapter if isinstance(options.method, str) else with_settings
    return make(options.method, **options.settings | changes)


def _distribution(low: float, high: float, start: float) -> BaseDistribution:
    low, high = min(low, start), max(high, start)
    return FloatDistribution(low, high, log=is_logarithmic(low, high))


def _scores(
    benchmark: Benchmark, changes: list[dict[str, float]], options: TuneOptions
) -> np.ndarray:
    adapters = [_adapter(options, change) for change in changes]
    scores = benchmark.sweep(adapters, [options.metric])[..., 0]
    if np.isnan(scores).all():
        names = ", ".join(video.name for video in benchmark.videos)
        raise InputError(f"No requested class has a labelled object in {names}.")
    return scores


def _compare(benchmark: Benchmark, before: np.ndarray, after: np.ndarray) -> Comparison:
    gain = paired_interval(after - before, [video.clip for video in benchmark.videos])
    names = [video.name for video in benchmark.videos]
    return Comparison(names, float(np.nanmean(before)), float(np.nanmean(after)), gain)
