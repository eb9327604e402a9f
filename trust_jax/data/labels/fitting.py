"""Lines labels up with the frames that a detector saw, and refuses where that is ambiguous."""

import dataclasses
import json
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from trust_jax.data.labels import file_names
from trust_jax.data.labels.table import FRACTIONS, Labels, Numbering, Role
from trust_jax.errors import InputError

_SPARE_FRAMES = 2
"""Decoders disagree on a video's length by a frame or two."""
_SPARE_PIXELS = 2
"""Encoders crop or pad a frame to an even size."""
_BY_NUMBER = "To pair them by number all the same, pass --first_frame=0."

logger = logging.getLogger(__name__)


class VideoInfo(NamedTuple):
    """What is known of the frames that a run or a recording covers.

    Attributes:
        num_frames: How many there are.
        sizes: Each one's width and height.
        names: Each one's file, if they came from images.
        fps: Frames a second, or 0 when unknown.
        is_cut: Whether it is known to stop before its video's end.
        is_whole: Whether it is known to reach that end.
        ends_at_last_box: Whether it is a file of detections that omits any later, empty frames.
        first_image_id: For COCO results, the image id that was taken for frame 0.
    """

    num_frames: int
    sizes: Float[np.ndarray, "frames 2"] | list[list[int]] | None = None
    names: Sequence[str] | None = None
    fps: float = 0
    is_cut: bool = False
    is_whole: bool = False
    ends_at_last_box: bool = False
    first_image_id: int | None = None


def fit_labels(labels: Labels, video: VideoInfo) -> Labels:
    """Returns the labels of the video's frames, under its numbers.

    Their boxes stay in the labels' own pixels, which an export must use. Where those are not the
    video's, the tag "scale" has the factors from the video's to theirs.
    """
    if labels.numbering is not Numbering.CHOSEN:
        labels = _paired_frames(labels, video)
        _check_image_ids(labels, video.first_image_id)
    if labels.covers_video:
        labels = _extended(labels, video.num_frames)
    if not (labels.frames < video.num_frames).any():
        raise InputError(
            f"None of the {video.num_frames} frames that ran is labelled. If the labels "
            "number the video's first frame otherwise than 0, pass --first_frame."
        )
    if video.is_cut or not video.ends_at_last_box:
        labels = labels.select(labels.frames < video.num_frames)
    return _paired_sizes(labels, video)


def _paired_frames(labels: Labels, video: VideoInfo) -> Labels:
    if video.names and "file" in labels.tags:
        if (named := labels.matching_files(video.names)) is labels:
            raise InputError(
                f"No labelled image, such as {labels.names[0]!r}, is among those that ran, such as "
                f"{video.names[0]!r}. To pair them by number, pass --first_frame with the first's."
            )
        if (missing := len(labels.frames) - len(named.frames)) and not video.is_cut:
            logger.warning("%d labelled images are not among those that ran.", missing)
        return named
    if labels.numbering is Numbering.FILE_NAMES:
        labels = labels.renumbered(_frames_from_names(labels.names, video))
    elif labels.numbering is Numbering.FROM_0_OR_1:
        if video.is_cut or labels.frames[-1] != video.num_frames:
            raise InputError(
                "The labels number their frames from 1. Pass --first_frame=1 if that is the "
                "video's first frame, or --first_frame=0 if the first is unlabelled."
            )
        labels = labels.renumbered(labels.frames - 1)

    span = int(labels.frames.max(initial=-1)) + 1
    if abs(span - video.num_frames) <= _SPARE_FRAMES and not video.is_cut:  # Else it is luck.
        return labels
    if labels.fps and video.fps and not video.names:
        ratio = video.fps / labels.fps
        is_same_rate = math.isclose(ratio, 1, rel_tol=0.01)
        lasts_as_long = abs(span * ratio - video.num_frames) <= _SPARE_FRAMES * max(ratio, 1)
        if lasts_as_long and not (is_same_rate and video.is_cut):
            return _at_rate(labels, ratio)
        if not is_same_rate:
            raise InputError(
                f"The labels count {span} frames at {labels.fps:g} a second, but "
                f"{video.num_frames} ran at {video.fps:g}. To pair them by time, run as much of "
                f"the video as they cover. {_BY_NUMBER}"
            )
    if span > video.num_frames and not video.is_cut:
        mismatch = f"The labels cover {span} frames, but the input has {video.num_frames}"
        misses_objects = video.num_frames < 0.9 * (labels.frame.max(initial=-1) + 1)
        if video.is_whole or (video.ends_at_last_box and misses_objects):
            raise InputError(f"{mismatch}. Are they of another video or rate? {_BY_NUMBER}")
        outcome = "count as empty" if video.ends_at_last_box else "are left out"
        logger.warning("%s. The later ones %s.", mismatch, outcome)
    return labels


def _check_image_ids(labels: Labels, first: int | None) -> None:
    if first is None or "image_id" not in labels.tags:
        return
    for frame, image_id in zip(labels.frames, labels.tags["image_id"], strict=True):
        if str(json.loads(image_id)) != str(first + frame):
            raise InputError(
                f"The detections were read as if image id {first + frame} were frame {frame}, but "
                f"in the labels it is id {image_id}. Run `detect` with --coco_labels."
            )


def _frames_from_names(names: list[str], video: VideoInfo) -> Int[np.ndarray, " frames"]:
    """The counter in a name may start at 0 or 1, and may count frames or samples of them."""
    if (counters := file_names.numbers_in(names)) is None:
        raise InputError(
            f"The labels have no frame numbers, and names such as {names[0]!r} and {names[-1]!r} "
            "do not count the frames of one video. Run `detect` on the labelled images, or pass "
            "--first_frame=0 if the frames are in the order of these names."
        )
    numbers, count = np.array(counters), video.num_frames
    first, last = min(counters), max(counters)
    if len(set(counters)) < len(counters):
        return numbers  # `renumbered` refuses these, and names the repeated one.
    if len(numbers) == count and not video.is_cut:
        return np.argsort(np.argsort(numbers))
    if first == 1 and last == count and not video.is_cut:
        return numbers - 1

    is_sampled_by_tool = any(file_names.ROBOFLOW_SUFFIX.search(file_names.stem(n)) for n in names)
    if is_sampled_by_tool:
        is_certain = last == count - 1 and not video.is_cut
    elif all(map(file_names.CVAT_FRAME.fullmatch, names)):
        is_certain = first != 1
    else:  # Gapless numbers that cover under half the video might count sampled frames.
        has_gaps = last >= len(numbers)
        is_certain = first == 0 and (has_gaps or last >= count / 2)
    if not is_certain or (last >= count + _SPARE_FRAMES and not video.is_cut):
        raise InputError(
            f"The labelled images, such as {names[0]!r}, are numbered {first} to {last}, which "
            f"does not settle which of the {count} frames they are. Run `detect` on those images "
            "or, if the numbers count every frame, pass --first_frame=0 or 1 for where they start."
        )
    return numbers


def _at_rate(labels: Labels, ratio: float) -> Labels:
    """Pairs each labelled frame with the video's frame at that time. Only the first pair stays."""
    numbers = np.floor(labels.frames * ratio + 1e-3).astype(int)
    return labels.renumbered(np.where(np.diff(numbers, prepend=-1) > 0, numbers, -1))


def _extended(labels: Labels, num_frames: int) -> Labels:
    """Adds empty frames after the last, up to `num_frames`."""
    added = np.arange(1, num_frames - labels.frames[-1] if len(labels.frames) else 1)
    like = np.append(np.arange(len(labels.frames)), np.full(len(added), -1))
    steps = np.append(np.zeros_like(labels.frames), added)
    tags = {key: values[like] for key, values in labels.tags.items()}
    tags["number"] = tags["number"] + steps
    frames = labels.frames[like] + steps
    return dataclasses.replace(labels, frames=frames, tags=tags, sizes=labels.sizes[like])


def _paired_sizes(labels: Labels, video: VideoInfo) -> Labels:
    are_fractions = (labels.sizes == FRACTIONS).all()
    if video.sizes is None:
        if are_fractions:
            raise InputError(
                "The labels are in fractions of the image, whose size the run does not hold. "
                "Run `detect` again, with --image_size for a file of detections."
            )
        return labels
    seen = np.take(video.sizes, labels.frames, axis=0, mode="clip").astype(float)
    if are_fractions:
        return labels.resized(seen)

    is_same = (labels.sizes == 0).any(axis=1) | (abs(labels.sizes - seen) <= _SPARE_PIXELS).all(1)
    scale = np.where(is_same[:, None], 1, labels.sizes / seen)
    is_distorted = ~np.isclose(scale[:, 0], scale[:, 1], rtol=0.01)
    if is_distorted.any() and not labels.is_stretched:
        theirs, ours = (_spelled(sizes[is_distorted][0]) for sizes in (labels.sizes, seen))
        raise InputError(
            f"The labels are for images of {theirs}, but the frames are {ours}, and nothing says "
            "whether they were stretched, cropped or padded. Run `detect` on the labelled images, "
            "or keep Roboflow's README.roboflow.txt with the labels."
        )
    place = np.searchsorted(labels.frames, labels.frame)
    starts_outside = (labels.box[:, :2] >= (seen * scale)[place]).any(axis=1)
    is_outside = starts_outside[labels.role == Role.OBJECT]
    if is_outside.sum() > len(is_outside) / 10:
        raise InputError(
            f"The labelled boxes reach to {_spelled(labels.box[:, 2:].max(axis=0))}, and many lie "
            f"outside the frames of {_spelled(seen[0])}. Run `detect` on the video as labelled."
        )
    tags = labels.tags if is_same.all() else {**labels.tags, "scale": scale}
    return dataclasses.replace(labels, tags=tags)


def _spelled(size: Float[np.ndarray, " 2"]) -> str:
    return f"{size[0]:.0f}x{size[1]:.0f}"
