"""Pictures and recordings behind one interface: a stream of a method's answers."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from trust_jax.data.recording import load_recording
from trust_jax.data.streams import Input, Stream
from trust_jax.data.video import open_video
from trust_jax.errors import InputError
from trust_jax.pipeline.inputs import frame_names, note_missing_times
from trust_jax.pipeline.interruption import between_frames
from trust_jax.pipeline.options import Options
from trust_jax.pipeline.prefetch import prefetch
from trust_jax.pipeline.replay import replay
from trust_jax.pipeline.steps import Step
from trust_jax.pipeline.streaming import run_detector
from trust_jax.types import Adapter, Detections, DetectorSpec, Image

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector


class PictureSource:
    """A video, a stream, a folder of frames or an image. Reading `spec` loads the detector."""

    def __init__(self, given: Input, options: Options, detector: Callable[[], "Detector"]) -> None:
        self._input, self._options, self._detector = given, options, detector
        frames, self.fps, declared = open_video(given, fps=options.fps)
        self._stream = frames if isinstance(given, Stream) else None
        self.num_frames = min(filter(None, (declared, options.max_frames)), default=None)
        self.frame_names, self.first_image_id = frame_names(given), None
        self.origin = options.detector.origin()._replace(exposure=bool(options.exposure))

    @property
    def spec(self) -> DetectorSpec:
        spec = self._detector().spec
        return dataclasses.replace(spec, score_scale=self._options.score_scale or spec.score_scale)

    @property
    def revision(self) -> str:
        return self._detector().revision

    def frames(self) -> Iterator[tuple[float, Image]]:
        """Decodes the input from its start, or a stream from where it is."""
        frames = self._stream or open_video(self._input, fps=self._options.fps).frames
        return itertools.islice(frames, self._options.max_frames)

    def steps(self, adapter: Adapter, state: Any, start: int) -> Generator[Step, None, None]:
        """Yields from frame `start` on. A file's decoding, the network and the caller overlap."""
        note_missing_times(self._input, self._options.fps)
        ahead = 0 if self._stream else 2  # A live frame that is fetched early grows old.

        def adapted(frames: Iterator[tuple[float, Image]], state: Any) -> Iterator[Step]:
            for time, image, outputs in run_detector(
                self._detector(),
                frames,
                every=self._options.detect_every,
                start=start,
                correct_exposure=self.origin.exposure,
                ahead=ahead,
            ):
                state, detections = adapter.step(state, outputs)
                yield Step(time, outputs.scores, _lighter(detections), image, state)  # type: ignore[arg-type]

        frames = self.frames()
        with between_frames(frames, ends=True) if self._stream else nullcontext(frames) as frames:
            for step in prefetch(adapted(frames, state), ahead):
                scores, detections = jax.device_get((step.detector_scores, step.detections))
                yield step._replace(detector_scores=scores, detections=detections)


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
            first_frame=options.first_frame,
        )
        if options.exposure not in (None, recording.origin.exposure):
            raise InputError(
                f"{path} was recorded {'with' if recording.origin.exposure else 'without'} the "
                "exposure stage, and a replay cannot change that. Record the video again."
            )
        self._recording = recording.head(options.max_frames).detect_every(options.detect_every)
        self.spec, self.fps, self.origin = recording.spec, recording.fps, recording.origin
        self.num_frames, self.revision = len(self._recording), recording.origin.revision
        self.frame_names, self.first_image_id = recording.frame_names, recording.first_image_id

    def size_of(self, frame: int) -> dict[str, list[int]]:
        """Returns a frame's size for frames.jsonl, unless it was guessed."""
        size = [round(side) for side in self._recording.image_sizes[frame].tolist()]
        return {"size": size} if self._recording.has_image_size else {}

    def steps(self, adapter: Adapter, state: Any, start: int) -> Generator[Step, None, None]:
        """Yields from frame `start` on, scanning the next chunk while the consumer writes."""
        times = iter(self._recording.times[start:])
        for reached, frames, chunk in prefetch(replay(adapter, self._recording, state, start)):
            for index, detections in enumerate(iter(_lighter(chunk))):
                after = reached if index == len(chunk.valid) - 1 else None
                yield Step(next(times), frames.scores[index], detections, state=after)  # type: ignore[arg-type]


Source = PictureSource | RecordingSource


def _lighter(detections: Detections) -> Detections:
    """No file holds `class_probs`, and for a large vocabulary they are nearly all of the answer."""
    return detections._replace(class_probs=None)
