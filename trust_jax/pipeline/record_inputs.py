"""The `record` job: finds the videos that its inputs hold, and records each."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from trust_jax.data.class_names import abridged
from trust_jax.data.drift import drifting
from trust_jax.data.images import IMAGE_SUFFIXES, list_files
from trust_jax.data.recording import Origin
from trust_jax.data.shift import find_shift, read_shift
from trust_jax.data.storage import check_out_file, check_writable
from trust_jax.data.streams import Input, Stream
from trust_jax.data.video import VIDEO_SUFFIXES, Video, open_video
from trust_jax.errors import CutShort, InputError
from trust_jax.filters import exposure
from trust_jax.pipeline.inputs import files_among, name_inputs, note_missing_times
from trust_jax.pipeline.interruption import between_frames, interruptible
from trust_jax.pipeline.record import Job, own_recording, record, record_many, remaining
from trust_jax.pipeline.streaming import DetectorChoice

Opener = Callable[[], Video]


class Edits(NamedTuple):
    """What is done to the frames before the detector sees them."""

    fps: float | None = None
    max_frames: int | None = None
    drift: str | None = None
    drift_profile: str = "ramp"
    exposure: bool = False

    def __str__(self) -> str:
        """Leaves out exposure, which a recording notes by itself."""
        changed = self._replace(exposure=False)._asdict().items() - Edits()._asdict().items()
        return " ".join(f"{name}={value}" for name, value in sorted(changed))

    def apply(self, opener: Opener) -> Video:
        """Opens a video with these edits. Drift spans all of it, however much of it is kept."""
        frames, fps, length = opener()
        if self.drift:
            length = length or sum(1 for _ in opener().frames)
            frames = drifting(frames, self.drift, length, profile=self.drift_profile)
        if self.exposure:
            frames = exposure.corrected(frames, **exposure.FOR_DETECTORS)
        length = min(filter(None, (length, self.max_frames)), default=None)
        return Video(itertools.islice(frames, self.max_frames), fps, length)


def record_inputs(
    inputs: Sequence[Input],
    out: Path,
    choice: DetectorChoice,
    edits: Edits,
    overwrite: bool = False,
    resume: bool = False,
) -> list[Path]:
    """Records one video to `out` if that ends in .npz, or else each to `out/NAME[.DRIFT].npz`.

    Returns:
        The recordings.
    """
    paths = files_among(inputs)
    origin = choice.origin()._replace(edits=str(edits), exposure=edits.exposure)
    to_one_file = out.suffix.lower() == ".npz" and not out.is_dir()
    if to_one_file:
        check_out_file(out, overwrite=True)
        earlier = own_recording(out)
        check_out_file(
            out, overwrite or bool(paths and earlier and (resume or not earlier.complete))
        )
    else:
        check_writable(out)
    if isinstance(stream := inputs[0], Stream):
        if not to_one_file:
            raise InputError(f"{stream} is a stream, so --out must be a file such as camera.npz.")
        _record_stream(stream, out, choice, edits, origin)
        return [out]

    videos, files = _find_videos(paths, edits.fps)
    if to_one_file and len(videos) > 1:
        raise InputError(
            f"The input holds {len(videos)} videos ({abridged(list(videos), 4)}), "
            "so --out must be a folder."
        )
    for opener in videos.values() if files else ():
        edits.apply(opener)  # A bad input is refused before the model loads.

    detector = choice.load()
    if folder := next(filter(Path.is_dir, files.values()), None):
        note_missing_times(folder, edits.fps)
    suffix = f".{edits.drift}" if edits.drift else ""
    streams = {
        name + suffix: functools.partial(edits.apply, video) for name, video in videos.items()
    }
    sources = {name + suffix: path for name, path in files.items()}
    if not to_one_file:
        done = record_many(detector, streams, out, origin, sources=sources, overwrite=overwrite)
        return list(done.values())
    ((name, opener),) = streams.items()
    if job := remaining(Job(opener, out, sources.get(name)), detector, origin, overwrite):
        with interruptible():
            record(job, detector, origin)
    return [out]


def _record_stream(
    stream: Stream, out: Path, choice: DetectorChoice, edits: Edits, origin: Origin
) -> None:
    if edits.drift:
        raise InputError(f"--drift spans a whole video, and {stream} is a stream. Record a file.")
    video = edits.apply(functools.partial(open_video, stream, fps=edits.fps))
    detector = choice.load()
    with between_frames(video.frames, ends=True) as frames:
        try:
            record(Job(lambda: video._replace(frames=frames), out, stream), detector, origin)
        except CutShort as error:
            error.add_note(f"The frames so far are in {out}.")
            raise


def _find_videos(
    inputs: Sequence[Path], fps: float | None
) -> tuple[dict[str, Opener], dict[str, Path]]:
    """Returns the videos by name, and those of them that are plain files or folders."""
    if len(inputs) == 1 and (shift := find_shift(inputs[0])):
        if fps is not None:
            raise InputError("SHIFT has its own frame rate; leave out --fps.")
        return {name: sequence.open for name, sequence in read_shift(shift).items()}, {}
    found = (len(inputs) == 1 and _search(inputs[0])) or _search_each(name_inputs(inputs))
    return {
        name: functools.partial(open_video, path, fps=fps) for name, path in found.items()
    }, found


def _search(path: Path) -> dict[str, Path] | None:
    """Returns the videos inside `path` by name, or None if it is itself one."""
    if not path.is_dir():
        return None
    files = list_files(path, VIDEO_SUFFIXES)
    inside = [*files, *(folder for folder in sorted(path.glob("[!.]*/")) if _search(folder) != {})]
    found = _search_each(name_inputs(inside)) if inside else {}
    if len(list_files(path, IMAGE_SUFFIXES)) <= len(files):  # So few are thumbnails.
        return found
    videos = {name: video for name, video in found.items() if video.is_file()}
    own = path.resolve().name
    return videos | {f"{own}-images" if own in videos else own: path} if videos else None


def _search_each(named: dict[str, Path]) -> dict[str, Path]:
    """A folder with just one video, as in NAME/img1 or NAME/video.mp4, gives it its own name."""
    found: dict[str, Path] = {}
    for name, path in named.items():
        inside = _search(path) or {"": path}
        found |= {f"{name}/{inner}" if len(inside) > 1 else name: v for inner, v in inside.items()}
    return found
