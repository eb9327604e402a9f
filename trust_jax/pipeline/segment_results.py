"""The folder that `segment` writes."""

import json
import shutil
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from trust_jax.data.masks import Mask
from trust_jax.data.storage import atomic_write, check_version, check_writable, read_json_object
from trust_jax.errors import InputError
from trust_jax.pipeline.annotated_video import AnnotatedVideo
from trust_jax.pipeline.drawing import colour_of
from trust_jax.pipeline.results import BOX
from trust_jax.pipeline.segment_inputs import Picture

VERSION = 1
RUN, METRICS, MODEL = "run.json", "metrics.json", "model"
MASKS, OVERLAYS, OVERLAY_VIDEO = "masks", "overlays", "overlay.mp4"
_ENTRIES = (METRICS, MODEL, MASKS, OVERLAYS, OVERLAY_VIDEO, RUN)

_PALETTE = bytes(level for label in range(256) for level in colour_of(label, label))


def check_folder(folder: Path, inputs: Iterable[Path], *, overwrite: bool) -> None:
    """Refuses a run that would destroy its own inputs, or anything but an earlier run's results."""
    check_writable(folder)
    held = [folder / name for name in _ENTRIES if (folder / name).exists()]
    for path in inputs:
        if any(path.resolve().is_relative_to(entry.resolve()) for entry in held):
            raise InputError(f"{path} would be overwritten by the results. Choose another --out.")
    if not held:
        return
    run = read_json_object(folder / RUN) if (folder / RUN).is_file() else {}
    if run.get("command") != "segment":
        raise InputError(f"{held[0]} was not written by segment. Choose another --out.")
    check_version(folder / RUN, run.get("version"), VERSION)
    if not overwrite:
        raise InputError(
            f"{folder} already holds results. Use --overwrite to replace them, or another --out."
        )


def clear_folder(folder: Path) -> None:
    """Removes an earlier run's results."""
    for entry in (folder / name for name in _ENTRIES):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


def write_run(folder: Path, run: Mapping[str, Any]) -> None:
    with atomic_write(folder / RUN) as file:
        content = {"version": VERSION, "command": "segment", **run}
        file.write(json.dumps(content, indent=2).encode() + b"\n")


class MaskWriter:
    """Writes each mask, and its overlay as a picture or, given `fps`, as a frame of one video."""

    def __init__(self, folder: Path, fps: float | None) -> None:
        self._folder = folder
        self._video = AnnotatedVideo(folder / OVERLAY_VIDEO, (), fps) if fps else None

    def write(self, picture: Picture, mask: Mask) -> None:
        ids = PIL.Image.fromarray(mask)
        ids.save(self._path(MASKS, f"{picture.name}.png"), compress_type=zlib.Z_RLE)
        ids.putpalette(_PALETTE)
        overlay = PIL.Image.blend(PIL.Image.fromarray(picture.image), ids.convert("RGB"), 0.45)
        if self._video:
            self._video.write(picture.time, np.asarray(overlay), np.empty(0, BOX))
        else:
            overlay.save(self._path(OVERLAYS, f"{picture.name}.jpg"), quality=90)

    def close(self) -> None:
        if self._video:
            self._video.close()

    def _path(self, kind: str, name: str) -> Path:
        path = self._folder / kind / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
