"""Pairs recordings with their labels, by name."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trust_jax.data.images import list_files
from trust_jax.data.labels.files import own_name, read_label_set
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name

if TYPE_CHECKING:
    from trust_jax.data.recording import Recording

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

    def load(self) -> "Recording":
        from trust_jax.data.recording import load_recording  # Late: `evaluate` needs no JAX.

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
