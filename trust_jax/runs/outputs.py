"""The files that `detect` writes. To add one, write an `Output` and list it in `OUTPUTS`."""

import itertools
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import orjson
from jaxtyping import Bool, Float, Int

from trust_jax.data.growing_array import GrowingArray
from trust_jax.data.storage import printable, sync
from trust_jax.data.video.write import VideoWriter
from trust_jax.errors import InputError
from trust_jax.iterators import progress
from trust_jax.runs import results, summary
from trust_jax.runs.folder import RunFolder
from trust_jax.runs.manifest import DetectManifest
from trust_jax.types import Detections, Image, Images

WEAK_BOXES_PER_CLASS = 100
"""COCO's mAP reads no more than this many boxes of a class in a frame."""


UNKNOWN, SKIPPED, PLAIN, OTHER_VIEW = range(-1, 3)
"""What the detector saw of a frame. Earlier releases did not store that, nor its boxes."""


class Unadapted(NamedTuple):
    """What the detector alone made of one frame, or of many along a leading axis.

    Attributes:
        query_scores: Each query's score, as the detector gave it.
        boxes, scores, labels: Those of the method `vanilla`. A score of 0 marks no box.
        observed: `SKIPPED`, `PLAIN`, `OTHER_VIEW` or `UNKNOWN`.
    """

    query_scores: Float[np.ndarray, "*frames queries"]
    boxes: Float[np.ndarray, "*frames queries 4"]
    scores: Float[np.ndarray, "*frames queries"]
    labels: Int[np.ndarray, "*frames queries"]
    observed: Int[np.ndarray, " *frames"]

    @classmethod
    def of(cls, outputs: Any, vanilla: Any) -> Unadapted:
        """Takes the detector's `FrameOutputs`, and the `Detections` that `vanilla` made of them."""
        seen = outputs.observed
        if outputs.view is not None:
            seen = np.where(seen, np.where(outputs.view, OTHER_VIEW, PLAIN), SKIPPED)
        return cls(outputs.scores, vanilla.boxes, vanilla.scores, vanilla.labels, seen)

    @classmethod
    def unknown(cls, query_scores: Float[np.ndarray, " queries"]) -> Unadapted:
        zeros = np.zeros_like(query_scores)
        boxes = np.zeros((len(zeros), 4), np.float32)
        return cls(query_scores, boxes, zeros, zeros.astype(np.int32), np.array(UNKNOWN))


class Frame(NamedTuple):
    """One frame's result.

    Attributes:
        number: From 0.
        time: Seconds.
        boxes: `BOX` records of those that are shown or can count towards mAP, best first.
        shown: Those of them that reach their threshold.
        detector_scores: The detector's own score of each shown box; NaN for a coasting track.
        detector_boxes: Like `boxes`, from the detector alone.
        observed: As in `Unadapted`.
        image: None in a replay.
        size, file: The image's width and height, and its file's name, if they are known.
    """

    number: int
    time: float
    boxes: np.ndarray
    shown: np.ndarray
    detector_scores: Float[np.ndarray, " shown"]
    detector_boxes: np.ndarray
    observed: int
    image: Image | None = None
    size: tuple[int, int] | None = None
    file: str | None = None

    @classmethod
    def of(
        cls,
        number: int,
        time: float,
        detections: Detections,
        unadapted: Unadapted,
        thresholds: Float[np.ndarray, " classes"],
    ) -> Frame:
        """Picks the boxes to keep from a method's answer and the detector's, both on the host."""
        found: Any = detections
        rows, boxes = _kept(number, found, found.valid, thresholds)
        boxes["track_id"] = found.track_ids[rows]
        is_shown = boxes["score"] >= thresholds[boxes["label"]]
        queries = found.source_query[rows[is_shown]]
        scores = np.where(queries >= 0, unadapted.query_scores[queries], np.nan)
        _, own = _kept(number, unadapted, unadapted.scores > 0, thresholds)
        observed = int(unadapted.observed)
        return cls(number, round(float(time), 6), boxes, boxes[is_shown], scores, own, observed)


def _kept(
    number: int,
    found: Any,
    valid: Bool[np.ndarray, " rows"],
    thresholds: Float[np.ndarray, " classes"],
) -> tuple[Int[np.ndarray, " kept"], np.ndarray]:
    """Returns the rows that are worth storing, best first, and their records, without tracks."""
    rows = np.flatnonzero(valid)
    rows = rows[np.argsort(-found.scores[rows], kind="stable")]
    if len(rows) > WEAK_BOXES_PER_CLASS:
        is_shown = found.scores[rows] >= thresholds[found.labels[rows]]
        rows = rows[is_shown | (_rank_in_class(found.labels[rows]) < WEAK_BOXES_PER_CLASS)]
    boxes = np.empty(len(rows), results.BOX)
    boxes["frame"], boxes["box"], boxes["score"] = number, found.boxes[rows], found.scores[rows]
    boxes["label"], boxes["track_id"] = found.labels[rows], -1
    return rows, boxes


def _rank_in_class(labels: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    order = np.argsort(labels, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return rank


class Output:
    """Writes some of a run's files. It opens with the `run.frames` frames that are on disk.

    `images` are the input's, from frame 0. An output that `needs_images` is left out of a replay.
    """

    files: ClassVar[tuple[str, ...]]
    needs_images: ClassVar[bool] = False

    def __init__(self, folder: RunFolder, run: DetectManifest, images: Images) -> None:
        self.folder, self.run = folder, run

    def write(self, frame: Frame) -> None:
        """Adds the next frame."""

    def commit(self) -> None:
        """Makes what was written survive a crash. A checkpoint that counts it follows."""

    def close(self) -> None:
        """Ends the writing, whether or not the run is finished."""

    def finish(self, run: DetectManifest) -> None:
        """Runs after the last frame, once every output is closed."""


class _JsonLines(Output):
    def __init__(self, folder: RunFolder, run: DetectManifest, images: Images) -> None:
        super().__init__(folder, run, images)
        self._file = (path := folder.claim(self.files[0])).open("a+b")
        self._file.seek(0)
        lengths = (len(line) for line in self._file if line.endswith(b"\n"))
        ends = itertools.accumulate(lengths, initial=0)
        if (end := next(itertools.islice(ends, run.frames, None), None)) is None:
            self._file.close()
            raise InputError(f"{path} has lost some of its {run.frames} lines. Use --overwrite.")
        self._file.truncate(end)

    def _append(self, line: dict[str, Any]) -> None:
        self._file.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))

    def commit(self) -> None:
        sync(self._file)

    def close(self) -> None:
        self._file.close()


class ShownBoxes(_JsonLines):
    files = ("detections.jsonl",)

    def write(self, frame: Frame) -> None:
        columns = (
            frame.shown["box"].astype(np.float64).round(2).tolist(),
            frame.shown["score"].astype(np.float64).round(6).tolist(),
            [self.run.classes[label] for label in frame.shown["label"].tolist()],
            [None if track < 0 else track for track in frame.shown["track_id"].tolist()],
        )
        boxes = [
            {"box": box, "score": score, "label": label, "track_id": track}
            for box, score, label, track in zip(*columns, strict=True)
        ]
        self._append({"frame": frame.number, "time": frame.time, "detections": boxes})
        self._file.flush()  # For whoever follows the file as it grows.


class FrameSources(_JsonLines):
    files = (results.FRAMES,)

    def write(self, frame: Frame) -> None:
        file = frame.file and printable(frame.file)
        observed = None if frame.observed == UNKNOWN else frame.observed != SKIPPED
        view = {"other_view": True} if frame.observed == OTHER_VIEW else {}
        self._append({"size": frame.size, "file": file, "observed": observed, **view})


class Records(Output):
    files = results.BOXES, results.TIMELINE

    def __init__(self, folder: RunFolder, run: DetectManifest, images: Images) -> None:
        kept = run.frames and results.count_boxes(folder.path, run.frames)
        self._boxes = GrowingArray(folder.claim(results.BOXES), results.BOX, kept)
        self._timeline = GrowingArray(folder.claim(results.TIMELINE), results.MOMENT, run.frames)

    def write(self, frame: Frame) -> None:
        self._boxes.append(frame.boxes)
        is_detected = ~np.isnan(frame.detector_scores)
        both = (
            frame.shown["score"][is_detected].tolist(),
            frame.detector_scores[is_detected].tolist(),
        )
        means = [sum(scores) / len(scores) if scores else math.nan for scores in both]
        self._timeline.append(np.array([(frame.time, *means)], results.MOMENT))

    def commit(self) -> None:
        self._boxes.commit()
        self._timeline.commit()

    def close(self) -> None:
        try:
            self._boxes.close()
        finally:
            self._timeline.close()


class DetectorBoxes(Output):
    files = (results.DETECTOR_BOXES,)

    def __init__(self, folder: RunFolder, run: DetectManifest, images: Images) -> None:
        path = folder.claim(name := self.files[0])
        # A run that an earlier release began may lack the file.
        first = next(results.frame_notes(folder.path, run), {})
        is_begun = "observed" in first or (run.frames and path.exists())
        kept = results.count_boxes(folder.path, run.frames, name) if is_begun else 0
        self._boxes = GrowingArray(path, results.BOX, kept)

    def write(self, frame: Frame) -> None:
        self._boxes.append(frame.detector_boxes)

    def commit(self) -> None:
        self._boxes.commit()

    def close(self) -> None:
        self._boxes.close()


class AnnotatedVideo(Output):
    files, needs_images = ("annotated.mp4",), True

    def __init__(self, folder: RunFolder, run: DetectManifest, images: Images) -> None:
        self._video = VideoWriter(folder.claim(self.files[0]), run.fps, run.classes)
        if run.frames:  # They are drawn again, because a video cannot be cut at just any frame.
            thresholds = run.thresholds
            for boxes in progress(results.frame_boxes(folder.path, run), run.frames, "Redrawing"):
                self._video.write(*next(images), results.shown(boxes, thresholds))

    def write(self, frame: Frame) -> None:
        assert frame.image is not None
        self._video.write(frame.time, frame.image, frame.shown)

    def close(self) -> None:
        self._video.close()


class Summary(Output):
    files = summary.FILES

    def __init__(self, folder: RunFolder, run: DetectManifest, images: Images) -> None:
        super().__init__(folder, run, images)
        folder.remove(self.files)

    def finish(self, run: DetectManifest) -> None:
        summary.write_summary(self.folder.claim, self.folder.path, run)


OUTPUTS: list[type[Output]] = [
    ShownBoxes,
    FrameSources,
    Records,
    DetectorBoxes,
    AnnotatedVideo,
    Summary,
]
