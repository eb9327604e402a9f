"""A folder of labelled clips: clips/NAME/{video.mp4,labels.json}, recordings/NAME.CONDITION.npz."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from trust_jax.data.dataset import LabelledRecording, labelled_recordings
from trust_jax.data.drift import DRIFTS, drifting
from trust_jax.data.video import Video, open_video
from trust_jax.errors import unknown_name

CONDITIONS = ("clear", *DRIFTS)


def clip_videos(folder: str | os.PathLike[str]) -> list[LabelledRecording]:
    """Returns the folder's recordings with their labels."""
    return labelled_recordings([Path(folder, "recordings")], Path(folder, "clips"))


def clip_streams(
    folder: Path, conditions: Sequence[str], profile: str = "ramp"
) -> dict[str, Callable[[], Video]]:
    """Returns a function that opens each clip under each condition, by NAME.CONDITION."""
    for condition in set(conditions) - set(CONDITIONS):
        raise unknown_name("condition", condition, CONDITIONS)
    return {
        f"{path.parent.name}.{condition}": functools.partial(_open, path, condition, profile)
        for path in sorted(folder.glob("clips/*/video.mp4"))
        for condition in conditions
    }


def _open(path: Path, condition: str, profile: str) -> Video:
    video = open_video(path)
    if condition == "clear":
        return video
    length = video.num_frames or sum(1 for _ in open_video(path).frames)
    return video._replace(frames=drifting(video.frames, condition, length, profile=profile))
