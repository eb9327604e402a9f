"""Pairs recordings with their labels, by name."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trust_jax.data.formats.registry import DETECTION_SUFFIXES, SIDE_FILES, own_name, read_label_set
from trust_jax.data.images import list_files
from trust_jax.data.labels.fitting import VideoInfo
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name

if TYPE_CHECKING:
    from trust_jax.data.recording.read import Recording

_CONDITION_TAGS = {
    "night": {"timeofday": "night", "weather": "clear"},
    "fog": {"timeofday": "daytime", "weather": "foggy"},
    "rain": {"timeofday": "daytime", "weather": "rainy"},
}


class LabelledRecording(NamedTuple):
    """One video of a benchmark.

    Attributes:
        name: CLIP, or CLIP.CONDITION for a copy under synthetic drift.
        clip: Shared by copies, which are not independent evidence.
        labels: The clip's.
        path: The recording, which is opened only while it is replayed.
    """

    name: str
    clip: str
    labels: Labels
    path: Path

    def load(self) -> Recording:
        from trust_jax.data.recording.read import load_recording  # Late: `evaluate` needs no JAX.

        return load_recording(self.path)


def labelled_recordings(
    recordings: Sequence[str | os.PathLike[str]],
    labels: str | os.PathLike[str],
    first_frame: int | None = None,
) -> list[LabelledRecording]:
    """Finds the labels of each recording.

    Args:
        recordings: Files, or folders that hold NAME.npz or NAME/det/det.txt.
        labels: Anything that `read_label_set` takes.
        first_frame: Likewise.
    """
    label_set = read_label_set(labels, first_frame)
    videos: dict[str, LabelledRecording] = {}
    for path in (file for given in recordings for file in _recording_files(Path(given))):
        if (name := own_name(path)) in videos:
            raise InputError(f"{videos[name].path} and {path} have the same name.")
        videos[name] = LabelledRecording(name, *labels_for(name, label_set), path)
    return list(videos.values())


def video_info_of(recording: Recording, path: Path) -> VideoInfo:
    """Describes the frames of the recording that was loaded from `path`."""
    info = VideoInfo(
        len(recording),
        recording.image_sizes if recording.has_image_size else None,
        recording.frame_names,
        recording.fps,
        is_cut="max_frames" in recording.origin.edits,
        first_image_id=recording.first_image_id,
    )
    return with_input_kind(info, path)


def with_input_kind(info: VideoInfo, source: Path) -> VideoInfo:
    """Adds what the kind of input implies. An `.npz` may hold just part of a video."""
    if source.suffix.lower() in DETECTION_SUFFIXES:  # Such a file's rate may be a guess.
        return info._replace(fps=0, ends_at_last_box=True)
    return info._replace(is_whole=not info.is_cut and source.suffix.lower() != ".npz")


def check_not_input(out: Path, inputs: Iterable[Path]) -> None:
    """Refuses to replace one of `inputs`, a file inside one, or a file that is read with one."""
    for given in filter(Path.exists, inputs if out.exists() else ()):
        is_beside = out.name in SIDE_FILES and out.resolve().parent in given.resolve().parents
        if is_beside or out.samefile(given) or given.resolve() in out.resolve().parents:
            raise InputError(f"{out} is one of the inputs, or among them. Choose another --out.")


def labels_for(name: str, label_set: Mapping[str, Labels]) -> tuple[str, Labels]:
    """Returns the clip that `name` shows, and its labels, tagged with the condition it names."""
    if name in label_set:
        return name, label_set[name]
    clip, _, condition = name.rpartition(".")
    if clip not in label_set:
        raise unknown_name("labelled video", name, label_set)
    return clip, label_set[clip].tagged(condition_tags(condition))


def condition_tags(condition: str) -> dict[str, str]:
    """Describes a kind of synthetic drift in SHIFT's words, where it has them."""
    return _CONDITION_TAGS.get(condition, {"timeofday": "daytime", "weather": condition})


def _recording_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = list_files(path, frozenset({".npz"})) or sorted(path.glob("*/det/det.txt"))
    if not files:
        raise InputError(f"{path} holds no recordings (NAME.npz or NAME/det/det.txt).")
    return files
