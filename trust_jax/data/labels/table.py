"""One video's ground truth, as columns."""

import dataclasses
import enum
import math
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from trust_jax.errors import InputError

MAX_FRAMES = 10_000_000
"""Frame numbers stay below this: nearly four days at 30 frames a second."""


class Role(enum.IntEnum):
    """What a labelled box asks of a detector."""

    OBJECT = 0
    """It must be found."""
    REGION = 1
    """A crowd or an unlabelled area: boxes inside it are neither right nor wrong."""
    DISTRACTOR = 2
    """A look-alike, such as a reflection: a box that matches it is neither right nor wrong."""


class Annotation(NamedTuple):
    """One box as a reader finds it.

    Attributes:
        place: Where it stands in its file, for error messages.
        frame: Counted from 0.
        class_name: None for an ignored box that applies to every class.
        box: x0, y0, x1, y1 in pixels.
        track: Any key that identifies the object within its video, or None.
        role: Whether it must be found or is ignored.
    """

    place: str
    frame: int
    class_name: str | None
    box: tuple[float, float, float, float]
    track: Hashable | None
    role: Role


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """The labelled boxes of one video, ordered by frame.

    Attributes:
        class_names: The classes that were labelled. No others can be scored.
        frames: The frames that were labelled, ascending, including those found empty.
        tags: For each of `frames`, its "number" as first read and, where the format has them,
            "file", "timeofday", "weather", "shift_type", "shift_length", Scalabel's "name" and
            COCO's "image_id" in JSON.
        frame: Each box's frame.
        box: x0, y0, x1, y1 in pixels.
        label: Indices into `class_names`.
        track_id: -1 for a box without an identity.
        role: Values of `Role`.
        class_ids: COCO's id for each of `class_names`; empty for other formats.
    """

    class_names: tuple[str, ...]
    frames: Int[np.ndarray, " frames"]
    tags: Mapping[str, Shaped[np.ndarray, " frames"]]
    frame: Int[np.ndarray, " boxes"]
    box: Float[np.ndarray, "boxes 4"]
    label: Int[np.ndarray, " boxes"]
    track_id: Int[np.ndarray, " boxes"]
    role: Int[np.ndarray, " boxes"]
    class_ids: tuple[int | str, ...] = ()

    @classmethod
    def from_annotations(
        cls,
        class_names: Sequence[str],
        annotations: Iterable[Annotation],
        frames: Mapping[int, Mapping[str, str]] | None = None,
    ) -> Self:
        """Checks and tabulates a reader's boxes.

        Args:
            class_names: Every class that the annotations name. Spellings of one are merged.
            annotations: In any order.
            frames: Each labelled frame's tags. By default, all frames up to the last box.
        """
        spellings = {plain_name(name): name.strip() for name in reversed(class_names)}
        order = {key: i for i, key in enumerate(dict.fromkeys(map(plain_name, class_names)))}
        class_index = {name: order[plain_name(name)] for name in class_names}
        track_index: dict[Hashable, int] = {}
        integers, boxes = [], []
        for place, frame, name, box, track, role in sorted(annotations, key=lambda a: a.frame):
            _check_box(place, frame, box)
            track_id = -1 if track is None else track_index.setdefault(track, len(track_index))
            for label in range(len(spellings)) if name is None else [class_index[name]]:
                integers.append((frame, label, track_id, role))
                boxes.append(box)
        box_frames, labels, track_ids, roles = np.array(integers, np.int64).reshape(-1, 4).T

        if frames is None:
            numbers, tags = np.arange(box_frames.max(initial=-1) + 1), {}
        else:
            numbers = np.array(sorted(frames), np.int64)
            keys = sorted({key for frame_tags in frames.values() for key in frame_tags})
            tags = {key: np.array([frames[n].get(key, "") for n in numbers]) for key in keys}
        corners = np.array(boxes, np.float64).reshape(-1, 4)
        names = tuple(spellings[key] for key in order)
        tags["number"] = numbers
        return cls(names, numbers, tags, box_frames, corners, labels, track_ids, roles)

    @property
    def has_tracks(self) -> bool:
        """Whether every object has an identity that no other of its class shares in its frame."""
        keys = np.stack([self.frame, self.label, self.track_id], axis=1)[self.role == Role.OBJECT]
        return bool((keys[:, 2] >= 0).all()) and len(np.unique(keys, axis=0)) == len(keys)

    def select(self, chosen: Bool[np.ndarray, " frames"]) -> Self:
        """Returns the labels of the chosen ones among `frames`."""
        return self._take(chosen, np.isin(self.frame, self.frames[chosen]))

    def tagged(self, tags: Mapping[str, str]) -> Self:
        """Returns the labels with `tags` set on every frame."""
        columns = {key: np.full(len(self.frames), value) for key, value in tags.items()}
        return dataclasses.replace(self, tags={**self.tags, **columns})

    def starting_at(self, first_frame: int) -> Self:
        """Returns the labels of a video that begins at their frame `first_frame`."""
        return self._renumbered(self.frames - first_frame)

    def matching_files(self, file_names: Sequence[str]) -> Self:
        """Returns the labels of a video made of these pictures, if they name any of them."""
        position = {name: frame for frame, name in enumerate(file_names)}
        numbers = np.array([position.get(name, -1) for name in self.tags.get("file", ())], int)
        return self._renumbered(numbers) if (numbers >= 0).any() else self

    def _renumbered(self, numbers: Int[np.ndarray, " frames"]) -> Self:
        """Gives each of `frames` a new number, and leaves out those that become negative."""
        frame = numbers[np.searchsorted(self.frames, self.frame)]
        return dataclasses.replace(self, frames=numbers, frame=frame)._take(
            _ascending(numbers), _ascending(frame)
        )

    def _take(self, frames: np.ndarray, rows: np.ndarray) -> Self:
        tags = {key: values[frames] for key, values in self.tags.items()}
        names = "frame", "box", "label", "track_id", "role"
        columns = {name: getattr(self, name)[rows] for name in names}
        return dataclasses.replace(self, frames=self.frames[frames], tags=tags, **columns)


def plain_name(name: str) -> str:
    """Returns the form in which class names are compared: "Traffic_Light " is "traffic light"."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def class_name(value: object, place: str) -> str:
    """Returns a JSON value as a class's name, unless it is null or blank."""
    if value is None or not str(value).strip():
        raise InputError(f"{place}: a class has no name.")
    return str(value)


def _ascending(numbers: Int[np.ndarray, " n"]) -> Int[np.ndarray, " kept"]:
    order = np.argsort(numbers, kind="stable")
    return order[numbers[order] >= 0]


def _check_box(place: str, frame: int, box: Sequence[float]) -> None:
    """Refuses a frame number out of range, and corners that are not finite or not in order."""
    if not 0 <= frame < MAX_FRAMES:
        raise InputError(f"{place}: the frame number is before the first or over {MAX_FRAMES:,}.")
    if not (all(map(math.isfinite, box)) and box[0] <= box[2] and box[1] <= box[3]):
        raise InputError(f"{place}: the box with corners {list(box)} has no valid size.")
