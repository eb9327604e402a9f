"""`record`: runs a detector over each video, on every device and host, and saves its outputs."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from trust_jax import hosts
from trust_jax.data import inputs
from trust_jax.data.class_names import abridged
from trust_jax.data.drift import drifting
from trust_jax.data.recording.read import Recording, own_recording
from trust_jax.data.recording.write import write_recording
from trust_jax.data.shift import find_shift, read_shift
from trust_jax.data.storage import check_out_file, check_writable, path_inside
from trust_jax.data.video.read import Video, open_video
from trust_jax.data.video.streams import Input, Stream, parse_inputs
from trust_jax.errors import CutShort, InputError, difference
from trust_jax.iterators import prefetch, progress
from trust_jax.jobs.batching import Batcher
from trust_jax.jobs.detectors import load_detector
from trust_jax.jobs.passes import Planner, run_detector, shots
from trust_jax.jobs.signals import between_frames, interruptible
from trust_jax.options import RecordOptions
from trust_jax.types import FrameOutputs, Origin

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector

_MAX_FRAMES = re.compile(r" ?max_frames=(\d+)")
_SAME_SCORES = 0.02  # Allows for other hardware and bfloat16.
_VIDEOS_AT_ONCE = 4  # On a device whose batches each video can fill. One decoder would starve it.

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """One video to record.

    Attributes:
        open: Opens it, from its first frame.
        path: The recording.
        source: The file, folder or stream that it is, if it is one.
        earlier: What an interrupted run recorded of it.
    """

    open: Callable[[], Video]
    path: Path
    source: Input | None = None
    earlier: Recording | None = None


_Lane = tuple["Detector | Batcher", jax.Device]


def record(arguments: Sequence[str], out: Path, options: RecordOptions) -> list[Path]:
    """Records one video to `out` if that ends in .npz, or else each to `out/NAME[.DRIFT].npz`."""
    given = parse_inputs(arguments, options.every_frame, options.live)
    paths = inputs.files_among(given)
    if to_one_file := out.suffix.lower() == ".npz" and not out.is_dir():
        check_out_file(out, overwrite=True)
        earlier = own_recording(out)
        carries_on = paths and earlier and (options.resume or not earlier.complete)
        check_out_file(out, options.overwrite or bool(carries_on))
    else:
        check_writable(out)
    if isinstance(stream := given[0], Stream):
        if not to_one_file:
            raise InputError(f"{stream} is a stream, so --out must be a file such as camera.npz.")
        _record_stream(stream, out, options)
        return [out]

    videos = _find_videos(paths, options.fps)
    if to_one_file and len(videos) > 1:
        names = abridged(list(videos), 4)
        raise InputError(f"The input holds {len(videos)} videos ({names}). Make --out a folder.")
    suffix = f".{options.drift}.npz" if options.drift else ".npz"
    jobs = [
        Job(opener, out if to_one_file else path_inside(out, name + suffix), source)
        for name, (opener, source) in videos.items()
    ]
    for job in filter(lambda job: job.source, jobs):
        job.open()  # A bad input is refused before the model loads.
    detector = load_detector(options)
    for folder in [path for _, path in videos.values() if path and path.is_dir()][:1]:
        inputs.note_missing_times(folder, options.fps)
    record_all(jobs, detector, options)
    return [job.path for job in jobs]


def _find_videos(
    paths: Sequence[Path], fps: float | None
) -> dict[str, tuple[Callable[[], Video], Path | None]]:
    if len(paths) == 1 and (shift := find_shift(paths[0])):
        if fps is not None:
            raise InputError("SHIFT has its own frame rate; leave out --fps.")
        return {name: (sequence.open, None) for name, sequence in read_shift(shift).items()}
    found = inputs.find_videos(paths).items()
    return {name: (functools.partial(open_video, path, fps=fps), path) for name, path in found}


def _record_stream(stream: Stream, out: Path, options: RecordOptions) -> None:
    if options.drift:
        raise InputError(f"--drift spans a whole video, and {stream} is a stream. Record a file.")
    video, detector = open_video(stream, fps=options.fps), load_detector(options)
    with between_frames(video.frames, ends=True) as frames:
        try:
            _record(Job(lambda: video._replace(frames=frames), out, stream), detector, options)
        except CutShort as error:
            error.add_note(f"The frames so far are in {out}.")
            raise


def record_all(jobs: Sequence[Job], detector: Detector, options: RecordOptions) -> None:
    """Records each video, carrying on from where an earlier call stopped.

    Under `jax.distributed`, every host makes the same call and takes its share of the jobs. A
    host's devices take the next ones that are waiting. The call returns when all are done.
    """
    jobs = sorted(jobs, key=lambda job: job.path)
    share = [jobs[index] for index in hosts.own_share(len(jobs))]
    stop = threading.Event()
    idle: SimpleQueue[_Lane] = SimpleQueue()
    for lane in _lanes(detector, options, len(share)):
        idle.put(lane)

    def work(job: Job) -> None:
        network, device = lane = idle.get()
        try:
            with contextlib.suppress(CancelledError):
                if not stop.is_set():
                    _record(job, network, options, device, stop)
        except BaseException:
            stop.set()
            raise
        finally:
            idle.put(lane)

    with interruptible(), ThreadPoolExecutor(idle.qsize()) as pool:
        if options.exposure is None and not options.overwrite:  # It stays as the set began.
            begun = next(filter(None, (own_recording(job.path) for job in jobs)), None)
            options = dataclasses.replace(options, exposure=bool(begun and begun.origin.exposure))
        waiting = list(filter(None, (_remaining(job, detector, options) for job in share)))
        if skipped := len(share) - len(waiting):
            logger.warning("Skipping %d already recorded; --overwrite redoes them.", skipped)
        try:
            running = as_completed([pool.submit(work, job) for job in waiting])
            if len(share) > 1:
                running = progress(running, len(share), "Recording", skipped, "video")
            for future in running:
                future.result()
        except KeyboardInterrupt as error:
            again = "without --overwrite " * options.overwrite
            error.add_note(f"The same command {again}carries on.")
            raise
        finally:
            stop.set()


def _lanes(detector: Detector, options: RecordOptions, videos: int) -> list[_Lane]:
    """Returns a place for each video that may run at once. Those of one device share batches."""
    devices, planner = jax.local_devices(), Planner(options.detect_every, bool(options.views))
    each = max(math.ceil(videos / len(devices)), 1)
    lanes = [(planner.batched(detector, each), device) for device in devices]
    if not isinstance(batcher := lanes[0][0], Batcher):
        return lanes
    return lanes * min(each, 2 * batcher.size if planner.adapts else _VIDEOS_AT_ONCE)


def _origin(detector: Detector | Batcher, options: RecordOptions) -> Origin:
    names = "drift", "drift_profile", "fps", "detect_every", "max_frames"
    changed = [name for name in names if getattr(options, name) != getattr(RecordOptions, name)]
    edits = " ".join(f"{name}={getattr(options, name)}" for name in changed)
    return detector.origin._replace(
        edits=edits, exposure=bool(options.exposure), views=bool(options.views)
    )


def _remaining(job: Job, detector: Detector, options: RecordOptions) -> Job | None:
    """Returns the job with what it can carry on from, or None if it is finished."""
    if (earlier := own_recording(job.path)) is None or options.overwrite:
        return job
    before, now, limit = earlier.origin, _origin(detector, options), options.max_frames
    before = before._replace(revision=before.revision or now.revision)  # 0.2.0 did not note it.
    found, wanted = (made._asdict() for made in (before, now))
    found["classes"], wanted["classes"] = earlier.spec.class_names, detector.spec.class_names
    was_limited = _MAX_FRAMES.search(before.edits)
    if is_extended := was_limited and (limit is None or limit > int(was_limited[1])):
        found["edits"], wanted["edits"] = (_MAX_FRAMES.sub("", x.edits) for x in (before, now))
    changes = [f"with {difference(k, found[k], v)}" for k, v in wanted.items() if found[k] != v]
    if not changes and not _has_source(earlier, job, detector, options):
        changes = [f"from another video{earlier.source and f' ({earlier.source})'}"]
    if changes:
        raise InputError(f"{job.path} was recorded {changes[0]}. Use another --out or --overwrite.")
    has_grown = inputs.Fingerprint.of(job.source).has_grown(earlier.source_fingerprint, limit)
    is_finished = earlier.complete and not (is_extended or has_grown)
    return None if is_finished else job._replace(earlier=earlier)


def _has_source(earlier: Recording, job: Job, detector: Detector, options: RecordOptions) -> bool:
    """Without a fingerprint to go by, the detector must give the first frame's scores again."""
    if earlier.source_fingerprint and job.source:
        return inputs.Fingerprint.of(job.source).matches(earlier.source_fingerprint)
    frames, exposure = _edited(job, options).frames, bool(options.exposure)
    _, now = next(run_detector(detector, shots(frames, correct_exposure=exposure), Planner()))
    then = earlier[0]
    is_alike = np.allclose(np.sort(now.scores), np.sort(then.scores), atol=_SAME_SCORES)
    return is_alike and np.array_equal(now.image_size, then.image_size)


def _edited(job: Job, options: RecordOptions) -> Video:
    """Opens the video as the detector is to see it. Drift spans all of it, however much is kept."""
    frames, fps, length, _ = job.open()
    if options.drift:
        length = length or sum(1 for _ in job.open().frames)
        frames = drifting(frames, options.drift, length, profile=options.drift_profile)
    length = min(filter(None, (length, options.max_frames)), default=None)
    return Video(itertools.islice(frames, options.max_frames), fps, length)


def _record(
    job: Job,
    detector: Detector | Batcher,
    options: RecordOptions,
    device: jax.Device | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Records one video. Setting `stop` from another thread interrupts the work."""
    video, origin, start = _edited(job, options), _origin(detector, options), len(job.earlier or ())
    ahead = 0 if isinstance(job.source, Stream) else 2  # A live frame grows old while it waits.
    motion = job.earlier.has_motion if job.earlier else options.motion is not False
    planner = Planner(options.detect_every, origin.views)
    if job.earlier:
        planner.catch_up(zip(job.earlier.times.tolist(), job.earlier, strict=True))

    def outputs() -> Iterator[tuple[float, FrameOutputs]]:
        measured = shots(video.frames, start=start, motion=motion, correct_exposure=origin.exposure)
        running = run_detector(detector, prefetch(measured, ahead), planner, device)
        for shot, detected in prefetch(running, ahead):
            if stop and stop.is_set():
                raise CancelledError
            yield shot.time, detected

    with contextlib.closing(progress(outputs(), video.num_frames, job.path.name, start)) as counted:
        write_recording(job.path, counted, detector.spec, origin, job.source, job.earlier)
