"""Records a detector's outputs: one video to a file, or many to a folder on many devices."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from trust_jax.data import recording_format as layout
from trust_jax.data.class_names import difference
from trust_jax.data.recording import Origin, Recording, open_recording
from trust_jax.data.recording_writer import write_recording
from trust_jax.data.storage import path_inside
from trust_jax.data.streams import Input, Stream
from trust_jax.data.video import Video
from trust_jax.errors import InputError
from trust_jax.evaluation import hosts
from trust_jax.pipeline.inputs import Fingerprint, frame_names
from trust_jax.pipeline.interruption import interruptible
from trust_jax.pipeline.prefetch import prefetch
from trust_jax.pipeline.progress import progress
from trust_jax.pipeline.streaming import run_detector
from trust_jax.types import FrameOutputs, Image

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector

Frames = Video | Iterable[tuple[float, Image]]

_MAX_FRAMES = re.compile(r" ?max_frames=(\d+)")
_SAME_SCORES = 0.02  # Allows for other hardware and bfloat16.

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """One video to record.

    Attributes:
        open: Opens it, from its first frame.
        path: The recording.
        source: The file, folder or stream that it is, if it is one.
        earlier: What an interrupted run recorded of it.
    """

    open: Callable[[], Frames]
    path: Path
    source: Input | None = None
    earlier: Recording | None = None


def own_recording(path: Path) -> Recording | None:
    """Returns what `record` last wrote at `path`, and refuses any other file there."""
    if not path.exists():
        return None
    with contextlib.suppress(InputError):
        if layout.was_recorded(path):
            return open_recording(path, prefer_spool=True)
    raise InputError(
        f"{path} was not written by record, so it is never replaced. "
        "Move it, or choose another --out."
    )


def remaining(job: Job, detector: "Detector", origin: Origin, overwrite: bool) -> Job | None:
    """Returns the job with what it can carry on from, or None if it is finished."""
    if (earlier := own_recording(job.path)) is None or overwrite:
        return job
    origin = origin._replace(revision=detector.revision)
    limits = [_MAX_FRAMES.search(edits) for edits in (earlier.origin.edits, origin.edits)]
    was_limited, limit = (int(found[1]) if found else None for found in limits)
    is_extended = was_limited is not None and (limit is None or limit > was_limited)
    found = earlier.origin._asdict() | {"classes": earlier.spec.class_names}
    wanted = origin._asdict() | {"classes": detector.spec.class_names}
    if is_extended:
        found["edits"], wanted["edits"] = (
            _MAX_FRAMES.sub("", made.edits) for made in (earlier.origin, origin)
        )
    found["revision"] = found["revision"] or origin.revision  # 0.2.0 did not note it.
    changes = [
        f"with {difference(k, found[k], wanted[k])}" for k in wanted if found[k] != wanted[k]
    ]
    if not changes and not _has_source(earlier, job, detector):
        changes = [f"from another video{earlier.source and f' ({earlier.source})'}"]
    if changes:
        raise InputError(
            f"{job.path} was recorded {changes[0]}. Choose another --out, or use --overwrite."
        )
    has_grown = Fingerprint.of(job.source).has_grown(earlier.source_fingerprint, limit)
    is_finished = earlier.complete and not (is_extended or has_grown)
    return None if is_finished else job._replace(earlier=earlier)


def record(
    job: Job,
    detector: "Detector",
    origin: Origin,
    device: jax.Device | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Records one video. Setting `stop` from another thread interrupts the work."""
    video, is_stream = job.open(), isinstance(job.source, Stream)
    images, total = (video.frames, video.num_frames) if isinstance(video, Video) else (video, None)
    start = len(job.earlier or ())
    ahead = 0 if is_stream else 2  # A live frame that is fetched early grows old.

    def outputs() -> Iterator[tuple[float, FrameOutputs]]:
        running = run_detector(detector, images, start=start, ahead=ahead, device=device)
        for time, _, detected in prefetch(running, ahead):
            if stop and stop.is_set():
                raise CancelledError
            yield time, detected

    fingerprint, names = Fingerprint.of(job.source), frame_names(job.source)

    def source(frames: int) -> dict[str, object]:
        return {
            "source": str(job.source or ""),
            "source_fingerprint": fingerprint.up_to(frames) or "",
            **({"file_name": names[:frames]} if names else {}),
        }

    with contextlib.closing(progress(outputs(), total, job.path.name, start)) as counted:
        write_recording(
            job.path,
            counted,
            detector.spec,
            origin._replace(revision=detector.revision),
            source=source,
            earlier=job.earlier,
            is_stream=is_stream,
        )


def record_many(
    detector: "Detector",
    streams: Mapping[str, Callable[[], Frames]],
    folder: Path,
    origin: Origin,
    *,
    sources: Mapping[str, Path] | None = None,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Records each stream to `folder/NAME.npz`, carrying on from where an earlier call stopped.

    Under `jax.distributed`, every host makes the same call and takes its share of the names. A
    host's devices each take the next stream that is waiting. The call returns when all are done.

    Args:
        detector: The network.
        streams: For each name, a function that opens the stream.
        folder: Where the recordings go.
        origin: How they are made. A recording that was made otherwise is an error.
        sources: The file or folder behind each name that has one.
        overwrite: Records the finished ones again.

    Returns:
        The recording of every name, whichever host made it.
    """
    jobs = {
        name: Job(streams[name], path_inside(folder, f"{name}.npz"), (sources or {}).get(name))
        for name in sorted(streams)
    }
    # Shared out before looking at the folder, which the other hosts are already changing.
    share = [jobs[name] for name in list(jobs)[jax.process_index() :: jax.process_count()]]
    with hosts.together(), interruptible():
        waiting = list(filter(None, (remaining(job, detector, origin, overwrite) for job in share)))
        if skipped := len(share) - len(waiting):
            logger.warning(
                "Skipping %d that %s already holds; --overwrite redoes them.", skipped, folder
            )
        stop = threading.Event()
        idle: SimpleQueue[jax.Device] = SimpleQueue()
        for device in jax.local_devices():
            idle.put(device)

        def work(job: Job) -> None:
            device = idle.get()
            try:
                if not stop.is_set():
                    record(job, detector, origin, device, stop)
            except CancelledError:
                pass
            except BaseException:
                stop.set()
                raise
            finally:
                idle.put(device)

        pool = ThreadPoolExecutor(jax.local_device_count())
        try:
            running = as_completed([pool.submit(work, job) for job in waiting])
            for future in progress(running, len(share), str(folder), skipped, "video"):
                future.result()
        except KeyboardInterrupt as error:
            error.add_note("The same command carries on.")
            raise
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return {name: jobs[name].path for name in streams}


def _has_source(recording: Recording, job: Job, detector: "Detector") -> bool:
    """Without a fingerprint to go by, the detector must give the first frame's scores again."""
    if recording.source_fingerprint and job.source:
        return Fingerprint.of(job.source).matches(recording.source_fingerprint)
    video = job.open()
    time, image = next(iter(video.frames if isinstance(video, Video) else video))
    now, then = detector(image, time), jax.tree.map(lambda x: x[0], next(recording.chunks(1)))
    return np.array_equal(now.image_size, then.image_size) and np.allclose(
        np.sort(now.scores), np.sort(then.scores), atol=_SAME_SCORES
    )
