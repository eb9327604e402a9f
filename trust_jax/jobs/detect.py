"""`detect`: videos, streams or recordings in, and a folder of results for each out."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trust_jax.data.class_names import spelled_as
from trust_jax.data.images import list_files
from trust_jax.data.inputs import Fingerprint, files_among, name_inputs
from trust_jax.data.recording.read import is_recording
from trust_jax.data.settings_file import check_score_scale
from trust_jax.data.storage import printable
from trust_jax.data.video.streams import VIDEO_SUFFIXES, Input, Stream, parse_inputs
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.score_scale import ScaledState
from trust_jax.detection.settings import settings_of
from trust_jax.errors import CutShort, InputError
from trust_jax.iterators import progress
from trust_jax.jobs import sources, writing
from trust_jax.jobs.adapters import start_adapter
from trust_jax.jobs.detectors import load_detector
from trust_jax.jobs.signals import interruptible
from trust_jax.options import DetectOptions
from trust_jax.runs import migrate, summary
from trust_jax.runs.checkpoint import Checkpoint
from trust_jax.runs.folder import RunFolder, own_files, remove_metrics
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.outputs import OUTPUTS, Output
from trust_jax.types import Adapter, Image, Location

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector

logger = logging.getLogger(__name__)


@interruptible()
def detect(
    inputs: Location | Sequence[Location],
    model: "Location | Detector | Callable[[Image], Any] | None",
    out: Location,
    **flags: Any,
) -> dict[Path, int]:
    """Does what `trust-jax detect` does, and writes the same folder.

    Args:
        inputs: A video, a folder of frames, a stream or a recording, or a list of them.
        model: A Hugging Face id, a folder, a loaded detector, or your own function from an RGB
            image to `supervision.Detections` or `(boxes, scores, class_ids)`. None is the default
            model, and what a recording takes.
        out: The folder for the results. Several inputs get a folder each inside it.
        **flags: The command's flags, as in `classes=["car"]` or `offline=True`. `method` may also
            be your own `Adapter`, and `settings` a dictionary.

    Returns:
        The number of frames in each results folder.

    Raises:
        InputError: For a bad input or flag. Every input and folder is checked before the model
            loads.
    """
    options, root = DetectOptions(model=model, **flags), Path(out).expanduser()
    given = parse_inputs(inputs, options.every_frame, options.live)
    files = files_among(given)
    _check_options(options, given)
    detector = functools.cache(lambda: load_detector(options, flags.get("classes")))

    @functools.lru_cache(maxsize=1)
    def source_of(one: Input) -> sources.Source:
        if isinstance(one, Path) and is_recording(one):
            return sources.Replay(one, options)
        return sources.Footage(one, options, detector)

    paths = [root] if len(given) == 1 else [root / name for name in name_inputs(files)]
    folders = {}
    for one, path in zip(given, paths, strict=True):
        fingerprint, read = Fingerprint.of(one), files_among([one, *filter(None, [options.video])])
        names = [name for output in _outputs_of(source_of(one)) for name in output.files]
        folders[one] = RunFolder(
            path, DetectManifest, fingerprint, names, read, options.resume, options.overwrite
        )
        folders[one].check()

    counts = {}
    for one, folder in folders.items():
        source, earlier = source_of(one), folder.resumed()
        if earlier:
            source.continue_from(earlier)
        is_open = isinstance(source, sources.Footage) and not options.score_scale
        follows_scores = is_open and not getattr(detector(), "has_score_scale", True)
        if not follows_scores:
            check_score_scale(options.settings, source.spec.score_scale, one)
        adapter, state = start_adapter(options, source.spec, folder, follows_scores)
        manifest_of = functools.partial(_describe, one, source, options)
        folder.check(run := manifest_of(state))
        if not folder.is_finished(run):
            for parent in filter(lambda path: path.is_relative_to(root), folder.path.parents):
                remove_metrics(parent)  # Those scores pool this run with others.
            _run(adapter, state, source, folder, manifest_of)
        counts[folder.path] = DetectManifest.read(folder.path).frames
    return counts


def describe(folder: Path) -> str:
    """Returns what the command prints of a finished run."""
    run = DetectManifest.read(folder)
    own = own_files(folder, run)
    names = [name for output in OUTPUTS for name in output.files if name in own]
    written = ", ".join(name for name in names if not name.endswith(".npy"))
    return "\n".join([f"Wrote {run.frames} frames to {folder}: {written}", *summary.counts(folder)])


def _check_options(options: DetectOptions, inputs: Sequence[Input]) -> None:
    if isinstance(method := options.method, str):
        make_adapter(method, **options.settings)
        if options.offline and not METHODS[method].has_tracks:
            raise InputError(f"--offline smooths tracks, and {method} has none.")
    if isinstance(inputs[0], Stream) and (options.offline or options.resume):
        flag = "--offline" if options.offline else "--resume"
        raise InputError(f"{flag} needs a file: {inputs[0]} can be read only once.")
    if options.classes:
        spelled_as(options.classes, options.class_thresholds)
    for folder in (one for one in inputs if isinstance(one, Path) and one.is_dir()):
        for video in list_files(folder, VIDEO_SUFFIXES)[:1]:
            logger.warning("Only the images in %s are read. Give %s by name.", folder, video.name)
    is_replay = all(isinstance(one, Path) and is_recording(one) for one in inputs)
    if options.video and not (is_replay and len(inputs) == 1):
        raise InputError("--video is the footage of one recording or detection file.")
    if is_replay and (options.model or options.size or options.tile_size):
        logger.warning("A recording is replayed as it is: --model and its sizes do nothing.")


def _outputs_of(source: sources.Source) -> list[type[Output]]:
    return [output for output in OUTPUTS if source.has_images or not output.needs_images]


def _describe(
    given: Input, source: sources.Source, options: DetectOptions, state: Any
) -> DetectManifest:
    spec, origin, settings = source.spec, source.origin._asdict(), settings_of(state)
    scale = state.score_scale if isinstance(state, ScaledState) else spec.score_scale
    threshold = settings.get("confident_score", scale.confident)
    return DetectManifest(
        input=printable(given),
        working_directory=printable(Path.cwd()),
        model=origin.pop("detector") or None,
        **origin,
        classes=list(spec.class_names),
        method=options.method if isinstance(options.method, str) else "custom",
        settings=settings,
        given_settings=sorted(options.settings),
        max_frames=options.max_frames,
        fps=source.fps,
        image_size=options.image_size and list(options.image_size),
        first_frame=options.first_frame,
        first_image_id=source.first_image_id,
        video=printable(options.video) if options.video else None,
        video_fingerprint=source.video_fingerprint,
        motion=source.motion,
        detect_every=options.detect_every,
        offline=options.offline,
        threshold=threshold if options.threshold is None else options.threshold,
        class_thresholds=spelled_as(spec.class_names, options.class_thresholds),
        score_scale=list(dataclasses.astuple(scale)),
    )


def _run(
    adapter: Adapter,
    state: Any,
    source: sources.Source,
    folder: RunFolder,
    manifest_of: Callable[[Any], DetectManifest],
) -> None:
    """Runs the method over one source into one folder, so that a crash loses only seconds."""
    path, run = folder.last_checkpoint(), manifest_of(state)
    start = Checkpoint.load(path, like=state) if path else Checkpoint(0, state)
    folder.check_length(start.seen, run)
    calls = start.schedule and int(start.schedule.passes)
    run = dataclasses.replace(run, frames=start.frames, detector_calls=calls)
    with contextlib.ExitStack() as stack:
        steps = source.steps(adapter, start)
        stack.callback(steps.close)
        noted = writing.noting_sparse_passes(steps, run)
        counted = progress(noted, source.num_frames, folder.path.name, start.seen)
        stack.callback(counted.close)
        batches = (writing.smoothed if run.offline else writing.as_they_come)(counted, start)
        first = list(itertools.islice(batches, 1))  # Nothing is touched until a frame has worked.

        stack.enter_context(folder.writing(run, keep=start.seen > 0))
        if start.seen:
            migrate.add_missing_files(folder.claim, run.frames)
        images, failure = source.images_again(), None
        with contextlib.ExitStack() as opened:
            outputs = [
                opened.enter_context(contextlib.closing(output(folder, run, images)))
                for output in _outputs_of(source)
            ]
            writer = writing.Writer(outputs, source, images, folder, run, manifest_of)
            try:
                writer.write(itertools.chain(first, batches))
            except CutShort as error:  # A stream cannot be resumed, so it is summarised now.
                failure = error
        for output in outputs:
            output.finish(dataclasses.replace(writer.run, frames=writer.frames))
        folder.note(writer.frames, complete=not failure)
        if failure:
            failure.add_note(f"Its first {writer.frames} frames are in {folder.path}.")
            raise failure
