"""Measures what the exposure stage gains under drift, and what it costs on clear video.

python -m experiments.exposure --data=CLIPS --model=facebook/detr-resnet-50 --size=480

Each recording of --data is made again with the stage on, unless --exposed already holds it.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from experiments import study
from trust_jax.cli import shared_flags
from trust_jax.data.dataset import LabelledRecording
from trust_jax.data.video import Video, open_video
from trust_jax.detection.methods import DEFAULT_METHOD, make_adapter
from trust_jax.errors import InputError
from trust_jax.evaluation.bootstrap import paired_interval
from trust_jax.evaluation.report import TITLES, markdown, summarise
from trust_jax.filters import exposure
from trust_jax.pipeline.record import record_many
from trust_jax.pipeline.record_inputs import Edits
from trust_jax.pipeline.streaming import DetectorChoice

FLAGS = flags.FLAGS

_BASELINE = "vanilla"
_TUNING_CLIPS = ("kitti-0005", "mot15-tud-campus", "pets09")

_Scores = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""By column, then video, then metric."""


def _study() -> study.Output:
    if not Path(FLAGS.data, "clips").expanduser().is_dir():
        raise InputError(f"{FLAGS.data} has no clips folder. Choose another with --data.")
    plain = study.load_data()
    changed = {video.name: _count_changed(video) for video in plain.videos if not _drift(video)}
    # Untouched frames give the same outputs, so such a clip needs no second recording.
    exposed = plain._replace(
        videos=[v if changed.get(v.name) == 0 else _with_exposure(v) for v in plain.videos]
    )
    benchmarks = {"": plain.benchmark(), " + exposure": exposed.benchmark()}
    scores = {
        method + suffix: summarise(benchmark.score(make_adapter(method)))["per_video"]
        for method in (_BASELINE, DEFAULT_METHOD)
        for suffix, benchmark in benchmarks.items()
    }
    sections = ["# The exposure stage", f"The drift is synthetic. {plain.describe()}"]
    for metric in ("map50", "map"):
        sections += [f"## {TITLES[metric]}", *_tables(plain.videos, scores, metric)]
    sections.append(markdown(["Clear video", "Frames changed"], changed.items()))
    details = {"data": plain.describe(), "scores": scores, "changed_frames": changed}
    return study.Output("\n\n".join(sections), details, _plot(scores))


def _drift(video: LabelledRecording) -> str | None:
    condition = video.name.removeprefix(video.clip).removeprefix(".")
    return None if condition in ("", "clear") else condition


def _open(video: LabelledRecording) -> Video:
    path = Path(FLAGS.data, "clips", video.clip, "video.mp4").expanduser()
    return Edits(drift=_drift(video)).apply(functools.partial(open_video, path))


def _open_corrected(video: LabelledRecording) -> Video:
    opened = _open(video)
    return opened._replace(frames=exposure.corrected(opened.frames, **exposure.FOR_DETECTORS))


def _count_changed(video: LabelledRecording) -> int:
    pairs = zip(_open(video).frames, _open_corrected(video).frames, strict=True)
    return sum(not np.array_equal(before, after) for (_, before), (_, after) in pairs)


def _with_exposure(video: LabelledRecording) -> LabelledRecording:
    folder = Path(FLAGS.exposed or Path(FLAGS.out, "exposure_recordings")).expanduser()
    if FLAGS.record:
        choice = _same_detector(video)
        origin = choice.origin()._replace(edits=str(Edits(drift=_drift(video))), exposure=True)
        streams = {video.name: functools.partial(_open_corrected, video)}
        record_many(_load(choice), streams, folder, origin)
    return video._replace(path=folder / f"{video.name}.npz")


def _same_detector(video: LabelledRecording) -> DetectorChoice:
    """Returns the detector that made `video`: any other would spoil the comparison."""
    recording = video.load()
    origin, classes = recording.origin, recording.spec.class_names
    if origin.exposure:
        raise InputError(f"{video.path} is no baseline. Record it with --noexposure.")
    if origin.detector:
        size, tile_size = origin.size or None, origin.tile_size or None
        return DetectorChoice(origin.detector, classes, size, origin.dtype, tile_size)
    if not FLAGS["model"].present:
        raise InputError(f"{video.path} names no detector. Give the --model and --size it had.")
    return dataclasses.replace(shared_flags.detector_choice(), classes=classes)


_load = functools.cache(DetectorChoice.load)


def _tables(videos: Sequence[LabelledRecording], scores: _Scores, metric: str) -> list[str]:
    """Returns each video's scores, and the mean gains of groups of videos."""
    rows = {
        v.name: np.array([column[v.name][metric] for column in scores.values()]) for v in videos
    }
    drifted = [video for video in videos if _drift(video)]
    groups = {
        "All drift": drifted,
        "Held-out clips": [video for video in drifted if video.clip not in _TUNING_CLIPS],
        "Tuning clips": [video for video in drifted if video.clip in _TUNING_CLIPS],
    }
    for video in videos:
        groups.setdefault(_drift(video) or "clear", []).append(video)

    def gains(members: Sequence[LabelledRecording]) -> list[str]:
        baseline, *others = np.transpose([rows[video.name] for video in members])
        clips = [video.clip for video in members]
        return [str(paired_interval(other - baseline, clips)) for other in others]

    means = [[name, len(members), *gains(members)] for name, members in groups.items() if members]
    return [
        markdown(["Video", *scores], [[name, *row] for name, row in rows.items()]),
        markdown([f"Gain over {_BASELINE} [95%]", "Videos", *list(scores)[1:]], means),
    ]


def _plot(scores: _Scores) -> Figure:
    names = list(scores[_BASELINE])
    figure = Figure(figsize=(8, 2 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    for (title, column), marker in zip(scores.items(), "|ox+", strict=False):
        axes.plot([column[name]["map50"] for name in names], names, marker, label=title)
    axes.set(xlabel=TITLES["map50"], title="The exposure stage under synthetic drift")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    flags.DEFINE_string(
        "exposed", None, "For the new recordings. Default: OUT/exposure_recordings."
    )
    study.run("exposure", _study)
