"""One video's ground truth, as columns."""

import dataclasses
import enum
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from trust_jax.data.class_names import plain_name
from trust_jax.data.labels import file_names
from trust_jax.errors import InputError

MAX_FRAMES = 10_000_000
"""Frame numbers stay below this: nearly four days at 30 frames a second."""

FRACTIONS = (1.0, 1.0)
"""The image size of labels whose boxes are fractions of the image."""

Box = tuple[float, float, float, float]


class Role(enum.IntEnum):
    """What a labelled box asks of a detector."""

    OBJECT = 0
    """It must be found."""
    REGION = 1
    """A crowd or an unlabelled area: boxes inside it are neither right nor wrong."""
    DISTRACTOR = 2
    """A look-alike, such as a reflection: a box that matches it is neither right nor wrong."""
    UNSCORED = 3
    """MOTChallenge's confidence 0: it need not be found, but a box on it is still false."""


class Numbering(enum.Enum):
    """What the frame numbers of some labels rest on."""

    FROM_0 = enum.auto()
    """The file or its format says so."""
    FROM_0_OR_1 = enum.auto()
    """The file numbers its frames 1, 2, ..., and the format leaves the start open."""
    FILE_NAMES = enum.auto()
    """The file has no frame numbers, so these only put the images' names in order."""
    CHOSEN = enum.auto()
    """The user gave the first frame."""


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
    box: Box
    track: Hashable | None = None
    role: Role = Role.OBJECT


class AnnotatedImage(NamedTuple):
    """A labelled image that is known only by its file's name. A size of 0 is unknown."""

    file: str
    size: tuple[float, float]
    annotations: list[Annotation]


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """The labelled boxes of one video, ordered by frame.

    Attributes:
        class_names: The classes that were labelled. No others can be scored.
        frames: The frames that were labelled, ascending, including those found empty.
        tags: For each of `frames`, its "number" as first read and, where the format has them,
            "file", "timeofday", "weather", "shift_type", "shift_length", Scalabel's "name" and
            COCO's "image_id" in JSON.
        sizes: The width and height of the image on which each of `frames` was labelled, or 0.
        frame: Each box's frame.
        box: x0, y0, x1, y1 in pixels.
        label: Indices into `class_names`.
        track_id: -1 for a box without an identity.
        role: Values of `Role`.
        class_ids: COCO's id for each of `class_names`; empty for other formats.
        numbering: How far `frames` can be taken for the video's own.
        fps: The rate at which `frames` count, or 0 when unknown.
        is_stretched: Whether the images are known to be whole frames, resized in any proportion.
        covers_video: Whether frames after the last box count as labelled.
        min_height: A box this tall or less that matches no label is neither right nor wrong.
    """

    class_names: tuple[str, ...]
    frames: Int[np.ndarray, " frames"]
    tags: Mapping[str, Shaped[np.ndarray, " frames"]]
    sizes: Float[np.ndarray, "frames 2"]
    frame: Int[np.ndarray, " boxes"]
    box: Float[np.ndarray, "boxes 4"]
    label: Int[np.ndarray, " boxes"]
    track_id: Int[np.ndarray, " boxes"]
    role: Int[np.ndarray, " boxes"]
    class_ids: tuple[int | str, ...] = ()
    numbering: Numbering = Numbering.FROM_0
    fps: float = 0
    is_stretched: bool = False
    covers_video: bool = False
    min_height: float = -math.inf

    @classmethod
    def from_annotations(
        cls,
        class_names: Sequence[str],
        annotations: Iterable[Annotation],
        frames: Mapping[int, Mapping[str, str]] | range | None = None,
        sizes: ArrayLike = 0,
        **facts: Any,
    ) -> Self:
        """Checks and tabulates a reader's boxes.

        Args:
            class_names: The declared classes, to which those of the annotations are added.
                Spellings of one are merged.
            annotations: In any order.
            frames: The labelled frames, or each one's tags. By default, all up to the last box.
            sizes: One width and height for all frames, or one for each in ascending order.
            facts: The attributes from `class_ids` on, where the format knows them.
        """
        annotations = sorted(annotations, key=lambda annotation: annotation.frame)
        found = sorted({a.class_name for a in annotations if a.class_name is not None})
        class_names = list(dict.fromkeys([*class_names, *found]))
        spellings = {plain_name(name): name.strip() for name in reversed(class_names)}
        order = {key: i for i, key in enumerate(dict.fromkeys(map(plain_name, class_names)))}
        class_index = {name: order[plain_name(name)] for name in class_names}
        track_index: dict[Hashable, int] = {}
        integers, boxes = [], []
        for place, frame, name, box, track, role in annotations:
            frame_range(frame, frame + 1, place)
            if not (all(map(math.isfinite, box)) and box[0] <= box[2] and box[1] <= box[3]):
                raise InputError(f"{place}: the box with corners {list(box)} has no valid size.")
            if frames is not None and frame not in frames:
                raise InputError(f"{place}: the box lies outside the frames that are declared.")
            track_id = -1 if track is None else track_index.setdefault(track, len(track_index))
            for label in range(len(spellings)) if name is None else [class_index[name]]:
                integers.append((frame, label, track_id, role))
                boxes.append(box)
        box_frames, labels, track_ids, roles = np.array(integers, np.int64).reshape(-1, 4).T

        frames = range(box_frames.max(initial=-1) + 1) if frames is None else frames
        numbers = np.sort(np.fromiter(frames, np.int64))
        tags = {"number": numbers}
        if isinstance(frames, Mapping):
            keys = sorted({key for frame_tags in frames.values() for key in frame_tags})
            in_order = [frames[number] for number in numbers.tolist()]
            tags |= {key: np.array([each.get(key, "") for each in in_order]) for key in keys}
        box_corners, unknown = np.array(boxes, float).reshape(-1, 4), np.zeros((len(numbers), 2))
        columns = box_frames, box_corners, labels, track_ids, roles
        names = tuple(spellings[key] for key in order)
        return cls(names, numbers, tags, unknown, *columns, **facts).with_size(sizes)

    @classmethod
    def from_images(cls, class_names: Sequence[str], images: Sequence[AnnotatedImage]) -> Self:
        """Tabulates images that have names but no frame numbers."""
        ranks = file_names.ranks([image.file for image in images])
        ranked = dict(sorted(zip(ranks, images, strict=True)))
        boxes = [a._replace(frame=n) for n, image in ranked.items() for a in image.annotations]
        tags = {frame: {"file": image.file} for frame, image in ranked.items()}
        sizes = [image.size for image in ranked.values()] or 0
        return cls.from_annotations(class_names, boxes, tags, sizes, numbering=Numbering.FILE_NAMES)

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

    def with_size(self, sizes: ArrayLike) -> Self:
        """Returns the labels with one width and height for their images, or one for each."""
        sizes = np.broadcast_to(np.asarray(sizes, float), self.sizes.shape)
        return dataclasses.replace(self, sizes=np.where(np.isfinite(sizes) & (sizes > 0), sizes, 0))

    def resized(self, sizes: Float[np.ndarray, "frames 2"]) -> Self:
        """Returns the labels of their images stretched to `sizes`."""
        scale = np.tile(sizes / self.sizes, 2)[np.searchsorted(self.frames, self.frame)]
        return dataclasses.replace(self, sizes=sizes, box=self.box * scale)

    @property
    def names(self) -> list[str]:
        """What the labels call each of `frames`: its file or else its COCO id, if either."""
        return self.tags.get("file", self.tags.get("image_id", np.empty(0))).tolist()

    def starting_at(self, first_frame: int) -> Self:
        """Returns the labels of a video that begins at their frame `first_frame`."""
        numbers = self.frames
        if self.numbering is Numbering.FILE_NAMES:
            counters = file_names.numbers_in(self.names)
            numbers = np.array(counters) if counters and max(counters) < MAX_FRAMES else numbers
        shifted = self.renumbered(numbers - first_frame)
        return dataclasses.replace(shifted, numbering=Numbering.CHOSEN)

    def matching_files(self, files: Sequence[str]) -> Self:
        """Returns the labels of a video made of these images, if they name any of them."""
        numbers = np.array(file_names.positions(self.names, files), int)
        return self.renumbered(numbers) if "file" in self.tags and (numbers >= 0).any() else self

    def renumbered(self, numbers: Int[np.ndarray, " frames"]) -> Self:
        """Gives each of `frames` a new number, and leaves out those that become negative."""
        values, counts = np.unique(numbers[numbers >= 0], return_counts=True)
        for value in values[counts > 1]:
            first, second, *_ = (self.names[place] for place in np.flatnonzero(numbers == value))
            raise InputError(
                f"The labelled images {first!r} and {second!r} are the same frame. Give the labels "
                "of one video, without augmented copies."
            )
        frame = numbers[np.searchsorted(self.frames, self.frame)]
        return dataclasses.replace(self, frames=numbers, frame=frame)._take(
            _ascending(numbers), _ascending(frame)
        )

    def _take(self, frames: np.ndarray, rows: np.ndarray) -> Self:
        tags = {key: values[frames] for key, values in self.tags.items()}
        names = "frame", "box", "label", "track_id", "role"
        columns = {name: getattr(self, name)[rows] for name in names}
        columns |= {"frames": self.frames[frames], "sizes": self.sizes[frames]}
        return dataclasses.replace(self, tags=tags, **columns)


def class_name(value: object, place: str) -> str:
    """Returns a JSON value as a class's name, unless it is null or blank."""
    if value is None or isinstance(value, list | dict) or not str(value).strip():
        raise InputError(f"{place}: a class has no name.")
    return str(value)


def frame_range(first: int, stop: int, place: str) -> range:
    """Returns the frames that a file declares, unless they are past the limit."""
    if first < 0 or stop > MAX_FRAMES:
        raise InputError(f"{place}: the frame number is before the first or over {MAX_FRAMES:,}.")
    return range(first, stop)


def interpolated(start: Annotation, end: Annotation) -> list[Annotation]:
    """Returns a track's boxes from one keyframe up to the next, which is left out."""
    frames = frame_range(start.frame, end.frame, start.place)
    boxes: Any = np.linspace(start.box, end.box, len(frames), endpoint=False).tolist()
    return [start._replace(frame=n, box=tuple(box)) for n, box in zip(frames, boxes, strict=True)]


def corners(left: float, top: float, width: float, height: float) -> Box:
    return left, top, left + width, top + height


def bounds(xs: Sequence[float], ys: Sequence[float]) -> Box:
    """Returns the box around a polygon."""
    return min(xs), min(ys), max(xs), max(ys)


def rotated(box: Box, degrees: float, pivot: tuple[float, float]) -> Box:
    """Returns the upright box around one that is turned clockwise about `pivot`."""
    if not degrees:
        return box
    points = np.array([complex(x, y) for x in box[::2] for y in box[1::2]]) - complex(*pivot)
    turned = points * np.exp(1j * math.radians(degrees)) + complex(*pivot)
    return bounds(turned.real.tolist(), turned.imag.tolist())


def _ascending(numbers: Int[np.ndarray, " n"]) -> Int[np.ndarray, " kept"]:
    order = np.argsort(numbers, kind="stable")
    return order[numbers[order] >= 0]
