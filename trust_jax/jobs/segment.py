"""`segment`: images in; masks, overlays, scores and the adapted model out."""

import contextlib
import dataclasses
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import PIL.Image

from trust_jax.data import drawing, npz
from trust_jax.data.inputs import Fingerprint
from trust_jax.data.labelled_images import LabelledImage, open_images
from trust_jax.data.masks import Mask, fit_scheme
from trust_jax.data.storage import atomic_write, printable
from trust_jax.data.video.streams import parse_input
from trust_jax.data.video.write import VideoWriter
from trust_jax.devices import fetched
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
from trust_jax.types import Image

METRICS_VERSION = 1

_MODEL_FILES = (
    *("model/config.json", "model/preprocessor_config.json"),
    *("model/model.safetensors", "model/model_prompts.safetensors"),
)
_OVERLAY_VIDEO, _LEGEND = "overlay.mp4", "legend.png"
_MASK_FOLDERS = "masks", "source_masks"

_Step = tuple[LabelledImage, State, list[Prediction]]
"""An image, the state after it, and the method's prediction, then the source model's if any."""

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Progress:
    """Where a run stands, which is what its checkpoint holds.

    Attributes:
        source: With --compare, the scores of the model before adaptation.
        changed: With --compare, the sum over frames of the share of pixels that changed class.
    """

    state: State
    source: Tally | None
    tally: Tally = dataclasses.field(default_factory=Tally)
    frames: int = 0
    skipped: int = 0
    changed: float = 0.0

    def advance(self, state: State, predictions: list[Prediction], labels: Mask | None) -> None:
        for tally, prediction in zip((self.tally, self.source), predictions, strict=False):
            if tally and labels is not None:
                tally.add(prediction.mask, prediction.confidence, labels)
        if self.source:
            self.changed += np.mean(
                np.asarray(predictions[0].mask) != np.asarray(predictions[1].mask)
            )
        self.state, self.frames = state, self.frames + 1
        self.skipped += int(np.isnan(float(predictions[0].loss)))

    def save(self, path: Path) -> None:
        """The source model is left out: it is loaded again anyway."""
        counts = np.array([self.frames, self.skipped, self.tally.frames])
        own = {"counts": counts, "confusion": self.tally.confusion, "bins": self.tally.bins}
        if self.source:
            own |= {"source_confusion": self.source.confusion, "source_bins": self.source.bins}
            own |= {"changed": np.array(self.changed)}
        npz.write_npz(path, state_arrays(self.state.learned) | own)

    @classmethod
    def load(cls, path: Path, initial: State, compare: bool) -> _Progress:
        stored = npz.open_npz(path)
        if compare != ("changed" in stored):
            how = "without" if compare else "with"
            raise InputError(f"Cannot resume {path.parent}: it ran {how} --compare.")
        names = {"counts", "confusion", "bins"}
        names |= {"source_confusion", "source_bins", "changed"} if compare else set()
        if not names <= stored.keys():
            raise InputError(f"{path} is damaged. Use --overwrite.")
        own = {name: stored.pop(name).read() for name in names}
        frames, skipped, scored = own["counts"].tolist()
        state = initial._replace(learned=state_from(stored, initial.learned, path))
        tally = Tally(own["confusion"], own["bins"], scored)
        source = Tally(own["source_confusion"], own["source_bins"], scored) if compare else None
        return cls(state, source, tally, frames, skipped, float(own.get("changed", 0)))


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
    names = [name for stem in source.names for name in _files_of(stem, source.fps, options.compare)]
    inputs = [images, Path(model).expanduser(), *filter(None, [options.labels])]
    has_legend = out.resolve() not in map(Path.resolve, inputs)  # It would be read as an image.
    names += [*_MODEL_FILES, *[METRICS] * bool(options.labels), *[_LEGEND] * has_legend]
    folder = RunFolder(
        out, SegmentManifest, source.fingerprint, names, inputs, options.resume, options.overwrite
    )
    folder.check()

    files = SegmenterFiles(model, options.size, options.revision)
    scheme = fit_scheme(files.spec.label_scheme, source.label_files)
    source.check(scheme)
    segmenter = files.load()
    frozen = make_segmentation_adapter("source").init(segmenter) if options.compare else None
    done = _Progress(adapter.init(segmenter), Tally() if options.compare else None)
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
        done = _Progress.load(path, done.state, options.compare)
        folder.check_length(done.frames, run)
        run = dataclasses.replace(run, frames=done.frames)

    if not folder.is_finished(run):
        # Reading, the network and writing overlap.
        to_do = prefetch(source.read(scheme, done.frames))
        ahead = prefetch(_steps(done.state, frozen, to_do), depth=1)
        with contextlib.ExitStack() as stack:
            steps = progress(ahead, source.total, str(images), done.frames)
            stack.callback(steps.close)
            first = list(itertools.islice(steps, 1))  # Nothing is touched until one has worked.
            stack.enter_context(folder.writing(run, keep=done.frames > 0))
            if has_legend:
                with atomic_write(folder.claim(_LEGEND)) as file:
                    PIL.Image.fromarray(drawing.legend_image(run.classes)).save(file, "png")
            writer = MaskWriter(folder, run, source.fps, options.compare)
            stack.callback(writer.close)
            if source.fps:
                writer.redraw(itertools.islice(source.read(scheme), done.frames))
            _write(itertools.chain(first, steps), writer, done, folder, bool(options.labels))
    return _summary(out, done, run.classes, bool(options.labels))


def _summary(out: Path, done: _Progress, classes: Sequence[str], is_scored: bool) -> str:
    text = f"{out}: {done.frames} masks"
    if done.source:
        text += f", in which adaptation changed {done.changed / done.frames:.1%} of the pixels"
    if not is_scored:
        return text
    report, columns = done.tally.report(classes), ("class", "iou", "precision", "recall")
    rows = [[row[key] for key in columns] for row in report["per_class"]]
    before = f" ({done.source.report(classes)['miou']:.2f} unadapted)" if done.source else ""
    return (
        f"{markdown(['Class', 'IoU', 'Precision', 'Recall'], rows)}\n\n{text}. On the "
        f"{report['frames']} with labels: mIoU {report['miou']:.2f}{before}, "
        f"ECE {report['ece']:.2f}."
    )


def _steps(state: State, frozen: State | None, images: Iterable[LabelledImage]) -> Iterator[_Step]:
    for image in images:
        state, prediction = detailed_step(state, image.image)
        before = [detailed_step(frozen, image.image)[1]] if frozen else []
        yield image, state, [prediction, *before]


def _write(
    steps: Iterator[_Step],
    writer: MaskWriter,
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
            for image, state, started in taken:
                predictions = fetched(started)
                writer.write(image, [np.asarray(each.mask, np.uint8) for each in predictions])
                done.advance(state, predictions, image.labels)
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
                report = done.tally.report(classes := done.state.source.spec.class_names)
                report |= {"source": done.source.report(classes)} if done.source else {}
                write_metrics(folder.path, {"version": METRICS_VERSION, **report})
            folder.note(done.frames, skipped_updates=done.skipped, complete=is_complete)


def _files_of(stem: str, fps: float | None, compare: bool) -> list[str]:
    """Returns the names of an image's masks and, last, of its overlay."""
    masks = [f"{name}/{stem}.png" for name in _MASK_FOLDERS[: 1 + compare]]
    return [*masks, _OVERLAY_VIDEO if fps else f"overlays/{stem}.jpg"]


class MaskWriter:
    """Writes each mask, and its overlay as an image or, given `fps`, as a frame of one video."""

    def __init__(
        self, folder: RunFolder, run: SegmentManifest, fps: float | None, compare: bool
    ) -> None:
        self._folder, self._run, self._fps, self._compare = folder, run, fps, compare
        self._video = VideoWriter(folder.claim(_OVERLAY_VIDEO), fps) if fps else None

    def write(self, image: LabelledImage, masks: list[Mask]) -> None:
        """Takes the method's mask and, to compare it with, the source model's."""
        for mask, path in zip(masks, self._paths(image), strict=False):
            ids = PIL.Image.fromarray(mask)
            ids.putpalette(drawing.palette().tobytes())  # The pixels stay class ids.
            with atomic_write(path, self._folder.path) as file:
                ids.save(file, "png", compress_type=zlib.Z_RLE)
        self._overlay(image, masks)

    def redraw(self, images: Iterable[LabelledImage]) -> None:
        """Draws the frames of an earlier run: a video cannot be cut at just any frame."""
        for image in images:
            self._overlay(image, [np.array(PIL.Image.open(x)) for x in self._paths(image)[:-1]])

    def close(self) -> None:
        if self._video:
            self._video.close()

    def _overlay(self, image: LabelledImage, masks: list[Mask]) -> None:
        if self._compare:
            overlay = self._compared(image.image, *masks)
        else:
            drawing.draw_mask(overlay := image.image.copy(), masks[0])
        drawing.draw_legend(overlay, self._run.classes, *masks)
        if self._video:
            self._video.write(image.time, overlay)
        else:
            PIL.Image.fromarray(overlay).save(self._paths(image)[-1], quality=90)

    def _compared(self, image: Image, adapted: Mask, source: Mask) -> Image:
        panels = []
        for mask, title in (source, "Model alone"), (adapted, f"With {self._run.method}"):
            panels.append(panel := drawing.fitted(image, drawing.panel_size(image))[0])
            drawing.draw_mask(panel, mask)
            drawing.draw_caption(panel, [title])
        return drawing.side_by_side(*panels)

    def _paths(self, image: LabelledImage) -> list[Path]:
        return list(map(self._folder.claim, _files_of(image.name, self._fps, self._compare)))
