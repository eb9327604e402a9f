"""The `record` job: finds the videos that its inputs hold, and records each."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from trust_jax.data.drift import drifting
from trust_jax.data.images import IMAGE_SUFFIXES, list_files
from trust_jax.data.recording import Origin
from trust_jax.data.shift import find_shift, read_shift
from trust_jax.data.storage import check_out_file, check_writable
from trust_jax.data.streams import Input, Stream
from trust_jax.data.video import VIDEO_SUFFIXES, Video, open_video
from trust_jax.errors import InputError
from trust_jax.filters import exposure
from trust_jax.pipeline.inputs import files_among, name_inputs, note_missing_times
from trust_jax.pipeline.interruption import until_interrupted
from trust_jax.pipeline.record import record, record_many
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
    inputs: Sequence[Input], out: Path, choice: DetectorChoice, edits: Edits, overwrite: bool
) -> list[Path]:
    """Records one video to `out` if that ends in .npz, or else each to `out/NAME[.DRIFT].npz`.

    Returns:
        The recordings.
    """
    paths = files_among(inputs)
    origin = choice.origin()._replace(edits=str(edits), exposure=edits.exposure)
    to_one_file = out.suffix.lower() == ".npz" and not out.is_dir()
    if to_one_file:
        check_out_file(out, overwrite)
    else:
        check_writable(out)
    if isinstance(stream := inputs[0], Stream):
        if not to_one_file:
            raise InputError(f"{stream} is a stream, so --out must be a file such as camera.npz.")
        _record_stream(stream, out, choice, edits, origin)
        return [out]

    videos, files = _find_videos(paths, edits.fps)
    if to_one_file and len(videos) > 1:
        raise InputError(f"The input holds {len(videos)} videos, so --out must be a folder.")
    for opener in videos.values() if files else ():
        edits.apply(opener)  # A bad input is refused before the model loads.

    detector = choice.load()
    if folder := next(filter(Path.is_dir, files), None):
        note_missing_times(folder, edits.fps)
    suffix = f".{edits.drift}" if edits.drift else ""
    streams = {
        name + suffix: functools.partial(edits.apply, video) for name, video in videos.items()
    }
    if to_one_file:
        (opener,) = streams.values()
        record(detector, opener(), out, origin)
        return [out]
    return list(record_many(detector, streams, out, origin, overwrite=overwrite).values())


def _record_stream(
    stream: Stream, out: Path, choice: DetectorChoice, edits: Edits, origin: Origin
) -> None:
    if edits.drift:
        raise InputError(f"--drift spans a whole video, and {stream} is a stream. Record a file.")
    video = edits.apply(functools.partial(open_video, stream, fps=edits.fps))
    detector = choice.load()
    with until_interrupted(video.frames) as frames:
        record(detector, video._replace(frames=frames), out, origin, ahead=0)


def _find_videos(inputs: Sequence[Path], fps: float | None) -> tuple[dict[str, Opener], list[Path]]:
    """Returns the videos by name, and those of them that are plain files or folders."""
    if len(inputs) == 1 and (shift := find_shift(inputs[0])):
        if fps is not None:
            raise InputError("SHIFT has its own frame rate; leave out --fps.")
        return {name: sequence.open for name, sequence in read_shift(shift).items()}, []
    found = (len(inputs) == 1 and _search(inputs[0])) or _search_each(name_inputs(inputs))
    return {
        name: functools.partial(open_video, path, fps=fps) for name, path in found.items()
    }, list(found.values())


def _search(path: Path) -> dict[str, Path] | None:
    """Returns the videos inside `path` by name, or None if it is itself one."""
    if not path.is_dir():
        return None
    files = list_files(path, VIDEO_SUFFIXES)
    if len(list_files(path, IMAGE_SUFFIXES)) > len(files):  # Fewer would be thumbnails.
        return None
    inside = [*files, *(folder for folder in sorted(path.glob("[!.]*/")) if _search(folder) != {})]
    return _search_each(name_inputs(inside)) if inside else {}


def _search_each(named: dict[str, Path]) -> dict[str, Path]:
    """A folder with just one video, as in NAME/img1 or NAME/video.mp4, gives it its own name."""
    found: dict[str, Path] = {}
    for name, path in named.items():
        inside = _search(path) or {"": path}
        found |= {f"{name}/{inner}" if len(inside) > 1 else name: v for inner, v in inside.items()}
    return found
