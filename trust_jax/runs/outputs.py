"""The files that `detect` writes. To add one, write an `Output` and list it in `OUTPUTS`."""

import itertools
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import orjson
from jaxtyping import Float, Int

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


class Frame(NamedTuple):
    """One frame's result.

    Attributes:
        number: From 0.
        time: Seconds.
        boxes: `BOX` records of those that are shown or can count towards mAP, best first.
        shown: Those of them that reach their threshold.
        detector_scores: The detector's own score of each shown box; NaN for a coasting track.
        image: None in a replay.
        size, file: The image's width and height, and its file's name, if they are known.
    """

    number: int
    time: float
    boxes: np.ndarray
    shown: np.ndarray
    detector_scores: Float[np.ndarray, " shown"]
    image: Image | None = None
    size: tuple[int, int] | None = None
    file: str | None = None

    @classmethod
    def of(
        cls,
        number: int,
        time: float,
        detections: Detections,
        query_scores: Float[np.ndarray, " queries"],
        thresholds: Float[np.ndarray, " classes"],
    ) -> "Frame":
        """Picks the boxes to keep from a method's answer, which is on the host."""
        found: Any = detections
        rows = np.flatnonzero(found.valid)
        rows = rows[np.argsort(-found.scores[rows], kind="stable")]
        is_shown = found.scores[rows] >= thresholds[found.labels[rows]]
        queries = found.source_query[rows[is_shown]]
        if len(rows) > WEAK_BOXES_PER_CLASS:
            is_kept = is_shown | (_rank_in_class(found.labels[rows]) < WEAK_BOXES_PER_CLASS)
            rows, is_shown = rows[is_kept], is_shown[is_kept]
        boxes = np.empty(len(rows), results.BOX)
        boxes["frame"], boxes["box"], boxes["score"] = number, found.boxes[rows], found.scores[rows]
        boxes["label"], boxes["track_id"] = found.labels[rows], found.track_ids[rows]
        own_scores = np.where(queries >= 0, query_scores[queries], np.nan)
        return cls(number, round(float(time), 6), boxes, boxes[is_shown], own_scores)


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
        self._append({"size": frame.size, "file": frame.file and printable(frame.file)})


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


OUTPUTS: list[type[Output]] = [ShownBoxes, FrameSources, Records, AnnotatedVideo, Summary]
