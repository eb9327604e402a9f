"""The labelled clips with their pixels, and methods run on them as `detect` runs them."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags

from experiments.plus import trials
from trust_jax import GRADED, load_detector, read_video
from trust_jax.filters.arrays import stack
from trust_jax.jobs.passes import Planner, Shot, run_detector, shots
from trust_jax.models.callables import CallableDetector, HostFrame
from trust_jax.runs.results import BoxTable
from trust_jax.types import FrameOutputs, Image, split_time

DETR, RECORDED_SIZE = "facebook/detr-resnet-50", 480


class Remembering:
    """A detector that runs once on each image, as most settings share most of their passes."""

    def __init__(self, detector: Any, folder: Path) -> None:
        self.detector, self.origin, self._folder = detector, detector.origin, folder
        self.spec = dataclasses.replace(detector.spec, feature_dim=0)
        folder.mkdir(parents=True, exist_ok=True)

    def remember(self, image: Image, answer: Any) -> Path:
        """Stores `answer()`, unless the image has been seen."""
        path = self._folder / f"{hashlib.sha1(image.tobytes()).hexdigest()}.npy"
        if not path.exists():
            outputs = answer()
            rows = np.column_stack([outputs.boxes, outputs.scores, outputs.class_probs])
            np.save(path, np.pad(rows, [(0, self.spec.num_queries - len(rows)), (0, 0)]))
        return path

    def prepare(self, image: Image, time: float) -> HostFrame:
        return HostFrame(image, time)

    def infer(self, frame: HostFrame) -> FrameOutputs:
        rows = np.load(self.remember(frame.image, lambda: self.detector(frame.image, frame.time)))
        features, embeddings = rows[:, :0], np.zeros((self.spec.num_classes, 0), np.float32)
        size, (time, remainder) = np.float32(frame.image.shape[1::-1]), split_time(frame.time)
        given = rows[:, :4], rows[:, 4], rows[:, 5:], features, embeddings, size
        return FrameOutputs(*given, time, np.True_, remainder)


class Result(NamedTuple):
    causal: BoxTable
    offline: BoxTable | None
    passes: int


@dataclasses.dataclass
class Clip:
    trial: trials.Trial
    video: Path

    @functools.cached_property
    def shots(self) -> list[Shot]:
        return list(shots(read_video(self.video), motion=True))

    def detector(self, size: int = RECORDED_SIZE) -> Any:
        """FastestDet if --onnx names it, or else DETR, whose recording spares its plain passes."""
        detector = _detector(size, self.trial.recording.spec.class_names)
        if size == RECORDED_SIZE and not flags.FLAGS.onnx:
            for shot, recorded in zip(self.shots, self.trial.recording, strict=True):
                detector.remember(shot.image, lambda outputs=recorded: outputs)
        return detector

    def run(
        self,
        detector: Any,
        method: str = "trust_plus",
        every: int | str = 1,
        *,
        views: bool = True,
        motion: bool = True,
        offline: bool = True,
    ) -> Result:
        adapter, planner = self.trial.adapter(method), Planner(every, views)
        frames = (shot if motion else shot._replace(motion=None) for shot in self.shots)
        state, steps = adapter.init(detector.spec), []
        for _, outputs in run_detector(detector, frames, planner):
            state, detections = adapter.step(state, outputs)
            steps.append(jax.device_get(detections))
        smoothed = self.trial.smoothed(steps) if offline else None
        causal = BoxTable.from_detections(stack(steps), detector.spec.class_names)
        return Result(causal, smoothed, int(planner.schedule.passes))

    def plain(self, detector: Any, every: int = 1) -> BoxTable:
        """The detector's own boxes."""
        return self.run(detector, "vanilla", every, views=False, motion=False, offline=False).causal


@functools.cache
def _detector(size: int, classes: tuple[str, ...]) -> Remembering:
    if flags.FLAGS.onnx:
        from experiments.fastestdet import CLASSES, FastestDet

        ids = {number: name for name in classes for number in CLASSES if CLASSES[number] == name}
        detector = CallableDetector(FastestDet(Path(flags.FLAGS.onnx)), ids, GRADED)
        return Remembering(detector, Path(flags.FLAGS.cache, "fastestdet"))
    return Remembering(load_detector(DETR, classes, size=size), Path(flags.FLAGS.cache, str(size)))


def clear_clips() -> Iterator[Clip]:
    """Yields them one at a time, as each holds all its images."""
    for trial in trials.load("Clips"):
        name, _, condition = trial.name.partition(".")
        if condition == "clear":
            video = Path(flags.FLAGS.data, "clips", name, "video.mp4").expanduser()
            yield Clip(trial._replace(name=name), video)


def main(name: str, measure: Any) -> None:
    flags.DEFINE_string("onnx", None, "FastestDet.onnx, to run in place of DETR.")
    flags.DEFINE_string("cache", "out/experiments/passes", "Keeps the detector's answers.")
    trials.main(name, measure)
