"""Records a detector's outputs: one stream to a file, or many to a folder on many devices."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

import jax
from jax.experimental import multihost_utils

from trust_jax.data.class_names import difference
from trust_jax.data.recording import Origin, load_recording
from trust_jax.data.recording_writer import write_recording
from trust_jax.data.storage import path_inside
from trust_jax.data.video import Video
from trust_jax.errors import InputError
from trust_jax.pipeline.prefetch import prefetch
from trust_jax.pipeline.progress import progress
from trust_jax.pipeline.streaming import run_detector
from trust_jax.types import DetectorSpec, FrameOutputs, Image

if TYPE_CHECKING:
    from trust_jax.models.detector import Detector

Frames = Video | Iterable[tuple[float, Image]]

logger = logging.getLogger(__name__)


def record(
    detector: "Detector",
    frames: Frames,
    path: Path,
    origin: Origin,
    *,
    ahead: int = 2,
    device: jax.Device | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Records (time, image) pairs to `path`, which appears whole or not at all.

    Threads work `ahead` by that many frames. Setting `stop` from another one abandons the work.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures, total = (
        (frames.frames, frames.num_frames) if isinstance(frames, Video) else (frames, None)
    )

    def outputs() -> Iterator[tuple[float, FrameOutputs]]:
        running = run_detector(detector, pictures, ahead=ahead, device=device)
        for time, _, detected in prefetch(running, ahead):
            if stop and stop.is_set():
                raise CancelledError
            yield time, detected

    with contextlib.closing(progress(outputs(), total, path.name)) as counted:
        write_recording(path, counted, detector.spec, origin)


def record_many(
    detector: "Detector",
    streams: Mapping[str, Callable[[], Frames]],
    folder: Path,
    origin: Origin,
    *,
    overwrite: bool = False,
) -> dict[str, Path]:
    """Records each stream to `folder/NAME.npz`, skipping those that an earlier call finished.

    Under `jax.distributed`, every host makes the same call and takes its share of the names. A
    host's devices each take the next stream that is waiting. The call returns when all are done.

    Args:
        detector: The network.
        streams: For each name, a function that opens the stream.
        folder: Where the recordings go.
        origin: How they are made. A finished recording that was made otherwise is an error.
        overwrite: Records the finished ones again.

    Returns:
        The recording of every name, whichever host made it.
    """
    paths = {name: path_inside(folder, f"{name}.npz") for name in streams}
    # Shared out before looking at the folder, which the other hosts are already changing.
    share = sorted(streams)[jax.process_index() :: jax.process_count()]
    waiting = [
        name for name in share if overwrite or not _is_finished(paths[name], detector.spec, origin)
    ]
    if skipped := len(share) - len(waiting):
        logger.warning(
            "Skipping %d that %s already holds; --overwrite redoes them.", skipped, folder
        )
    stop = threading.Event()
    idle: SimpleQueue[jax.Device] = SimpleQueue()
    for device in jax.local_devices():
        idle.put(device)

    def work(name: str) -> None:
        device = idle.get()
        try:
            record(detector, streams[name](), paths[name], origin, device=device, stop=stop)
        finally:
            idle.put(device)

    pool = ThreadPoolExecutor(jax.local_device_count())
    try:
        jobs = as_completed([pool.submit(work, name) for name in waiting])
        for job in progress(jobs, len(share), str(folder), skipped, "video"):
            job.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("record_many")
    return paths


def _is_finished(path: Path, spec: DetectorSpec, origin: Origin) -> bool:
    if not path.exists():
        return False
    recording = load_recording(path)
    found = recording.origin._asdict() | {"classes": recording.spec.class_names}
    for key, wanted in (origin._asdict() | {"classes": spec.class_names}).items():
        if found[key] != wanted:
            raise InputError(
                f"{path} was recorded with {difference(key, found[key], wanted)}. "
                "Choose another folder, or use --overwrite."
            )
    return True
