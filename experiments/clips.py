"""A folder of labelled clips: clips/NAME/labels.json and recordings/NAME[.CONDITION].npz."""

import os
from pathlib import Path

from trust_jax.data.dataset import LabelledRecording, condition_tags, labelled_recordings
from trust_jax.data.formats.registry import read_label_set
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name


def clip_videos(
    folder: str | os.PathLike[str], recordings: Path | None = None
) -> list[LabelledRecording]:
    """Returns the clips' recordings, from `recordings` if given. No condition means clear."""
    videos = labelled_recordings([recordings or Path(folder, "recordings")], Path(folder, "clips"))
    return [
        video
        if "weather" in video.labels.tags
        else video._replace(labels=video.labels.tagged(condition_tags("clear")))
        for video in videos
    ]


def read_labels(path: str | os.PathLike[str], video: str | None = None) -> Labels:
    """Returns one video's labels. `video` chooses it when the file holds several."""
    videos = read_label_set(path)
    if video is None and len(videos) > 1:
        raise InputError(f"{path} labels {len(videos)} videos. Name one, such as {min(videos)!r}.")
    if video is not None and video not in videos:
        raise unknown_name(f"video in {path}:", video, videos)
    return videos[min(videos) if video is None else video]
