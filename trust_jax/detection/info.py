"""What NMS and the trackers tell the layers after them about one frame."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.filters.assignment import UNMATCHED, take
from trust_jax.types import Detections, Trace


class Candidates(NamedTuple):
    """The boxes that survived non-maximum suppression (NMS). Only they are tracked or learned from.

    Attributes:
        queries: Each candidate's query, best first, and then UNMATCHED.
        groups: For each query, the candidate that it is or that suppressed it, or UNMATCHED.
        overflow: Whether a confident box found no room among the candidates.
    """

    queries: Int[Array, " candidates"]
    groups: Int[Array, " queries"]
    overflow: Bool[Array, ""]

    @property
    def suppressed(self) -> Bool[Array, " queries"]:
        """Which queries are duplicates of a candidate."""
        is_candidate = self.queries[self.groups] == jnp.arange(len(self.groups))
        return (self.groups != UNMATCHED) & ~is_candidate

    def take(self, values: Array) -> Array:
        """Returns the candidates' rows of per-query `values`, with zeros in the empty places."""
        return take(values, self.queries)


class Tracks(NamedTuple):
    """What became of each track slot. From the tracker on, detections end with a row per slot.

    Attributes:
        trace: Each slot's key, and the query and box that it took.
        candidates: The same box's index among the `Candidates`, or UNMATCHED.
        born: Whether the slot's track starts in this frame.
        hits: How many boxes the track has had.
        idle: For how many seconds the detector has missed it.
        boxes: Where the motion filter puts it.
        overflow: Whether a new object found no free slot.
    """

    trace: Trace
    candidates: Int[Array, " tracks"]
    born: Bool[Array, " tracks"]
    hits: Int[Array, " tracks"]
    idle: Float[Array, " tracks"]
    boxes: Float[Array, "tracks 4"]
    overflow: Bool[Array, ""]

    @property
    def seen(self) -> Bool[Array, " tracks"]:
        """Which slots have a box in this frame."""
        return self.candidates != UNMATCHED

    def predicted_rows(
        self,
        scores: Float[Array, " tracks"],
        probs: Float[Array, "tracks classes"],
        ids: Int[Array, " tracks"],
    ) -> Detections:
        """Returns a row per slot, at the motion filter's box. A score of 0 leaves it empty."""
        visible = boxes.clip(self.boxes, self.trace.image_size)
        valid = (self.trace.keys != UNMATCHED) & (scores > 0) & (boxes.area(visible) > 0)
        ids, no_query = jnp.where(valid, ids, UNMATCHED), jnp.full_like(ids, UNMATCHED)
        return Detections(visible, scores, probs.argmax(axis=-1), probs, ids, no_query, valid)


def with_track_rows(detections: Detections, rows: Detections) -> Detections:
    """Returns `detections` with `rows` in place of the track slots' rows."""
    return jax.tree.map(lambda old, new: jnp.concatenate([old[: -len(new)], new]), detections, rows)
