"""The main job: videos or recordings in, a folder of results for each out."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

import av
import jax

import trust_jax
from trust_jax.data.recording import is_recording
from trust_jax.detection.health import problems
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.settings import settings_of
from trust_jax.errors import InputError
from trust_jax.pipeline import results
from trust_jax.pipeline.annotated_video import AnnotatedVideo
from trust_jax.pipeline.destination import Destination
from trust_jax.pipeline.inputs import fingerprint, name_inputs
from trust_jax.pipeline.options import Options
from trust_jax.pipeline.progress import progress
from trust_jax.pipeline.results_writer import ResultsWriter
from trust_jax.pipeline.sources import PictureSource, RecordingSource, Source, Step, smoothed
from trust_jax.pipeline.streaming import DetectorChoice
from trust_jax.types import Adapter

CHECKPOINT_SECONDS = 5.0
"""How much work a crash can lose."""

logger = logging.getLogger(__name__)


def detect(inputs: Sequence[Path], out: Path, options: Options) -> dict[Path, int]:
    """Runs a method over each input, with one model load and separate state.

    One input is written to `out`, and several to a folder each inside it. Every input and folder
    is checked before the model loads.

    Returns:
        The number of frames in each results folder.
    """
    adapter = make_adapter(options.method, **options.settings)
    if options.offline and not METHODS[options.method].has_tracks:
        raise InputError(f"--offline smooths tracks, and {options.method} has none.")
    detector = functools.cache(options.detector.load)

    @functools.lru_cache(maxsize=1)
    def source_of(path: Path) -> Source:
        if is_recording(path):
            return RecordingSource(path, options)
        return PictureSource(path, options, detector)

    jobs = []
    for name, path in name_inputs(inputs).items():
        folder = out if len(inputs) == 1 else out / name
        destination = Destination(folder, options.resume, options.overwrite)
        run = {"input": str(path), "input_fingerprint": fingerprint(path)}
        run |= _describe(source_of(path), options)
        destination.check(run)
        jobs.append((path, destination, run))
    only_classes = DetectorChoice(classes=options.detector.classes)
    if all(map(is_recording, inputs)) and options.detector != only_classes:
        logger.warning("A recording is replayed as it is: --model, --size and --dtype do nothing.")
    return {
        destination.folder: _run(adapter, source_of(path), destination, run, options)
        for path, destination, run in jobs
    }


def _describe(source: Source, options: Options) -> dict[str, Any]:
    """Returns the part of `run.json` that is known before the model loads."""
    origin = source.origin._asdict()
    return {
        "versions": {module.__name__: module.__version__ for module in (trust_jax, jax, av)},
        "method": options.method,
        "model": origin.pop("detector") or None,
        **origin,
        "fps": source.fps,
        "image_size": options.image_size,
        "detect_every": options.detect_every,
        "offline": options.offline,
        "max_frames": options.max_frames,
    }


def _run(
    adapter: Adapter,
    source: Source,
    destination: Destination,
    run: dict[str, Any],
    options: Options,
) -> int:
    folder, classes = destination.folder, source.spec.class_names
    state = adapter.init(source.spec)
    settings = settings_of(state)
    threshold = settings["confident_score"] if options.threshold is None else options.threshold
    run = run | {"classes": classes, "threshold": threshold, "settings": settings}
    destination.check(run)
    if destination.is_finished(run):
        return results.read_run(folder)["frames"]

    # The smoother's window is not in the checkpoint, so an unfinished offline run starts again.
    start, state = (0, state) if options.offline else destination.restore(state)
    causal = progress(source.steps(adapter, state, start), source.num_frames, folder.name, start)
    steps = smoothed(causal, source) if options.offline else causal
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(causal))
        first = list(itertools.islice(steps, 1))  # Nothing is touched until a frame has worked.
        stack.enter_context(destination.lock())
        destination.check(run)  # Again: loading and compiling may have taken minutes.
        if not start:
            destination.clear()
        results.write_run(folder, run | {"frames": start, "complete": False})
        writer = ResultsWriter(folder, classes, threshold, start)
        stack.callback(writer.close)
        video = None
        if isinstance(source, PictureSource):
            video = AnnotatedVideo(folder / results.VIDEO, classes, source.fps)
            stack.callback(video.close)
            if start:  # A video cannot be cut at any frame, but drawing it again is cheap.
                earlier = zip(writer.written(), source.frames(), strict=False)
                for boxes, (time, image) in progress(earlier, start, "Redrawing"):
                    video.write(time, image, boxes)
        _write(itertools.chain(first, steps), writer, video, destination, run)
    results.write_run(folder, run | {"frames": writer.num_frames, "complete": True})
    return writer.num_frames


def _write(
    steps: Iterable[Step],
    writer: ResultsWriter,
    video: AnnotatedVideo | None,
    destination: Destination,
    run: dict[str, Any],
) -> None:
    """Writes each step as it comes, with a checkpoint now and then and on the way out."""
    reported: set[str] = set()

    def checkpoint(frames: int, state: Any) -> None:
        writer.commit()  # In this order, so that no count on disk is ahead of what it counts.
        destination.save(frames, state)
        results.write_run(destination.folder, run | {"frames": frames, "complete": False})
        for kind, message in problems(state).items():
            if kind not in reported:
                reported.add(kind)
                logger.warning("%s: %s", run["input"], message)

    unsaved, saved_at = None, -math.inf
    try:
        for step in steps:
            shown = writer.write(step.time, step.detections)
            if video and step.image is not None:
                video.write(step.time, step.image, shown)
            if step.state is not None:
                unsaved = writer.num_frames, step.state
                if monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    checkpoint(*unsaved)
                    unsaved, saved_at = None, monotonic()
    finally:
        if unsaved:
            checkpoint(*unsaved)
