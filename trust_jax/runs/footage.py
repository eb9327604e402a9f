"""Finds the footage of a run of `detect` again, for whatever needs its pixels."""

import logging
import os
from pathlib import Path

from trust_jax.data.formats.registry import DETECTION_SUFFIXES
from trust_jax.data.inputs import Fingerprint
from trust_jax.data.video.matching import first_frames, open_matching
from trust_jax.data.video.read import Video, open_video
from trust_jax.errors import InputError
from trust_jax.runs import results
from trust_jax.runs.manifest import DetectManifest

logger = logging.getLogger(__name__)


def open_footage(
    folder: Path, run: DetectManifest, video: str | Path | None = None
) -> tuple[Path, Video]:
    """Returns the footage's path, and exactly the run's frames of it.

    Args:
        folder, run: The run.
        video: The footage, or a copy with the same frames. By default it is what the run read.

    Raises:
        InputError: At once, if the footage cannot be found or does not match the run.
    """
    is_listed = Path(run.input).suffix.lower() in DETECTION_SUFFIXES
    is_replay = is_listed or Path(run.input).suffix.lower() == ".npz"
    name, fingerprint = (
        (run.video, run.video_fingerprint) if is_replay else (run.input, run.input_fingerprint)
    )
    path = Path(video).expanduser() if video else _find(folder, run, name, fingerprint)
    if _is_same(path, fingerprint):
        opened = open_video(path)
        if run.fps and opened.fps != run.fps and (path.is_dir() or not is_replay):  # By --fps.
            opened = open_video(path, fps=run.fps)
        frames = first_frames(opened.frames, path, folder, run.frames)
        return path, Video(frames, opened.fps, run.frames)

    # A list of boxes does not say how many empty frames follow its last.
    is_cut = not run.complete or run.max_frames == run.frames or "max_frames" in run.edits
    first = next(results.frame_notes(folder, run), {})
    opened = open_matching(
        video or path,
        folder,
        run.frames,
        first.get("size"),
        may_be_longer=is_cut or is_listed,
        fps=(run.fps or None) if path.is_dir() else None,
    )
    if fingerprint:
        logger.warning("%s is not the file that the run read, though its frames fit.", path)
    return path, opened


def _find(folder: Path, run: DetectManifest, name: str | None, fingerprint: str | None) -> Path:
    """Looks from where the run started, from here and, as all may have moved, around the run."""
    advice = "Give its footage with --video."
    if not name:
        raise InputError(f"{folder} replayed {run.input}, which has no images. {advice}")
    roots = [Path(run.working_directory or ""), Path(), *folder.resolve().parents]
    names = [name, Path(name).name] if fingerprint else [name]
    paths = (root / each for each in names for root in roots)
    found = list(filter(_is_there, paths))
    for path in found:
        if fingerprint is None or _is_same(path, fingerprint):
            return path
    if found:
        raise InputError(f"{found[0]} has changed since {folder} was made from it. {advice}")
    raise InputError(f"{folder} was made from {name}, which cannot be found. {advice}")


def _is_same(path: Path, fingerprint: str | None) -> bool:
    return fingerprint is not None and _is_there(path) and Fingerprint.of(path).matches(fingerprint)


def _is_there(path: Path) -> bool:
    """Unlike `Path`'s methods, these do not raise for a folder that may not be searched."""
    return os.path.isfile(path) or os.path.isdir(path)  # noqa: PTH112, PTH113
