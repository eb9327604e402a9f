"""Roboflow resizes the images that it exports, in any format, and says how only in a README."""

import dataclasses
import re
from pathlib import Path

from trust_jax.data.labels.table import FRACTIONS, Labels
from trust_jax.data.text import read_text

_RESIZE = re.compile(r"Resize to (\d+)x(\d+) \((Stretch|Fit within)?")


def as_resized(labels: Labels, path: Path) -> Labels:
    """Returns the labels with what the README in or above `path` says of their images."""
    folders = (path, *path.absolute().parents[:2])
    readme = next(filter(Path.exists, (folder / "README.roboflow.txt" for folder in folders)), None)
    if not (resize := readme and _RESIZE.search(read_text(readme))):
        return labels
    if resize[3]:
        return dataclasses.replace(labels, is_stretched=True)
    if not (labels.sizes == FRACTIONS).all():
        return labels
    # Fractions of a padded or cropped image do not fit the original, so they become its pixels.
    return labels.resized(labels.sizes * (int(resize[1]), int(resize[2])))
