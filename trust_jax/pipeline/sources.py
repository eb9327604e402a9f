"""Pictures and recordings behind one interface: a stream of a method's answers."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from trust_jax.data.recording import load_recording
from trust_jax.data.video import open_video
from trust_jax.detection.methods import METHODS
from trust_jax.detection.smoothing import smooth_frames, unstack
from trust_jax.errors import InputError
from trust_jax.pipeline.inputs import note_missing_times
from trust_jax.pipeline.options import Options
from trust_jax.pipeline.prefetch import prefetch
from trust_jax.pipeline.replay import replay
from trust_jax.pipeline.streaming import run_detector
from trust_jax.types import Adapter, Detections, DetectorSpec, Image

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector


class Step(NamedTuple):
    """One frame's result, on the host.

    Attributes:
        time: Seconds, in float64.
        detections: The method's answer.
        image: None when replaying.
        state: The method's state after this frame; None inside a scanned chunk.
    """

    time: float
    detections: Detections
    image: Image | None
    state: Any


class PictureSource:
    """A video, a folder of frames or an image. The detector loads when `spec` is first read."""

    def __init__(self, path: Path, options: Options, detector: Callable[[], "Detector"]) -> None:
        self._path, self._options, self._detector = path, options, detector
        _, self.fps, declared = open_video(path, fps=options.fps)
        self.num_frames = min(filter(None, (declared, options.max_frames)), default=None)
        by_default = METHODS[options.method].exposure
        exposure = by_default if options.exposure is None else options.exposure
        self.origin = options.detector.origin()._replace(exposure=exposure)

    @property
    def spec(self) -> DetectorSpec:
        spec = self._detector().spec
        return dataclasses.replace(spec, score_scale=self._options.score_scale or spec.score_scale)

    def frames(self) -> Iterator[tuple[float, Image]]:
        """Decodes the input from its start."""
        video = open_video(self._path, fps=self._options.fps)
        return itertools.islice(video.frames, self._options.max_frames)

    def steps(self, adapter: Adapter, state: Any, start: int) -> Iterator[Step]:
        """Yields from frame `start` on. Decoding, the network and the consumer all overlap."""
        note_missing_times(self._path, self._options.fps)
        detected = run_detector(
            self._detector(),
            self.frames(),
            every=self._options.detect_every,
            start=start,
            correct_exposure=self.origin.exposure,
        )

        def adapted(state: Any) -> Iterator[Step]:
            for time, image, outputs in detected:
                state, detections = adapter.step(state, outputs)
                yield Step(time, detections, image, state)

        for step in prefetch(adapted(state)):
            yield step._replace(detections=jax.device_get(step.detections))


class RecordingSource:
    """A recording, or another detector's output file."""

    def __init__(self, path: Path, options: Options) -> None:
        recording = load_recording(
            path,
            score_scale=options.score_scale,
            fps=options.fps,
            classes=options.detector.classes,
            image_size=options.image_size,
            labels=options.coco_labels,
        )
        if options.exposure not in (None, recording.origin.exposure):
            raise InputError(
                f"{path} was recorded {'with' if recording.origin.exposure else 'without'} the "
                "exposure stage, and a replay cannot change that. Record the video again."
            )
        self._recording = recording.head(options.max_frames).detect_every(options.detect_every)
        self.spec, self.fps, self.origin = recording.spec, recording.fps, recording.origin
        self.num_frames = len(self._recording)

    def steps(self, adapter: Adapter, state: Any, start: int) -> Iterator[Step]:
        """Yields from frame `start` on, scanning the next chunk while the consumer writes."""
        times = iter(self._recording.times[start:])
        for reached, chunk in prefetch(replay(adapter, self._recording, state, start)):
            for count, detections in enumerate(unstack(chunk), start=1):
                is_last = count == len(chunk.valid)
                yield Step(next(times), detections, None, reached if is_last else None)


Source = PictureSource | RecordingSource


def smoothed(steps: Iterator[Step], source: Source) -> Iterator[Step]:
    """The offline pass. Pictures are decoded again rather than held while their boxes wait."""
    ahead, behind = itertools.tee(step._replace(image=None) for step in steps)
    improved = smooth_frames(step.detections for step in ahead)
    pictures = source.frames() if isinstance(source, PictureSource) else itertools.repeat((0, None))
    for detections, step, (_, image) in zip(improved, behind, pictures, strict=False):
        yield step._replace(detections=detections, image=image)
