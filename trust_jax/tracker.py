"""`Tracker`: a method and its state behind one call, for a loop that is built on supervision."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from trust_jax.data.images import check_image
from trust_jax.data.score_scale import SCALES
from trust_jax.detection.chain import settings_class
from trust_jax.detection.frames import UNKNOWN_SIDE
from trust_jax.detection.given import OTHER, Classes, ClassTable, read_boxes, rows_for
from trust_jax.detection.methods import DEFAULT_METHOD, METHODS, make_adapter
from trust_jax.detection.replies import Answer, Replies
from trust_jax.detection.score_scale import with_stream_scale
from trust_jax.devices import on_host
from trust_jax.errors import InputError, unknown_name
from trust_jax.filters.assignment import UNMATCHED
from trust_jax.pixels.motion import MotionMeter
from trust_jax.types import (
    MODERATE,
    Adapter,
    DetectorSpec,
    FrameOutputs,
    Image,
    PixelMotion,
    ScoreScale,
)

if TYPE_CHECKING:
    import supervision

_CAPACITIES = 32, 100, 400, 1600
_FULL = 0.8  # The share of its slots from which the default method turns weak boxes away.


class Tracker:
    """Tracks and adapts any detector's boxes. It stands in for a tracker such as ByteTrack.

    Args:
        classes: The detector's class names in the order of its ids, or a dictionary from ids to
            names. With a list, boxes that have `data["class_name"]` go by that.
        method: The name of a method with tracks.
        threshold: The score from which a box has an id. By default it follows the scores.
        score_scale: "moderate", "graded", "saturating" or a `ScoreScale`, in place of the one
            that the scores so far suggest.
        fps: Frames a second, for calls without a `time`.
        **settings: The method's. Unless `max_tracks` is one, the capacity grows with the crowd.

    Attributes:
        adapter: The method, at its present capacity.
    """

    adapter: Adapter

    def __init__(
        self,
        classes: Classes,
        *,
        method: str = DEFAULT_METHOD,
        threshold: float | None = None,
        score_scale: str | ScoreScale | None = None,
        fps: float = 30.0,
        **settings: Any,
    ) -> None:
        if isinstance(score_scale, str) and score_scale not in SCALES:
            raise unknown_name("score_scale", score_scale, SCALES)
        if not (_is_finite(fps) and fps > 0):
            raise InputError(f"fps must be a number above 0, not {fps!r}.")
        if not (threshold is None or (_is_finite(threshold) and 0 <= threshold <= 1)):
            raise InputError(f"threshold must be a number from 0 to 1, not {threshold!r}.")
        self._table, self._follows_scores = ClassTable(classes), score_scale is None
        scale: Any = SCALES[score_scale] if isinstance(score_scale, str) else score_scale
        self._spec = DetectorSpec(self._table.names, rows_for(0), 0, scale or MODERATE)

        make_adapter(method, **settings)  # It checks both.
        if not METHODS[method].has_tracks:
            raise InputError(f"A Tracker needs a method with tracks, and {method} has none.")
        if threshold is not None and "id_score" in settings_class(METHODS[method].layers).fields():
            settings.setdefault("id_score", max(threshold, 1e-6))
        self._method, self._settings, self._fps = method, settings, fps
        self._threshold = math.nan if threshold is None else threshold
        self.reset()

    @on_host()
    def reset(self) -> None:
        """Forgets every track, for the start of another video."""
        self._time, self._size = 0.0, (UNKNOWN_SIDE, UNKNOWN_SIDE)
        self._rows, self._live, self._confident = 0, 0, self._spec.score_scale.confident
        self._replies = Replies(self._table)
        self._meter: MotionMeter | None = None
        self.state = self._start(self._settings.get("max_tracks", _CAPACITIES[0]))

    @property
    def state(self) -> Any:
        """The method's state, as `adapter.step` and `save_state` take it."""
        return self._layout.unpack(jax.device_get(self._packed))

    @state.setter
    @on_host()
    def state(self, state: Any) -> None:
        self._layout = _Layout.of(state)
        self._packed = jax.device_put(self._layout.pack(jax.device_get(state), np))
        self._step = _packed_step(self.adapter.step, self._layout, self._spec.num_classes)

    @on_host()
    def update(
        self,
        detections: "supervision.Detections",
        image: Image | None = None,
        time: float | None = None,
        *,
        frame: Image | None = None,
        timestamp: float | None = None,
    ) -> "supervision.Detections":
        """Takes one frame's boxes, even if there are none.

        Args:
            detections: The detector's, weak ones included.
            image: The frame, in RGB, BGR or grey, so that tracks follow its pixels. Without it,
                nothing is assumed of its size.
            time: Seconds. By default, one frame after the last.
            frame, timestamp: The names that the `trackers` package has for `image` and `time`.

        Returns:
            The given boxes in their order, each with its track's box, confidence and class, and
            then those of tracks that coast through a miss. `tracker_id` is -1 for a box that is
            not believed, and `data["source_query"]` is -1 for one that coasts.
        """
        if not hasattr(detections, "tracker_id"):
            raise InputError(
                f"update takes supervision.Detections, not {type(detections).__name__}."
            )
        given = read_boxes(detections, self._table, needs_classes=False)
        time = next(each for each in (time, timestamp, self._time) if each is not None)
        if not _is_finite(time):
            raise InputError(f"time must be a number of seconds, not {time!r}.")
        motion = self._look_at(frame if image is None else image)
        count, scores = len(given.scores), given.scores * (given.labels != OTHER)
        self._make_room(scores)

        self._rows = max(self._rows, rows_for(max(count, self._capacity)))
        inputs = np.zeros((self._rows + 1, 6), np.float32)
        inputs[:count, :4], inputs[:count, 4], inputs[:count, 5] = given.boxes, scores, given.labels
        inputs[-1, :4] = *self._size, self._threshold, time
        inputs[-1, 4] = float(time) - float(inputs[-1, 3])
        self._packed, outputs = self._step(self._packed, inputs, motion)
        self._time = float(time) + 1 / self._fps

        whole = np.asarray(outputs)
        real = whole.view(np.float32)
        self._live, self._confident = whole[-1, 0], real[-1, 1]
        missed = self._rows + np.flatnonzero(whole[self._rows : -1, 6] != UNMATCHED)
        rows = np.concatenate([np.arange(count), missed])
        answer = Answer(real[rows, :4], real[rows, 4], *whole[rows, 5:].T)
        return self._replies.to(detections, given, answer)

    def _look_at(self, image: Any) -> PixelMotion | None:
        """Notes the image's size, and measures its motion since the frame before."""
        if image is None:
            if self._meter is None:
                return None
            self._meter = MotionMeter()  # Or the next image would show two frames' motion.
            return PixelMotion.unknown()  # Unlike None, it takes the step that is compiled.
        image = np.asarray(image)
        if image.ndim == 2 or image.shape[2:] in ((1,), (4,)):  # Grey, or with an alpha channel.
            image = np.atleast_3d(image)[..., [0, 1, 2] if image.shape[2:] == (4,) else [0, 0, 0]]
        check_image(image)
        self._size = image.shape[1], image.shape[0]
        if not METHODS[self._method].follows_pixels:
            return None
        self._meter = self._meter or MotionMeter()
        return self._meter(image)

    def _start(self, capacity: int) -> Any:
        sizes = {"max_tracks": capacity, "max_candidates": capacity}
        settings = self._settings if "max_tracks" in self._settings else sizes | self._settings
        adapter = make_adapter(self._method, **settings)
        self.adapter = with_stream_scale(adapter) if self._follows_scores else adapter
        self._capacity = capacity
        return self.adapter.init(self._spec)

    def _make_room(self, scores: Float[np.ndarray, " boxes"]) -> None:
        """Grows the capacity: to the usual one for any boxes, and past it for confident ones."""
        needed = max(len(scores), self._live)
        if needed <= _FULL * self._capacity or "max_tracks" in self._settings:
            return
        usual = min(needed, int(_FULL * _CAPACITIES[1]))
        needed = max(usual, int(np.sum(scores >= self._confident)))
        capacity = next((x for x in _CAPACITIES if needed <= _FULL * x), _CAPACITIES[-1])
        if capacity > self._capacity:
            old = jax.tree.leaves(self.state)
            new, structure = jax.tree.flatten(jax.tree.map(np.array, self._start(capacity)))
            for small, large in zip(old, new, strict=True):
                large[tuple(map(slice, small.shape))] = small
            self.state = jax.tree.unflatten(structure, new)


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


class _Layout(NamedTuple):
    """How a state lies in one flat array for each dtype.

    A call of a jitted function pays for each array that it takes or gives, and a state has dozens.
    """

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], str], ...]

    @classmethod
    def of(cls, state: Any) -> _Layout:
        leaves, structure = jax.tree.flatten(state)
        return cls(structure, tuple((leaf.shape, leaf.dtype.name) for leaf in leaves))

    def pack(self, state: Any, numpy: Any = jnp) -> dict[str, Array]:
        groups: dict[str, list[Array]] = {}
        for leaf in jax.tree.leaves(state):
            groups.setdefault(leaf.dtype.name, []).append(leaf.ravel())
        return {dtype: numpy.concatenate(group) for dtype, group in groups.items()}

    def unpack(self, packed: dict[str, Any]) -> Any:
        ends, leaves = dict.fromkeys(packed, 0), []
        for shape, dtype in self.leaves:
            start, ends[dtype] = ends[dtype], ends[dtype] + math.prod(shape)
            leaves.append(packed[dtype][start : ends[dtype]].reshape(shape))
        return self.structure.unflatten(leaves)


@functools.cache
def _packed_step(own_step: Callable[..., Any], layout: _Layout, classes: int) -> Callable[..., Any]:
    """Returns the step from a packed state and one array of inputs, to the same of outputs.

    A row of inputs is a box, score and label. The last has the image's size, the threshold or NaN,
    and the time in two parts. A row of outputs is that of an `Answer`, with floats as their bits.
    The last has the number of live tracks and the confident score.
    """

    @jax.jit
    def step(
        packed: dict[str, Array], inputs: Float[Array, "queries+1 6"], motion: PixelMotion | None
    ) -> tuple[dict[str, Array], Int[Array, "rows+1 8"]]:
        given, (width, height, threshold, time, remainder, _) = inputs[:-1], inputs[-1]
        frame = FrameOutputs(
            boxes=given[:, :4],
            scores=given[:, 4],
            class_probs=jax.nn.one_hot(given[:, 5].astype(jnp.int32), classes),
            features=jnp.zeros((len(given), 0)),
            class_embeddings=jnp.zeros((classes, 0)),
            image_size=jnp.stack([width, height]),
            time=time,
            observed=jnp.array(True),
            time_remainder=remainder,
            motion=motion,
        )
        state, found = own_step(layout.unpack(packed), frame)

        confident = found.trace.settings["confident_score"]
        is_shown = found.scores >= jnp.where(jnp.isnan(threshold), confident, threshold)
        given = jnp.pad(given, ((0, len(found.scores) - len(given)), (0, 0)))
        boxes = jnp.where(found.valid[:, None], found.boxes, given[:, :4])
        labels = jnp.where(found.valid, found.labels, given[:, 5].astype(jnp.int32))
        ids = jnp.where(found.valid, found.track_ids, UNMATCHED)
        bits = jnp.column_stack([boxes, found.scores]).astype(jnp.float32).view(jnp.int32)
        rows = jnp.column_stack([bits, labels, ids, is_shown])
        last = jnp.stack([jnp.sum(found.trace.keys != UNMATCHED), confident.view(jnp.int32)])
        return layout.pack(state), jnp.vstack([rows, jnp.pad(last, (0, 6))]).astype(jnp.int32)

    return step
