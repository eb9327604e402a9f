"""A folder of labelled clips: clips/NAME/labels.json and recordings/NAME[.CONDITION].npz."""

import os
from pathlib import Path

from trust_jax.data.dataset import LabelledRecording, condition_tags, labelled_recordings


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
