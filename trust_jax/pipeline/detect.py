"""The main job: videos, streams or recordings in, a folder of results for each out."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av
import jax

import trust_jax
from trust_jax.data.recording import is_recording
from trust_jax.data.streams import Input, Stream
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.settings import settings_of
from trust_jax.errors import InputError
from trust_jax.pipeline import results
from trust_jax.pipeline.inputs import Fingerprint, files_among, name_inputs
from trust_jax.pipeline.interruption import interruptible
from trust_jax.pipeline.options import Options
from trust_jax.pipeline.run_folder import RunFolder
from trust_jax.pipeline.sources import PictureSource, RecordingSource, Source
from trust_jax.pipeline.streaming import DetectorChoice
from trust_jax.pipeline.thresholds import spelled_as
from trust_jax.pipeline.writing import write_results
from trust_jax.settings import upgraded_settings

logger = logging.getLogger(__name__)


@interruptible()
def detect(inputs: Sequence[Input], out: Path, options: Options) -> dict[Path, int]:
    """Runs a method over each input, with one model load and separate state.

    One input is written to `out`, and several to a folder each inside it. Every input and folder
    is checked before the model loads.

    Returns:
        The number of frames in each results folder.
    """
    files = files_among(inputs)
    _check_options(options, inputs)
    detector = functools.cache(options.detector.load)

    @functools.lru_cache(maxsize=1)
    def source_of(given: Input) -> Source:
        if isinstance(given, Path) and is_recording(given):
            return RecordingSource(given, options)
        return PictureSource(given, options, detector)

    folders = [out] if len(inputs) == 1 else [out / name for name in name_inputs(files)]
    jobs = []
    for given, path in zip(inputs, folders, strict=True):
        fingerprint, source = Fingerprint.of(given), source_of(given)
        names = [results.CHECKPOINT, *results.GROWING_FILES, *results.SUMMARY_FILES]
        names += [results.VIDEO] * isinstance(source, PictureSource)
        read = files_among([given])
        folder = RunFolder(
            path, "detect", fingerprint, names, read, options.resume, options.overwrite
        )
        run = {"input": str(given), **_describe(source, options)}
        folder.check(run)
        jobs.append((given, folder, run))
    only_classes = DetectorChoice(classes=options.detector.classes)
    if files and all(map(is_recording, files)) and options.detector != only_classes:
        logger.warning(
            "A recording is replayed as it is: --model, --size, --tile_size and --dtype do nothing."
        )
    return {
        folder.path: _run(source_of(given), folder, run, out, options)
        for given, folder, run in jobs
    }


def _check_options(options: Options, inputs: Sequence[Input]) -> None:
    make_adapter(options.method, **options.settings)
    if options.offline and not METHODS[options.method].has_tracks:
        raise InputError(f"--offline smooths tracks, and {options.method} has none.")
    if isinstance(inputs[0], Stream) and (options.offline or options.resume):
        flag = "--offline" if options.offline else "--resume"
        raise InputError(f"{flag} needs a file: {inputs[0]} can be read only once.")
    if options.detector.classes:
        spelled_as(options.detector.classes, options.class_thresholds)


def _describe(source: Source, options: Options) -> dict[str, Any]:
    """Returns the part of `run.json` that is known before the model loads."""
    origin = source.origin._asdict()
    del origin["revision"]
    return {
        "versions": {module.__name__: module.__version__ for module in (trust_jax, jax, av)},
        "method": options.method,
        "model": origin.pop("detector") or None,
        **origin,
        "fps": source.fps,
        "image_size": options.image_size,
        "first_frame": options.first_frame,
        "first_image_id": source.first_image_id,
        "detect_every": options.detect_every,
        "offline": options.offline,
        "max_frames": options.max_frames,
    }


def _run(
    source: Source, folder: RunFolder, run: dict[str, Any], out: Path, options: Options
) -> int:
    spec = source.spec
    defaults = {}
    if earlier := folder.resumed():  # It keeps the defaults that it began with, across an upgrade.
        known = settings_of(make_adapter(options.method, **options.settings).init(spec))
        taken = {k: v for k, v in earlier["settings"].items() if k not in earlier["given_settings"]}
        defaults = {k: v for k, v in upgraded_settings(taken, known).items() if k in known}
    adapter = make_adapter(options.method, **{**defaults, **options.settings})
    state = adapter.init(spec)
    settings = settings_of(state)
    threshold = settings["confident_score"] if options.threshold is None else options.threshold
    run = run | {
        "revision": source.revision,
        "classes": spec.class_names,
        "threshold": threshold,
        "class_thresholds": spelled_as(spec.class_names, options.class_thresholds),
        "score_scale": dataclasses.astuple(spec.score_scale),
        "settings": settings,
        "given_settings": sorted(options.settings),
    }
    folder.check(run)
    if earlier and folder.is_finished(run):
        return earlier["frames"]
    for parent in folder.path.parents:  # Their scores pool this run with others.
        if parent.is_relative_to(out):
            results.remove_metrics(parent)
    return write_results(adapter, state, source, folder, run)
