"""Where a method's input comes from: a detector that runs on footage, or a recording."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from trust_jax.data.inputs import Fingerprint, frame_names, note_missing_times
from trust_jax.data.recording.read import Recording, load_recording
from trust_jax.data.score_scale import SCALES
from trust_jax.data.video.matching import open_matching
from trust_jax.data.video.read import open_video
from trust_jax.data.video.streams import Input, Stream
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.replay import chunk_length, pad_chunk, replay, scan_chunk
from trust_jax.detection.settings import settings_of
from trust_jax.devices import on_host
from trust_jax.errors import InputError
from trust_jax.iterators import prefetch
from trust_jax.jobs.adapters import check_views
from trust_jax.jobs.live import Adapted, run_live
from trust_jax.jobs.passes import Found, Planner, Shot, run_detector, shots
from trust_jax.jobs.signals import between_frames
from trust_jax.options import DetectOptions
from trust_jax.pixels.schedule import Schedule
from trust_jax.runs.checkpoint import Checkpoint
from trust_jax.runs.manifest import DetectManifest
from trust_jax.runs.outputs import Unadapted
from trust_jax.types import (
    Adapter,
    Detections,
    DetectorSpec,
    Image,
    Images,
    Origin,
    ScoreScale,
    View,
)

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector

_MAX_OUTSIDE = 0.1  # The share of a file's boxes that may lie outside its footage.

Described = tuple[tuple[int, int] | None, str | None]
"""A frame's width and height, and the name of its file, as far as they are known."""


class Step(NamedTuple):
    """A method's answer for one frame, on the host.

    Attributes:
        time: Seconds, in float64.
        unadapted: What the detector alone made of the frame.
        detections: Without `class_probs`, which no file holds and which can be very large.
        image: None if it has yet to be decoded.
        state, schedule: The method's state and the passes' after this frame. A scan gives only its
            last: the others have no schedule.
    """

    time: float
    unadapted: Unadapted
    detections: Detections
    image: Image | None = None
    state: Any = None
    schedule: Schedule | None = None


class _Choices(NamedTuple):
    exposure: bool
    views: bool
    motion: bool


class Footage:
    """A video, a stream, a folder of frames or an image. `spec` and `origin` load the detector."""

    first_image_id, video_fingerprint, has_images = None, None, True

    def __init__(
        self, given: Input, options: DetectOptions, detector: Callable[[], Detector]
    ) -> None:
        self._input, self._options, self._detector = given, options, detector
        video = open_video(given, fps=options.fps)
        self._stream = video.frames if isinstance(given, Stream) else None
        self._names, self.fps = frame_names(given), video.fps
        self.num_frames = min(filter(None, (video.num_frames, options.max_frames)), default=None)
        is_named = isinstance(options.method, str)
        follows = is_named and METHODS[options.method].follows_pixels
        self._choices = _Choices(
            exposure=bool(options.exposure),
            views=follows if options.views is None else options.views,
            motion=_wants_motion(options),
        )
        self._is_live = video.is_live and follows and self.motion

    @property
    def spec(self) -> DetectorSpec:
        spec = self._detector().spec
        scale = SCALES.get(self._options.score_scale or "", spec.score_scale)
        return dataclasses.replace(spec, score_scale=scale)

    @property
    def origin(self) -> Origin:
        exposure, views, _ = self._choices
        return self._detector().origin._replace(exposure=exposure, views=views)

    @property
    def motion(self) -> bool:
        return self._choices.motion

    def continue_from(self, earlier: DetectManifest) -> None:
        """Keeps the defaults that a resumed run began with, which an upgrade may have changed."""
        unset = [name for name in _Choices._fields if getattr(self._options, name) is None]
        self._choices = self._choices._replace(**{name: getattr(earlier, name) for name in unset})

    def describe(self, frame: int, image: Any) -> Described:
        return image.shape[1::-1], self._names[frame] if self._names else None

    def images_again(self) -> Images:
        """Decodes a file from its start, or a stream from where it is, once an image is taken."""
        frames = self._stream or open_video(self._input, fps=self._options.fps).frames
        yield from itertools.islice(frames, self._options.max_frames)

    def steps(self, adapter: Adapter, start: Checkpoint) -> Generator[Step]:
        """Yields the frames after `start`. Decoding, the network and the caller overlap."""
        note_missing_times(self._input, self._options.fps)
        ahead = 0 if self._stream else 2  # A live frame that is fetched early grows old.
        detector, (exposure, views, motion) = self._detector(), self._choices
        planner = _planner(self._options, start, views)
        with contextlib.ExitStack() as stack:
            frames = self.images_again()
            if self._stream:
                frames = stack.enter_context(between_frames(frames, ends=True))
            measured = shots(frames, start=start.seen, motion=motion, correct_exposure=exposure)
            if self._is_live:
                adapted = run_live(detector, adapter.step, start.state, measured, planner, self.fps)
            else:
                network = detector if self._stream else planner.batched(detector)
                found = run_detector(network, prefetch(measured, ahead), planner)
                adapted = _adapted(adapter, start.state, found)
            yield from _as_steps(adapted, self.spec, start.state, planner, ahead)


class Replay:
    """A recording, or another detector's output file, with its footage if --video gives it."""

    def __init__(self, path: Path, options: DetectOptions) -> None:
        self._path, self._options, self.has_images = path, options, options.video is not None
        self._whole = recording = _load(path, options)
        for name in ("exposure", "views"):
            if getattr(options, name) not in (None, made := getattr(recording.origin, name)):
                raise InputError(
                    f"{path} was recorded {'with' if made else 'without'} --{name}, and a replay "
                    "cannot change that. Record the video again."
                )
        check_views(options.method, recording.origin, path)
        every = f"detect_every={options.detect_every}"
        if recording.origin.views and every not in (
            "detect_every=1",
            *recording.origin.edits.split(),
        ):
            raise InputError(
                f"{path} was recorded with --views, so --{every} could leave only its mirrored "
                "passes. Give that flag to record instead."
            )
        self.video_fingerprint = None
        if options.video:
            self._footage()
            self.video_fingerprint = Fingerprint.of(options.video).up_to(len(recording))
        self.motion = _wants_motion(options) and (self.has_images or recording.has_motion)
        if not self.motion and (options.motion or options.detect_every == "auto"):
            flag = "--motion" if options.motion else "--detect_every=auto"
            raise InputError(f"{flag} needs pixels, and {path} has none. Give them with --video.")
        self._recording = recording[: options.max_frames]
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

    def _footage(self) -> Images:
        whole, video = self._whole, self._options.video or ""
        size = whole.image_sizes[0].round().astype(int).tolist() if len(whole) else None
        # A list of boxes does not say how many empty frames follow its last.
        is_cut = self._path.suffix.lower() != ".npz" or "max_frames" in whole.origin.edits
        longer = is_cut or not whole.complete
        return open_matching(video, self._path, len(whole), size, may_be_longer=longer).frames

    def images_again(self) -> Images:
        if self.has_images:
            pairs = zip(self._recording.times.tolist(), self._footage(), strict=False)
            yield from ((time, image) for time, (_, image) in pairs)

    def steps(self, adapter: Adapter, start: Checkpoint) -> Generator[Step]:
        """Yields the frames after `start`, working ahead while the consumer writes."""
        recording, planner = self._recording, _planner(self._options, start)
        if not self.motion:
            recording = recording.without_motion()
        if planner.every == "auto" or (self.motion and not recording.has_motion):
            found = self._planned(recording, start.seen, planner)
            adapted = _adapted(adapter, start.state, found)
            return _as_steps(adapted, self.spec, start.state, planner)
        return self._scanned(adapter, recording.detect_every(planner.every), start)

    def _planned(self, recording: Recording, start: int, planner: Planner) -> Iterator[Found]:
        """Goes frame by frame, to measure the pixels or to let them choose the passes."""
        measured: Iterable[Any] = (
            Shot(number, recording.times[number]) for number in range(start, len(recording))
        )
        if not recording.has_motion:
            measured = prefetch(shots(self.images_again(), start=start, motion=True))
        for shot, outputs in zip(measured, recording[start:], strict=True):
            outputs = outputs._replace(motion=shot.motion or outputs.motion)
            if not (planner.is_due(shot, outputs) and outputs.observed):
                yield shot, outputs._replace(observed=np.False_)
            else:
                yield shot, planner.checked(outputs, View.PLAIN)

    def _scanned(
        self, adapter: Adapter, recording: Recording, start: Checkpoint
    ) -> Generator[Step]:
        times, passes = iter(recording.times[start.seen :]), recording.observed[: start.seen].sum()
        vanilla, blank = _vanilla_for(self.spec, start.state)
        chunks = replay(adapter, recording[start.seen :], start.state)
        for reached, frames, chunk in prefetch(chunks):
            padded = pad_chunk(frames._replace(motion=None), chunk_length(self.spec))
            with on_host():
                _, own = scan_chunk(vanilla, blank, padded, len(chunk))
            columns = jax.device_get(Unadapted.of(frames, own))
            passes += frames.observed.sum()
            for index, detections in enumerate(chunk._replace(class_probs=None)):
                schedule = Schedule(np.int32(passes)) if index == len(chunk) - 1 else None
                unadapted = Unadapted._make(column[index] for column in columns)
                yield Step(next(times), unadapted, detections, None, reached, schedule)


Source = Footage | Replay


def _load(path: Path, options: DetectOptions) -> Recording:
    """A list of boxes takes what it does not say, its size and its frame rate, from its footage."""
    footage = options.video if path.suffix.lower() != ".npz" else None
    video = open_video(footage) if footage else None
    recording = load_recording(
        path,
        score_scale=SCALES.get(options.score_scale or ""),
        fps=options.fps or (video.fps if footage and video and not footage.is_dir() else None),
        classes=options.classes,
        image_size=options.image_size,
        labels=options.coco_labels,
        first_frame=options.first_frame,
    )
    if not video or recording.has_image_size:
        return recording

    # A box may reach past the image, but it does not begin there.
    size = next(video.frames)[1].shape[1::-1]
    corners = np.asarray(recording.rows["boxes"])[np.asarray(recording.rows["scores"]) > 0]
    if (corners[:, :2] > size).any(axis=1).sum() > _MAX_OUTSIDE * len(corners):
        raise InputError(
            f"{footage} is {size[0]}x{size[1]}, and many boxes of {path} lie outside that. "
            "Give --video the footage that the boxes were found in."
        )
    sizes = np.full((len(recording), 2), size, np.float32)
    return dataclasses.replace(recording, image_sizes=sizes, has_image_size=True)


def _wants_motion(options: DetectOptions) -> bool:
    """A user's own method may read the motion, so it gets it."""
    if options.motion is not None:
        return options.motion
    is_blind = isinstance(options.method, str) and not METHODS[options.method].follows_pixels
    return not is_blind or bool(options.views) or options.detect_every == "auto"


def _planner(options: DetectOptions, start: Checkpoint, has_views: bool = False) -> Planner:
    every = options.detect_every
    passes = 0 if every == "auto" else math.ceil(start.seen / every)
    return Planner(every, has_views, start.schedule or Schedule(np.int32(passes)))


@on_host()
def _vanilla_for(spec: DetectorSpec, state: Any) -> tuple[Callable[..., Any], Any]:
    """Returns the step and the state of `vanilla`, scoring boxes as the method of `state` does.

    It remembers nothing that matters, so every frame may start from that one state.
    """
    adapter = make_adapter("vanilla", scoring=settings_of(state).get("scoring", "objectness"))
    return adapter.step, adapter.init(spec)


def _adapted(adapter: Adapter, state: Any, frames: Iterable[Found]) -> Iterator[Adapted]:
    for shot, outputs in frames:
        with on_host():
            state, detections = adapter.step(state, outputs)
        yield shot, outputs, detections, state


def _as_steps(
    frames: Iterable[Adapted], spec: DetectorSpec, first: Any, planner: Planner, ahead: int = 2
) -> Generator[Step]:
    """Adds the detector's own boxes, and fetches each result while the next ones are computed."""
    vanilla, blank = _vanilla_for(spec, first)

    def started() -> Iterator[tuple[Shot, Any, Any, Schedule]]:
        for shot, outputs, detections, state in frames:
            with on_host():
                unadapted = Unadapted.of(outputs, vanilla(blank, outputs._replace(motion=None))[1])
            yield shot, (unadapted, detections._replace(class_probs=None)), state, planner.schedule

    for shot, answer, state, schedule in prefetch(started(), ahead):
        unadapted, detections = jax.device_get(answer)
        yield Step(shot.time, unadapted, detections, shot.image, state, schedule)
