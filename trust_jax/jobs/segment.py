"""`segment`: images in; masks, overlays, scores and the adapted model out."""

import contextlib
import dataclasses
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import PIL.Image

from trust_jax.data import npz
from trust_jax.data.inputs import Fingerprint
from trust_jax.data.labelled_images import LabelledImage, open_images
from trust_jax.data.masks import Mask, fit_scheme
from trust_jax.data.storage import atomic_write, printable
from trust_jax.data.video.streams import parse_input
from trust_jax.data.video.write import VideoWriter, colour_of
from trust_jax.errors import InputError, UsageError
from trust_jax.evaluation.mask_scores import Tally
from trust_jax.evaluation.report import markdown
from trust_jax.iterators import prefetch, progress
from trust_jax.jobs.signals import between_frames, interruptible
from trust_jax.models.segmenter import DEFAULT_MODEL, SegmenterFiles, save_segmenter
from trust_jax.options import SegmentOptions
from trust_jax.runs.folder import METRICS, RunFolder, write_metrics
from trust_jax.runs.manifest import SegmentManifest
from trust_jax.runs.state import state_arrays, state_from
from trust_jax.segmentation.methods import make_segmentation_adapter
from trust_jax.segmentation.presets import DEFAULT_METHOD
from trust_jax.segmentation.state import State, adapted_segmenter
from trust_jax.segmentation.steps import Prediction, detailed_step

METRICS_VERSION = 1

_MODEL_FILES = (
    *("model/config.json", "model/preprocessor_config.json"),
    *("model/model.safetensors", "model/model_prompts.safetensors"),
)
_OVERLAY_VIDEO = "overlay.mp4"
_PALETTE = bytes(level for label in range(256) for level in colour_of(label, label))

logger = logging.getLogger(__name__)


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
def segment(given: str, out: Path, options: SegmentOptions) -> str:
    """Adapts to the images in order, and returns a summary. The method never sees the labels.

    A signal ends the run between two images, with the model and the scores so far saved.
    """
    if not isinstance(images := parse_input(given), Path):
        raise UsageError("segment reads files, not a camera, URL or pipe. Save the video first.")
    method, model = options.method or DEFAULT_METHOD, options.model or DEFAULT_MODEL
    adapter = make_segmentation_adapter(method, **options.settings)
    source = open_images(images, options.labels, options.max_frames)
    names = [name for stem in source.names for name in _files_of(stem, source.fps)]
    names += [*_MODEL_FILES, *[METRICS] * bool(options.labels)]
    inputs = [images, Path(model).expanduser(), *filter(None, [options.labels])]
    folder = RunFolder(
        out, SegmentManifest, source.fingerprint, names, inputs, options.resume, options.overwrite
    )
    folder.check()

    files = SegmenterFiles(model, options.size, options.revision)
    scheme = fit_scheme(files.spec.label_scheme, source.label_files)
    source.check(scheme)
    done = _Progress(adapter.init(files.load()))
    run = SegmentManifest(
        input=printable(images),
        labels_fingerprint=Fingerprint(source.label_files, True).up_to(len(source.label_files)),
        model=files.checkpoint.name,
        revision=files.checkpoint.revision,
        size=list(files.spec.shape[::-1]),
        classes=list(files.spec.class_names),
        method=method,
        settings=done.state.settings.in_effect(),
        max_frames=options.max_frames,
    )
    folder.check(run)
    if path := folder.last_checkpoint():
        done = _Progress.load(path, done.state)
        folder.check_length(done.frames, run)
        run = dataclasses.replace(run, frames=done.frames)

    if not folder.is_finished(run):
        # Reading, the network and writing overlap.
        ahead = prefetch(_steps(done.state, prefetch(source.read(scheme, done.frames))), depth=1)
        with contextlib.ExitStack() as stack:
            steps = progress(ahead, source.total, str(images), done.frames)
            stack.callback(steps.close)
            first = list(itertools.islice(steps, 1))  # Nothing is touched until one has worked.
            stack.enter_context(folder.writing(run, keep=done.frames > 0))
            writer = stack.enter_context(contextlib.closing(MaskWriter(folder, source.fps)))
            if source.fps:
                writer.redraw(itertools.islice(source.read(scheme), done.frames))
            _write(itertools.chain(first, steps), writer, done, folder, bool(options.labels))
    summary = f"{out}: {done.frames} masks"
    if not options.labels:
        return summary
    report, columns = done.tally.report(run.classes), ("class", "iou", "precision", "recall")
    rows = [[row[key] for key in columns] for row in report["per_class"]]
    return (
        f"{markdown(['Class', 'IoU', 'Precision', 'Recall'], rows)}\n\n{summary}. On the "
        f"{report['frames']} with labels: mIoU {report['miou']:.2f}, ECE {report['ece']:.2f}."
    )


def _steps(
    state: State, images: Iterable[LabelledImage]
) -> Iterator[tuple[LabelledImage, State, Prediction]]:
    for image in images:
        state, prediction = detailed_step(state, image.image)
        yield image, state, prediction


def _write(
    steps: Iterator[tuple[LabelledImage, State, Prediction]],
    writer: "MaskWriter",
    done: _Progress,
    folder: RunFolder,
    is_scored: bool,
) -> None:
    """Writes each mask, with a checkpoint now and then, and all the rest on the way out."""

    def save() -> None:
        with folder.checkpoint(done.frames) as path:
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
            paths = [folder.claim(name) for name in _MODEL_FILES]
            save_segmenter(adapted_segmenter(done.state), paths[0].parent)
            if is_scored:
                report = done.tally.report(done.state.source.spec.class_names)
                write_metrics(folder.path, {"version": METRICS_VERSION, **report})
            folder.note(done.frames, skipped_updates=done.skipped, complete=is_complete)


def _files_of(stem: str, fps: float | None) -> tuple[str, str]:
    """Returns the names of an image's mask and of its overlay."""
    return f"masks/{stem}.png", _OVERLAY_VIDEO if fps else f"overlays/{stem}.jpg"


class MaskWriter:
    """Writes each mask, and its overlay as an image or, given `fps`, as a frame of one video."""

    def __init__(self, folder: RunFolder, fps: float | None) -> None:
        self._folder, self._fps = folder, fps
        self._video = VideoWriter(folder.claim(_OVERLAY_VIDEO), fps) if fps else None

    def write(self, image: LabelledImage, mask: Mask) -> None:
        ids = PIL.Image.fromarray(mask)
        with atomic_write(self._path(image, 0), self._folder.path) as file:
            ids.save(file, "png", compress_type=zlib.Z_RLE)
        self._overlay(image, ids)

    def redraw(self, images: Iterable[LabelledImage]) -> None:
        """Draws the frames of an earlier run: a video cannot be cut at just any frame."""
        for image in images:
            with PIL.Image.open(self._path(image, 0)) as ids:
                self._overlay(image, ids)

    def close(self) -> None:
        if self._video:
            self._video.close()

    def _overlay(self, image: LabelledImage, ids: PIL.Image.Image) -> None:
        ids.putpalette(_PALETTE)
        overlay = PIL.Image.blend(PIL.Image.fromarray(image.image), ids.convert("RGB"), 0.45)
        if self._video:
            self._video.write(image.time, np.asarray(overlay))
        else:
            overlay.save(self._path(image, 1), quality=90)

    def _path(self, image: LabelledImage, which: int) -> Path:
        return self._folder.claim(_files_of(image.name, self._fps)[which])
