"""Where a method's input comes from: a detector that runs on footage, or a recording."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from trust_jax.data.inputs import frame_names, note_missing_times
from trust_jax.data.recording.read import load_recording
from trust_jax.data.video.read import open_video
from trust_jax.data.video.streams import Input, Stream
from trust_jax.detection.methods import make_adapter
from trust_jax.detection.replay import chunk_length, pad_chunk, replay, scan_chunk, skipped_frame
from trust_jax.detection.settings import settings_of
from trust_jax.errors import InputError
from trust_jax.filters import exposure
from trust_jax.iterators import prefetch
from trust_jax.jobs.signals import between_frames
from trust_jax.options import DetectOptions
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.outputs import Unadapted
from trust_jax.types import (
    GRADED,
    MODERATE,
    SATURATING,
    Adapter,
    Detections,
    DetectorSpec,
    FrameOutputs,
    Image,
    Images,
    Origin,
    ScoreScale,
)

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector

Described = tuple[tuple[int, int] | None, str | None]
"""A frame's width and height, and the name of its file, as far as they are known."""

_SCALES: dict[Any, Any] = {"saturating": SATURATING, "graded": GRADED, "moderate": MODERATE}


class Step(NamedTuple):
    """A method's answer for one frame, on the host.

    Attributes:
        time: Seconds, in float64.
        unadapted: What the detector alone made of the frame.
        detections: Without `class_probs`, which no file holds and which can be very large.
        image: None in a replay, and after smoothing.
        state, has_state: The method's state after this frame. A scan gives only its last.
    """

    time: float
    unadapted: Unadapted
    detections: Detections
    image: Image | None = None
    state: Any = None
    has_state: bool = False


def vanilla_for(spec: DetectorSpec, state: Any) -> tuple[Callable[..., Any], Any]:
    """Returns the step and the state of `vanilla`, scoring boxes as the method of `state` does.

    It remembers nothing that matters, so every frame may start from that one state.
    """
    adapter = make_adapter("vanilla", scoring=settings_of(state).get("scoring", "objectness"))
    return adapter.step, adapter.init(spec)


def run_detector(
    detector: "Detector",
    frames: Iterable[tuple[float, Image]],
    *,
    every: int = 1,
    start: int = 0,
    correct_exposure: bool = False,
    ahead: int = 2,
    device: jax.Device | None = None,
) -> Iterator[tuple[float, Image, FrameOutputs]]:
    """Yields each frame from index `start` on, with the detector's outputs.

    Args:
        detector: The network.
        frames: Times and images, from frame 0, so that a resumed run has the same exposure.
        every: The detector sees frames 0, `every`, ...; the others come out as not observed.
        start: The frames before this one are passed over.
        correct_exposure: The detector sees corrected images; those yielded are the originals.
        ahead: How many frames a thread decodes and resizes in advance.
        device: Where the network runs; by default, on JAX's default device.
    """
    originals: deque[Image] = deque()  # itertools.tee would hold dozens of images.

    def noted() -> Images:
        for time, image in frames:
            originals.append(image)
            yield time, image

    def prepared() -> Iterator[tuple[float, Image, Any]]:
        seen = (
            exposure.corrected(noted(), **exposure.FOR_DETECTORS) if correct_exposure else noted()
        )
        for index, (time, pixels) in enumerate(seen):
            image = originals.popleft()
            if index >= start:
                yield time, image, None if index % every else detector.prepare(pixels, time)

    for time, image, inputs in prefetch(prepared(), ahead):
        if inputs is None:
            yield time, image, skipped_frame(detector.spec, (image.shape[1], image.shape[0]), time)
        else:
            yield time, image, detector.infer(jax.device_put(inputs, device))


class Footage:
    """A video, a stream, a folder of frames or an image. `spec` and `origin` load the detector."""

    first_image_id = None

    def __init__(
        self, given: Input, options: DetectOptions, detector: Callable[[], "Detector"]
    ) -> None:
        self._input, self._options, self._detector = given, options, detector
        frames, self.fps, declared = open_video(given, fps=options.fps)
        self._stream = frames if isinstance(given, Stream) else None
        self.score_scale = _SCALES.get(options.score_scale)
        self._names, self.exposure = frame_names(given), bool(options.exposure)
        self.num_frames = min(filter(None, (declared, options.max_frames)), default=None)

    @property
    def spec(self) -> DetectorSpec:
        spec = self._detector().spec
        return dataclasses.replace(spec, score_scale=self.score_scale or spec.score_scale)

    def continue_from(self, earlier: DetectManifest) -> None:
        """Keeps the default that a resumed run began with, which an upgrade may have changed."""
        if self._options.exposure is None:
            self.exposure = earlier.exposure

    @property
    def origin(self) -> Origin:
        return self._detector().origin._replace(exposure=self.exposure)

    def describe(self, frame: int, image: Any) -> Described:
        return image.shape[1::-1], self._names[frame] if self._names else None

    def images_again(self) -> Images:
        """Decodes a file from its start, or a stream from where it is, once an image is taken."""
        frames = self._stream or open_video(self._input, fps=self._options.fps).frames
        yield from itertools.islice(frames, self._options.max_frames)

    def steps(self, adapter: Adapter, state: Any, start: int) -> Generator[Step, None, None]:
        """Yields from frame `start` on. A file's decoding, the network and the caller overlap."""
        note_missing_times(self._input, self._options.fps)
        ahead = 0 if self._stream else 2  # A live frame that is fetched early grows old.
        vanilla, blank = vanilla_for(self.spec, state)

        def adapted(frames: Images, state: Any) -> Iterator[tuple[float, Any, Image, Any]]:
            for time, image, outputs in run_detector(
                self._detector(),
                frames,
                every=self._options.detect_every,
                start=start,
                correct_exposure=self.exposure,
                ahead=ahead,
            ):
                state, detections = adapter.step(state, outputs)
                unadapted = Unadapted.of(outputs, vanilla(blank, outputs)[1])
                yield time, (unadapted, detections._replace(class_probs=None)), image, state

        with contextlib.ExitStack() as stack:
            frames = self.images_again()
            if self._stream:
                frames = stack.enter_context(between_frames(frames, ends=True))
            for time, answer, image, reached in prefetch(adapted(frames, state), ahead):
                unadapted, detections = jax.device_get(answer)
                yield Step(time, unadapted, detections, image, reached, has_state=True)


class Replay:
    """A recording, or another detector's output file."""

    def __init__(self, path: Path, options: DetectOptions) -> None:
        self._options = options
        recording = load_recording(
            path,
            score_scale=_SCALES.get(options.score_scale),
            fps=options.fps,
            classes=options.classes,
            image_size=options.image_size,
            labels=options.coco_labels,
            first_frame=options.first_frame,
        )
        if options.exposure not in (None, recording.origin.exposure):
            raise InputError(
                f"{path} was recorded {'with' if recording.origin.exposure else 'without'} the "
                "exposure stage, and a replay cannot change that. Record the video again."
            )
        self._recording = recording[: options.max_frames].detect_every(options.detect_every)
        self.spec, self.fps, self.origin = recording.spec, recording.fps, recording.origin
        self.num_frames, self.first_image_id = len(self._recording), recording.first_image_id

    def continue_from(self, earlier: DetectManifest) -> None:
        """Keeps the scale that a resumed run began with, which a release may guess otherwise."""
        if earlier.score_scale and self._options.score_scale is None:
            self.spec = dataclasses.replace(self.spec, score_scale=ScoreScale(*earlier.score_scale))

    def describe(self, frame: int, image: Any) -> Described:
        names, is_known = self._recording.frame_names, self._recording.has_image_size
        width, height = map(round, self._recording.image_sizes[frame].tolist())
        return (width, height) if is_known else None, names[frame] if names else None

    def images_again(self) -> Images:
        return iter(())

    def steps(self, adapter: Adapter, state: Any, start: int) -> Generator[Step, None, None]:
        """Yields from frame `start` on, scanning the next chunk while the consumer writes."""
        times = iter(self._recording.times[start:])
        vanilla, blank = vanilla_for(self.spec, state)
        length = chunk_length(self.spec)
        for reached, frames, chunk in prefetch(replay(adapter, self._recording[start:], state)):
            _, own = scan_chunk(vanilla, blank, pad_chunk(frames, length), len(chunk))
            columns = jax.device_get(Unadapted.of(frames, own))
            for index, detections in enumerate(chunk._replace(class_probs=None)):
                is_last = index == len(chunk) - 1
                unadapted = Unadapted._make(column[index] for column in columns)
                yield Step(next(times), unadapted, detections, None, reached, is_last)


Source = Footage | Replay
