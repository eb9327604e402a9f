"""The segmentation job: images in; masks, overlays, scores and the adapted model out."""

import contextlib
import dataclasses
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import PIL.Image

import trust_jax
from trust_jax.data import npz
from trust_jax.data.masks import Mask, fit_scheme
from trust_jax.data.storage import atomic_write
from trust_jax.errors import InputError
from trust_jax.evaluation.mask_scores import Tally
from trust_jax.models.segmenter import DEFAULT_MODEL, SegmenterFiles, save_segmenter
from trust_jax.pipeline import results
from trust_jax.pipeline.annotated_video import AnnotatedVideo
from trust_jax.pipeline.drawing import colour_of
from trust_jax.pipeline.inputs import Fingerprint
from trust_jax.pipeline.interruption import between_frames, interruptible
from trust_jax.pipeline.prefetch import prefetch
from trust_jax.pipeline.progress import progress
from trust_jax.pipeline.run_folder import RunFolder
from trust_jax.pipeline.run_migration import MODEL_FILES
from trust_jax.pipeline.segment_inputs import Picture, label_scheme, open_pictures
from trust_jax.pipeline.state import state_arrays, state_from
from trust_jax.segmentation.methods import DEFAULT_METHOD, make_segmentation_adapter
from trust_jax.segmentation.state import State, adapted_segmenter
from trust_jax.segmentation.steps import Prediction, detailed_step

METRICS_VERSION = 1

_OVERLAY_VIDEO = "overlay.mp4"
_PALETTE = bytes(level for label in range(256) for level in colour_of(label, label))

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of `trust-jax segment`, which docs/segmentation.md describes."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    size: tuple[int, int] | None = None
    method: str = DEFAULT_METHOD
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    labels: Path | None = None
    max_frames: int | None = None
    resume: bool = False
    overwrite: bool = False


@dataclasses.dataclass
class _Progress:
    """Where a run stands, which is what its checkpoint holds."""

    state: State
    tally: Tally = dataclasses.field(default_factory=Tally)
    frames: int = 0
    skipped: int = 0

    def advance(self, state: State, prediction: Prediction, labels: Mask | None) -> None:
        if labels is not None:
            self.tally.add(prediction.mask, prediction.confidence, labels)
        self.state, self.frames = state, self.frames + 1
        self.skipped += int(np.isnan(prediction.loss))

    def save(self, path: Path) -> None:
        """The source model is left out: it is loaded again anyway."""
        counts = np.array([self.frames, self.skipped, self.tally.frames])
        own = {"counts": counts, "confusion": self.tally.confusion, "bins": self.tally.bins}
        npz.write_npz(path, state_arrays(self.state.learned) | own)

    @classmethod
    def load(cls, path: Path, initial: State) -> "_Progress":
        stored = npz.open_npz(path)
        if not (names := {"counts", "confusion", "bins"}) <= stored.keys():
            raise InputError(f"{path} is damaged. Use --overwrite.")
        own = {name: stored.pop(name).read() for name in names}
        frames, skipped, scored = own["counts"].tolist()
        state = initial._replace(learned=state_from(stored, initial.learned, path))
        return cls(state, Tally(own["confusion"], own["bins"], scored), frames, skipped)


@interruptible()
def segment(images: Path, out: Path, options: Options) -> tuple[int, dict[str, Any] | None]:
    """Adapts to the images in order. The method never sees their labels.

    A signal ends the run between two images, with the model and the scores so far saved.

    Returns:
        The number of masks and, if there are labels, the contents of metrics.json.
    """
    adapter = make_segmentation_adapter(options.method, **options.settings)
    source = open_pictures(images, options.labels, options.max_frames)
    names = [name for stem in source.names for name in _files_of(stem, source.fps)]
    names += [results.CHECKPOINT, *MODEL_FILES, *[results.METRICS] * bool(options.labels)]
    model = Path(options.model).expanduser()
    inputs = [images, model, *filter(None, [options.labels])]
    folder = RunFolder(
        out, "segment", source.fingerprint, names, inputs, options.resume, options.overwrite
    )
    run: dict[str, Any] = {
        "versions": {module.__name__: module.__version__ for module in (trust_jax, jax)},
        "input": str(images),
        "labels_fingerprint": Fingerprint(source.label_files).up_to(0),
        "model": str(model.resolve()) if model.exists() else options.model,
        "method": options.method,
        "max_frames": options.max_frames,
    }
    folder.check(run)

    files = SegmenterFiles(options.model, options.size, options.revision)
    scheme = fit_scheme(label_scheme(files.spec), source.label_files)
    source.check(scheme)
    done = _Progress(adapter.init(files.load()))
    run |= {
        "revision": files.revision,
        "size": files.spec.shape[::-1],
        "classes": files.spec.class_names,
        "settings": done.state.settings.in_effect(),
    }
    folder.check(run)
    if folder.resumed() and (out / results.CHECKPOINT).exists():
        done = _Progress.load(out / results.CHECKPOINT, done.state)
        folder.check_length(done.frames, run)

    if not folder.is_finished(run):
        # Reading, the network and writing overlap.
        ahead = prefetch(_steps(done.state, prefetch(source.read(scheme, done.frames))), depth=1)
        with contextlib.ExitStack() as stack:
            steps = progress(ahead, source.total, str(images), done.frames)
            stack.callback(steps.close)
            first = list(itertools.islice(steps, 1))  # Nothing is touched until one has worked.
            stack.enter_context(folder.writing(run, done.frames, keep=done.frames > 0))
            writer = stack.enter_context(contextlib.closing(MaskWriter(folder, source.fps)))
            if source.fps:
                writer.redraw(itertools.islice(source.read(scheme), done.frames))
            _write(itertools.chain(first, steps), writer, done, folder, bool(options.labels))
    return done.frames, done.tally.report(run["classes"]) if options.labels else None


def _steps(state: State, images: Iterable[Picture]) -> Iterator[tuple[Picture, State, Prediction]]:
    for image in images:
        state, prediction = detailed_step(state, image.image)
        yield image, state, prediction


def _write(
    steps: Iterator[tuple[Picture, State, Prediction]],
    writer: "MaskWriter",
    done: _Progress,
    folder: RunFolder,
    is_scored: bool,
) -> None:
    """Writes each mask, with a checkpoint now and then, and all the rest on the way out."""

    def save() -> None:
        with folder.checkpoint(done.frames, done.frames) as path:
            done.save(path)

    is_complete = False
    with between_frames(steps, ends=False) as taken:
        try:
            for image, state, prediction in taken:
                writer.write(image, np.asarray(prediction.mask, np.uint8))
                done.advance(state, prediction, image.labels)
                if folder.is_checkpoint_due:
                    save()
            is_complete = True
        finally:
            save()
            if done.skipped:
                message = "%d of %d steps were not finite and taught nothing."
                logger.warning(message, done.skipped, done.frames)
            paths = [folder.claim(name) for name in MODEL_FILES]
            save_segmenter(adapted_segmenter(done.state), paths[0].parent)
            if is_scored:
                report = done.tally.report(done.state.source.spec.class_names)
                results.write_metrics(folder.path, {"version": METRICS_VERSION, **report})
            folder.note(
                done.frames, done.frames, skipped_updates=done.skipped, complete=is_complete
            )


def _files_of(stem: str, fps: float | None) -> tuple[str, str]:
    """Returns the names of an image's mask and of its overlay."""
    return f"masks/{stem}.png", _OVERLAY_VIDEO if fps else f"overlays/{stem}.jpg"


class MaskWriter:
    """Writes each mask, and its overlay as an image or, given `fps`, as a frame of one video."""

    def __init__(self, folder: RunFolder, fps: float | None) -> None:
        self._folder, self._fps = folder, fps
        self._video = AnnotatedVideo(folder.claim(_OVERLAY_VIDEO), (), fps) if fps else None

    def write(self, image: Picture, mask: Mask) -> None:
        ids = PIL.Image.fromarray(mask)
        with atomic_write(self._path(image, 0), self._folder.path) as file:
            ids.save(file, "png", compress_type=zlib.Z_RLE)
        self._overlay(image, ids)

    def redraw(self, images: Iterable[Picture]) -> None:
        """Draws the frames of an earlier run: a video cannot be cut at just any frame."""
        for image in images:
            with PIL.Image.open(self._path(image, 0)) as ids:
                self._overlay(image, ids)

    def close(self) -> None:
        if self._video:
            self._video.close()

    def _overlay(self, image: Picture, ids: PIL.Image.Image) -> None:
        ids.putpalette(_PALETTE)
        overlay = PIL.Image.blend(PIL.Image.fromarray(image.image), ids.convert("RGB"), 0.45)
        if self._video:
            self._video.write(image.time, np.asarray(overlay), np.empty(0, results.BOX))
        else:
            overlay.save(self._path(image, 1), quality=90)

    def _path(self, image: Picture, which: int) -> Path:
        return self._folder.claim(_files_of(image.name, self._fps)[which])
