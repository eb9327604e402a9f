"""Segmentation data: plain image and label folders, and the Cityscapes family as downloaded."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.ImageOps
from jaxtyping import UInt8
from natsort import natsorted

from trust_jax.data.images import (
    IMAGE_SUFFIXES,
    ToneMap,
    list_files,
    note_unread_images,
    open_image,
    read_image,
)
from trust_jax.errors import InputError, unknown_name
from trust_jax.types import Image

Mask = UInt8[np.ndarray, "height width"]
"""Class ids, and `VOID`."""

VOID = 255

CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
"""The label id of each of the 19 classes that are scored. The other ids up to 33 are void."""

DATASETS = {
    "cityscapes": ("leftImg8bit/{split}", "gtFine/{split}", "val"),
    "cityscapes_fog": ("leftImg8bit_foggyDBF/{split}", "gtFine/{split}", "val"),
    "cityscapes_fog_plain": ("leftImg8bit_foggy/{split}", "gtFine/{split}", "val"),
    "cityscapes_rain": ("leftImg8bit_rain/{split}", "gtFine/{split}", "val"),
    **{
        f"acdc_{name}": (f"rgb_anon/{name}/{{split}}", f"gt/{name}/{{split}}", "train")
        for name in ("fog", "night", "rain", "snow")
    },
}
"""Where each keeps its images and labels, and the split that the benchmark uses."""

_WHITES = (2**8 - 1, 2**16 - 1)
_LABEL_SUFFIXES = frozenset({".png", ".bmp", ".pgm", ".tif", ".tiff"})  # Lossless ones.
_BENCHMARK_NAMES = {
    re.compile(r"(.+)_leftImg8bit(_foggy_beta_.+|_rain_alpha_.+)?"): "_gtFine_labelIds",
    re.compile(r"(.+)_rgb_anon"): "_gt_labelIds",
}


class LabelScheme(NamedTuple):
    """How plain label files spell a model's classes.

    Attributes:
        void_id: Marks unlabelled pixels, as 255 always does.
        zero_is_void: Whether classes count from 1.
        black_and_white: Whether black is class 0 and white is class 1, with no void.
    """

    num_classes: int
    void_id: int = VOID
    zero_is_void: bool = False
    black_and_white: bool = False


class Sample(NamedTuple):
    """An image's unique name, its file, and its label file if it has one."""

    name: str
    image: Path
    labels: Path | None

    def read(
        self, scheme: LabelScheme, tone_map: ToneMap | None = None
    ) -> tuple[Image, Mask | None]:
        image = read_image(self.image, tone_map)
        return image, read_mask(self.labels, scheme, image.shape[:2]) if self.labels else None


def list_samples(images: Path, labels: Path | None = None) -> list[Sample]:
    """Lists an image, a folder of them, or a Cityscapes or ACDC split with its subfolders.

    An image's labels have its stem, or the name that its data set gives them.
    """
    if not images.exists():
        raise InputError(f"{images} does not exist.")
    root = images if images.is_dir() else images.parent
    files = _image_files(images) if images.is_dir() else [images]
    if labels and labels.is_dir() and labels.samefile(root):
        files = [f for f in files if f.suffix.lower() not in _LABEL_SUFFIXES or _benchmark_stem(f)]
        if not files:
            raise InputError(
                f"In {labels}, images cannot be told from labels. Give each kind its own folder."
            )
    paths = [file.relative_to(root) for file in files]
    folders = {path.parent for path in paths}
    found = {folder: label_files(labels, folder) if labels else {} for folder in folders}
    stems = Counter(path.with_suffix("").as_posix().casefold() for path in paths)
    samples = []
    for path in paths:
        stem, known = path.with_suffix("").as_posix(), found[path.parent]
        name = stem if stems[stem.casefold()] == 1 else path.as_posix()
        label_file = known.get(path.stem) or known.get(_benchmark_stem(path))
        samples.append(Sample(name, root / path, label_file))
    for name, count in Counter(sample.name for sample in samples).items():
        if count > 1:
            raise InputError(f"Two images in {root} would both be named {name}. Rename one.")
    if labels and not any(sample.labels for sample in samples):
        expected = labels / paths[0].with_name(f"{_benchmark_stem(paths[0]) or paths[0].stem}.png")
        raise InputError(f"No image has labels in {labels}: expected files such as {expected}.")
    return samples


def list_dataset(name: str, root: Path, split: str | None = None) -> list[Sample]:
    """Lists one of `DATASETS`, whose archives were unpacked in `root`."""
    if name not in DATASETS:
        raise unknown_name("data set", name, DATASETS)
    images, labels, usual_split = DATASETS[name]
    return list_samples(*(root / f.format(split=split or usual_split) for f in (images, labels)))


def label_files(labels: Path, subfolder: Path = Path()) -> dict[str, Path]:
    """Returns the label files in a folder, by stem."""
    if not labels.is_dir():
        raise InputError(f"{labels} is not a folder of label images.")
    folder = labels / subfolder
    files: dict[str, Path] = {}
    for file in list_files(folder, _LABEL_SUFFIXES) if folder.is_dir() else []:
        if files.setdefault(file.stem, file) != file:
            raise InputError(f"{files[file.stem]} and {file} label the same image. Remove one.")
    return files


def fit_scheme(scheme: LabelScheme, files: Iterable[Path]) -> LabelScheme:
    """Returns the scheme for a whole set of label files, which may be black-and-white masks.

    One file of 0 and 255 could show background and void. If no file holds any other id, white can
    only be the foreground.
    """
    with_white = with_ids = None
    for file in files:
        values = _read_ids(file)[0]
        is_white = np.isin(values, _WHITES)
        has_white, has_ids = is_white.any(), values[~is_white].any()
        if has_ids and (has_white or scheme.num_classes > 2):
            return scheme
        with_white, with_ids = file if has_white else with_white, file if has_ids else with_ids
    if with_white and with_ids:
        raise InputError(
            f"{with_ids} holds class ids, but {with_white} only black and white, so white could "
            "be void or the foreground. Save every mask with the same ids."
        )
    if with_white and scheme.num_classes > 2:
        raise InputError(
            f"{with_white} and the other labels are black and white, but the model has "
            f"{scheme.num_classes} classes. Save them with the model's class ids."
        )
    return scheme._replace(black_and_white=bool(with_white))


def read_mask(path: Path, scheme: LabelScheme, shape: tuple[int, ...]) -> Mask:
    """Reads the labels of an image of `shape`: grey levels or palette indices, not colours."""
    values, greys = _read_ids(path)
    if values.shape != shape:
        raise InputError(
            f"{path} is {values.shape[1]}x{values.shape[0]}, but its image is "
            f"{shape[1]}x{shape[0]}."
        )
    if scheme.black_and_white:
        return (values > 0).astype(np.uint8)
    unknown = -1
    classes = np.full(2**16, unknown, np.int16)
    if path.stem.endswith(tuple(_BENCHMARK_NAMES.values())):
        if scheme.num_classes != len(CITYSCAPES_IDS):
            raise InputError(
                f"{path} has Cityscapes' 19 classes, but the model has {scheme.num_classes}."
            )
        classes[: max(CITYSCAPES_IDS) + 1] = VOID
        classes[list(CITYSCAPES_IDS)] = range(scheme.num_classes)
    else:
        classes[0] = VOID
        classes[np.arange(scheme.num_classes) + scheme.zero_is_void] = range(scheme.num_classes)
        if 0 <= scheme.void_id < len(classes) - 1:
            classes[scheme.void_id + scheme.zero_is_void] = VOID
    classes[VOID] = VOID
    mask = classes.take(values, mode="clip")
    if (wrong := (mask == unknown) | (values < 0)).any():
        raise InputError(
            f"{path} holds the id {values[wrong][0]}, which is neither one of the model's "
            f"{scheme.num_classes} classes nor void ({VOID})."
        )
    # An optimiser such as optipng turns grey levels into a palette, in an order of its own.
    if greys is not None and (classes[greys] != unknown).all() and (greys % VOID).any():
        raise InputError(
            f"{path} has a palette of greys, so its ids could be the indices or the levels. "
            "Save it as plain greyscale."
        )
    return mask.astype(np.uint8)


def _read_ids(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the ids; and, if a palette of greys shows them as other numbers, those too."""
    with open_image(path, path) as image:
        upright = PIL.ImageOps.exif_transpose(image)
    values = np.asarray(upright)
    if values.ndim == 3 and upright.mode in ("LA", "RGB", "RGBA"):
        colours = values if upright.mode == "RGB" else values[..., :-1]
        if (colours == colours[..., :1]).all():  # Grey that was saved as colour.
            values = colours[..., 0]
    if values.ndim != 2 or upright.mode == "F":
        raise InputError(f"{path} holds {upright.mode} colours. Labels need one class id a pixel.")
    palette = np.reshape(upright.getpalette() or [], (-1, 3))
    is_grey = palette.size and (palette == palette[:, :1]).all()
    greys = palette[:, 0].take(values, mode="clip") if is_grey else values
    return values.astype(np.int32), None if np.array_equal(greys, values) else greys


def _image_files(folder: Path) -> list[Path]:
    files = list_files(folder, IMAGE_SUFFIXES) or natsorted(
        file
        for file in folder.glob("*/*")
        if file.suffix.lower() in IMAGE_SUFFIXES
        and _benchmark_stem(file)
        and not file.name.startswith(".")
    )
    if not files:
        raise InputError(
            f"{folder} holds no images. Give the folder that does, or a Cityscapes or ACDC split "
            "such as leftImg8bit/val."
        )
    note_unread_images(folder)
    return files


def _benchmark_stem(image: Path) -> str:
    """Returns the stem of the label file, if the image is named as in Cityscapes or ACDC."""
    for pattern, suffix in _BENCHMARK_NAMES.items():
        if match := pattern.fullmatch(image.stem):
            return match[1] + suffix
    return ""
