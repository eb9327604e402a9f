"""Checks that a video is the one that some boxes were found in."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trust_jax.data.inputs import frame_names
from trust_jax.data.video.connection import Connection
from trust_jax.data.video.read import Video, open_video
from trust_jax.data.video.streams import Stream, parse_input
from trust_jax.errors import InputError

if TYPE_CHECKING:
    from trust_jax.types import Images

_ADVICE = "Give --video the footage that the boxes were found in."


def open_matching(
    video: str | Path,
    owner: object,
    frames: int,
    size: Sequence[int] | None,
    *,
    may_be_longer: bool = False,
    fps: float | None = None,
) -> Video:
    """Opens the first `frames` frames of a video, an image or a folder of them.

    Args:
        video: Its path.
        owner: The recording or the run that it must match, for the message.
        frames: How many frames the owner has.
        size: The width and height of the owner's first frame, if they are known.
        may_be_longer: Whether the owner may have stopped before the video's end.
        fps: As for `open_video`.

    Raises:
        InputError: At once, if the video has another size or length.
    """
    if isinstance(path := parse_input(video), Stream):
        raise InputError(f"{path} is a stream, which cannot be checked against {owner}. Save it.")
    opened = open_video(path, fps=fps)
    first = next(opened.frames)
    height, width = first[1].shape[:2]
    if size is not None and tuple(size) != (width, height):
        wanted = "x".join(map(str, size))
        raise InputError(f"{path} is {width}x{height}, but {owner} is {wanted}. {_ADVICE}")
    if (count := _count_frames(path, frames, may_be_longer)) != frames:
        raise _other_length(path, count, owner, frames)
    images = itertools.chain([first], opened.frames)
    return Video(first_frames(images, path, owner, frames), opened.fps, frames)


def first_frames(images: Images, video: Path, owner: object, frames: int) -> Images:
    """Yields `frames` images, and raises if damage in the video leaves fewer."""
    for count in range(frames):
        if (image := next(images, None)) is None:
            raise _other_length(video, count, owner, frames)
        yield image


def _count_frames(path: Path, expected: int, may_be_longer: bool) -> int:
    def count(items: Iterable[object]) -> int:
        return sum(1 for _ in itertools.islice(items, expected if may_be_longer else None))

    if names := frame_names(path):
        return count(names)
    # A header's count may be a guess. Packets are quick to count, and nearly always one a frame.
    connection = Connection(str(path.absolute()), str(path))
    with contextlib.closing(connection.packets(set())) as packets:
        found = count(packet for packet in packets if not packet.is_discard)
    return found if found == expected else count(open_video(path).frames)


def _other_length(video: Path, count: int, owner: object, frames: int) -> InputError:
    return InputError(f"{video} has {count} frames, but {owner} has {frames}. {_ADVICE}")
