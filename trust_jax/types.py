"""What the parts hand to each other."""

import dataclasses
import enum
import numbers
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8
from numpy.typing import ArrayLike

from trust_jax.errors import InputError

Image = UInt8[np.ndarray, "height width 3"]
"""An upright RGB image."""
Images = Iterator[tuple[float, Image]]
"""A video's images, each after its time in seconds."""

Location = str | os.PathLike[str]
"""A path, or the name of a stream or a model."""

NOMINAL_INTERVAL = 0.1
"""Seconds between frames until timestamps say otherwise: the paper's 10 frames a second."""


@dataclasses.dataclass(frozen=True)
class ScoreScale:
    """How to read a detector's scores. Every default threshold comes from here.

    Attributes:
        weak: Boxes from this score up may continue a track.
        confident: Boxes from this score up are believed: they start tracks and are shown.
        ceiling: What the detector gives a plain, unoccluded object.
        duplicate_weight: The share of its score that a box keeps when NMS suppresses it.
    """

    weak: float
    confident: float
    ceiling: float
    duplicate_weight: float


SATURATING = ScoreScale(weak=0.3, confident=0.7, ceiling=1.0, duplicate_weight=1.0)
"""Softmax detectors such as DETR and Faster R-CNN: true boxes crowd near 1, with few duplicates."""

GRADED = ScoreScale(weak=0.2, confident=0.4, ceiling=0.9, duplicate_weight=0.0)
"""Detectors such as YOLO, whose scores also rate the box: true boxes spread from 0.4 to 0.9."""

MODERATE = ScoreScale(weak=0.15, confident=0.3, ceiling=0.7, duplicate_weight=0.0)
"""Focal-loss detectors such as Grounding DINO: true boxes score 0.3-0.7, among near-duplicates."""


@dataclasses.dataclass(frozen=True)
class DetectorSpec:
    """What a method must know of a detector before it sees a frame.

    Attributes:
        class_names: The requested classes, spelled as the user typed them. A list will do.
        num_queries: Rows in each `FrameOutputs`.
        feature_dim: Width of the query features; 0 when the detector gives none.
        score_scale: How to read the scores.
    """

    class_names: tuple[str, ...]
    num_queries: int
    feature_dim: int
    score_scale: ScoreScale

    def __post_init__(self) -> None:
        given = self.class_names
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping | Set)
        if not (names := tuple(given) if is_list else ()):
            raise InputError(
                f"class_names must be a list such as ['car'], not {reprlib.repr(given)}."
            )
        object.__setattr__(self, "class_names", names)  # `jit` hashes the spec.
        for name, least in (("num_queries", 1), ("feature_dim", 0)):
            count = getattr(self, name)
            if not isinstance(count, numbers.Integral) or count < least:
                raise InputError(f"{name} must be a whole number from {least} up, not {count!r}.")
        if not isinstance(self.score_scale, ScoreScale):
            raise InputError(
                "score_scale must be trust_jax.SATURATING, trust_jax.MODERATE or a ScoreScale, "
                f"not {self.score_scale!r}."
            )

    @property
    def num_classes(self) -> int:
        return len(self.class_names)


class Origin(NamedTuple):
    """How a detector was run.

    Attributes:
        detector: The model's id or folder; empty when unknown.
        size: The short side asked for; 0 for the model's own.
        dtype: The network's number type.
        edits: What was done to the frames, such as "drift=fog max_frames=50"; empty for nothing.
        exposure: Whether the exposure stage ran.
        tile_size: The side of the tiles that the detector also saw; 0 for none.
        revision: The commit or the digest of the model's checkpoint; empty when unknown.
        views: Whether successive passes saw different views of the video.
    """

    detector: str = ""
    size: int = 0
    dtype: str = "float32"
    edits: str = ""
    exposure: bool = False
    tile_size: int = 0
    revision: str = ""
    views: bool = False


MOTION_GRID = (48, 64)
"""The rows and columns of the cells into which `PixelMotion` divides an image of any size."""


class PixelMotion(NamedTuple):
    """How the pixels moved from the image before to this one, as a `MotionMeter` measures it.

    Attributes:
        flow: How far each cell of the earlier image moved, in image widths and heights.
        mismatch: How badly that explains the cell: from 0 for perfectly, to 1 for not at all.
        textured: Whether there is any detail near the cell. Without, its flow says nothing.
        colour: The mean RGB of each cell of the later image.
        cut: Whether the two images show different scenes.
    """

    flow: Float[Array, "48 64 2"]
    mismatch: Float[Array, "48 64"]
    textured: Bool[Array, "48 64"]
    colour: UInt8[Array, "48 64 3"]
    cut: Bool[Array, ""]

    @classmethod
    def unknown(cls) -> PixelMotion:
        """Says nothing, as for a video's first image."""
        flow, mismatch = np.zeros((*MOTION_GRID, 2), np.float16), np.ones(MOTION_GRID, np.float16)
        blank = np.zeros(MOTION_GRID, bool), np.zeros((*MOTION_GRID, 3), np.uint8)
        return cls._make((flow, mismatch, *blank, np.False_))


class View(enum.IntFlag):
    """How an image was changed before the detector saw it. The traits combine with `|`."""

    PLAIN = 0
    MIRRORED = 1
    MAGNIFIED = 2
    CONTRAST = 4


class FrameOutputs(NamedTuple):
    """A detector's raw answer for one frame: one row per query, in the network's order.

    Attributes:
        boxes: x0, y0, x1, y1 in pixels of the given image.
        scores: The detector's confidence in its best requested class; 0 marks padding.
        class_probs: Softmax over the requested classes (the paper's p^vlm).
        features: Input of the classification head; zero columns wide when there is none.
        class_embeddings: One direction per class in feature space; zeros when there are none.
        image_size: Width and height.
        time: Seconds; NaN when unknown.
        observed: False when the detector skipped the frame, so that it counts as no miss.
        time_remainder: What float32 rounded off `time`, as `split_time` gives it. Without it,
            frames cannot be told apart after a few days.
        motion: Since the frame before, if the images are at hand.
        view: The `View` that the detector saw, if not always the plain image. The boxes are the
            plain image's all the same.
    """

    boxes: Float[Array, "queries 4"]
    scores: Float[Array, " queries"]
    class_probs: Float[Array, "queries classes"]
    features: Float[Array, "queries dim"]
    class_embeddings: Float[Array, "classes dim"]
    image_size: Float[Array, " 2"]
    time: Float[Array, ""]
    observed: Bool[Array, ""]
    time_remainder: Float[Array, ""] | None = None
    motion: PixelMotion | None = None
    view: Int[Array, ""] | None = None

    @property
    def mirrored(self) -> Bool[Array, ""] | None:
        return None if self.view is None else self.view % 2 == View.MIRRORED


def split_time(seconds: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns `FrameOutputs.time` and `time_remainder`: two float32 whose sum is `seconds`."""
    exact = np.asarray(np.nan if seconds is None else seconds, np.float64)
    time = exact.astype(np.float32)
    remainder = np.subtract(exact, time, out=np.zeros_like(exact), where=np.isfinite(time))
    return time, remainder.astype(np.float32)


class Trace(NamedTuple):
    """What each track slot was given, before any filtering: the input of offline smoothing.

    Attributes:
        keys: Tells the slot's track from all others, also while it has no id; -1 when free.
        queries: The query that the track took, or -1.
        boxes: That query's box.
        scores: Its score, or 0.
        class_probs: Its class probabilities.
        camera_zoom: The logarithm of the factor by which the view or the image grew.
        camera_shift: The camera's motion after that, beyond what the tracks predicted, in pixels.
        cut: Whether the frame seems to start a new shot.
        image_size: Width and height.
        interval: Seconds since the frame before.
        observed: Whether the detector saw the frame.
        settings: Those of the method's that smoothing reads.
        motion: The frame's, if the method follows the pixels.
        mirrored: Whether the detector saw the image mirrored, if the frame says.
    """

    keys: Int[Array, "*frames tracks"]
    queries: Int[Array, "*frames tracks"]
    boxes: Float[Array, "*frames tracks 4"]
    scores: Float[Array, "*frames tracks"]
    class_probs: Float[Array, "*frames tracks classes"]
    camera_zoom: Float[Array, "*frames 2"]
    camera_shift: Float[Array, "*frames 2"]
    cut: Bool[Array, " *frames"]
    image_size: Float[Array, "*frames 2"]
    interval: Float[Array, " *frames"]
    observed: Bool[Array, " *frames"]
    settings: dict[str, Float[Array, " *frames"]]
    motion: PixelMotion | None = None
    mirrored: Bool[Array, " *frames"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Detections:
    """A method's answer for one frame, or for many along leading axes.

    Row q belongs to query q. Methods with tracks add a row per track slot after those.
    With a leading time axis, it is a sequence of frames: `detections[t]`, `detections[10:20]`,
    `len` and `for` all work. It is an immutable pytree.

    Attributes:
        boxes: x0, y0, x1, y1 in pixels.
        scores: On the detector's scale.
        labels: Indices into `DetectorSpec.class_names`.
        class_probs: The adapted distribution over classes.
        track_ids: -1 for a box without a track.
        source_query: The query behind the box; -1 while a track coasts.
        valid: Which rows hold a box.
        trace: For `smooth`; None from a method without tracks.
    """

    boxes: Float[Array, "*frames rows 4"]
    scores: Float[Array, "*frames rows"]
    labels: Int[Array, "*frames rows"]
    class_probs: Float[Array, "*frames rows classes"]
    track_ids: Int[Array, "*frames rows"]
    source_query: Int[Array, "*frames rows"]
    valid: Bool[Array, "*frames rows"]
    trace: Trace | None = None

    def _replace(self, **changes: Any) -> Self:
        """Returns a copy with other values in some fields, as a named tuple does."""
        return dataclasses.replace(self, **changes)

    def __len__(self) -> int:
        if np.ndim(self.valid) < 2:
            raise TypeError("These detections are one frame's. Index a field, as in boxes[valid].")
        return len(self.valid)

    def __getitem__(self, frames: Any) -> Self:
        count = len(self)
        if isinstance(frames, numbers.Integral) and not -count <= int(frames) < count:
            raise IndexError(f"There is no frame {frames} among {count}.")  # JAX would clamp it.
        return jax.tree.map(lambda field: field[frames], self)

    def __iter__(self) -> Iterator[Self]:
        return (self[frame] for frame in range(len(self)))

    def __bool__(self) -> bool:
        return np.ndim(self.valid) < 2 or len(self) > 0


class Adapter(NamedTuple):
    """A detection method: a pair of pure functions, which fit `jit`, `lax.scan` and `vmap`.

    Attributes:
        init: `(spec) -> state`. Call it once for each video.
        step: `(state, frame_outputs) -> (state, detections)`.
    """

    init: Callable[[DetectorSpec], Any]
    step: Callable[[Any, FrameOutputs], tuple[Any, Detections]]
