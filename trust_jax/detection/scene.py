"""The record that a step hands from layer to layer, and the edits that layers share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.frames import Clock
from trust_jax.detection.health import Health
from trust_jax.filters.arrays import TINY
from trust_jax.filters.assignment import UNMATCHED, take
from trust_jax.filters.fusion import scale_odds
from trust_jax.filters.grouping import group_greedily
from trust_jax.settings import Settings, choice, number, size
from trust_jax.types import Detections, FrameOutputs, Trace


class SceneSettings(Settings):
    """What every method has. Those without a default follow the detector's `ScoreScale`."""

    scoring: str = choice("objectness", "paper")
    confident_score: float = number(search=(0.2, 0.95))  # tau_hi, and the default --threshold
    min_score: float = number(0.0)
    nms_iou: float = number(0.7, search=(0.4, 1))
    duplicate_weight: float = number(search=(0, 1))
    max_candidates: int = size(100, within=(1, 4096))


class Seeds(NamedTuple):
    """What a new track would start from, for each candidate (section 4.6)."""

    features: Float[Array, "candidates dim"]
    probs: Float[Array, "candidates classes"]


class Matches(NamedTuple):
    """What became of each track slot in this frame."""

    candidate: Int[Array, " tracks"]  # UNMATCHED for a slot without a box.
    born: Bool[Array, " tracks"]
    hits: Int[Array, " tracks"]
    idle: Float[Array, " tracks"]
    trace: Trace


class Placement(NamedTuple):
    """What the motion filter makes of each track slot."""

    boxes: Float[Array, "tracks 4"]
    agreement: Float[Array, " tracks"] | float = 1  # The overlap of its prediction with its box.
    gone: Bool[Array, " tracks"] | bool = False  # Whether a miss means that the object has left.


class Scene(NamedTuple):
    """One frame, part of the way through a step.

    Attributes:
        frame: The detector's raw outputs, with bad rows zeroed and the first frame's embeddings.
        detections: The answer so far.
        candidates: The queries that survived NMS, best first and then UNMATCHED.
        groups: For each query, the candidate that it is or that suppressed it, or UNMATCHED.
        seeds: Left by the cache for the tracks.
        matches: Left by the tracks for the layers that keep something per track.
        placement: Left likewise.
    """

    settings: SceneSettings
    frame: FrameOutputs
    clock: Clock
    health: Health
    detections: Detections
    candidates: Int[Array, " candidates"]
    groups: Int[Array, " queries"]
    seeds: Seeds | None = None
    matches: Matches | None = None
    placement: Placement | None = None

    @classmethod
    def of(
        cls, settings: SceneSettings, frame: FrameOutputs, clock: Clock, health: Health
    ) -> "Scene":
        """Returns the scene whose answer is the detector's own."""
        queries = jnp.arange(len(frame.scores))
        nobody = jnp.full_like(queries, UNMATCHED)
        raw = Detections(
            frame.boxes, frame.scores, nobody, frame.class_probs, nobody, queries, frame.scores > 0
        )
        candidates = jnp.full(settings.max_candidates, UNMATCHED)
        scene = cls(settings, frame, clock, health, raw, candidates, nobody)
        return scene.with_probs(frame.class_probs)

    @property
    def matched_queries(self) -> Int[Array, " tracks"]:
        """The query that each track slot took in this frame, or UNMATCHED."""
        assert self.matches is not None
        return self.matches.trace.queries

    def of_candidates(self, values: Array) -> Array:
        """Takes the candidates' rows from per-query `values`, with zeros for the empty places."""
        return take(values, self.candidates)

    def confident_candidates(self, threshold: float) -> Bool[Array, " candidates"]:
        """Which candidates reach `threshold` before any fusion, so that none reinforces itself."""
        raw_scores = self.of_candidates(self._scores(self.frame.class_probs))
        return (raw_scores >= threshold) & (self.candidates != UNMATCHED)

    def with_probs(self, probs: Float[Array, "queries classes"]) -> "Scene":
        """Gives the queries new class probabilities, and the labels and scores that follow."""
        detections = self.detections._replace(
            class_probs=probs, labels=jnp.argmax(probs, axis=-1), scores=self._scores(probs)
        )
        return self._replace(detections=detections)

    def with_candidates(self) -> "Scene":
        """Runs class-agnostic NMS. Its survivors become the candidates."""
        settings, found = self.settings, self.detections
        groups = group_greedily(
            found.scores,
            lambda leader, _: boxes.iou(found.boxes[leader], found.boxes) > settings.nms_iou,
            settings.max_candidates,
        )
        left_over = (groups.group_of == UNMATCHED) & (found.scores > 0)
        overflow = jnp.any(left_over & (found.scores >= settings.confident_score))
        return self._replace(
            candidates=groups.leaders,
            groups=groups.group_of,
            health=self.health._replace(candidates_full=self.health.candidates_full + overflow),
        )

    def coasting(
        self,
        scores: Float[Array, " tracks"],
        probs: Float[Array, "tracks classes"],
        ids: Int[Array, " tracks"],
    ) -> Detections:
        """Returns a row per track slot, at its predicted box. A score of 0 leaves it empty."""
        assert self.matches is not None and self.placement is not None
        visible = boxes.clip(self.placement.boxes, self.frame.image_size)
        valid = (self.matches.trace.keys != UNMATCHED) & (scores > 0) & (boxes.area(visible) > 0)
        return Detections(
            boxes=visible,
            scores=scores,
            labels=jnp.argmax(probs, axis=-1),
            class_probs=probs,
            track_ids=jnp.where(valid, ids, UNMATCHED),
            source_query=jnp.full(len(scores), UNMATCHED),
            valid=valid,
        )

    def with_rows(self, rows: Detections) -> "Scene":
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), self.detections, rows)
        return self._replace(detections=joined)

    def answer(self) -> Detections:
        """Returns the final detections, in which duplicates have lost score."""
        found, queries = self.detections, jnp.arange(len(self.groups))
        duplicates = (self.groups != UNMATCHED) & (self.candidates[self.groups] != queries)
        duplicates = jnp.pad(duplicates, (0, len(found.scores) - len(queries)))
        scores = found.scores * jnp.where(duplicates, self.settings.duplicate_weight, 1)
        valid = found.valid & (scores > 0) & (scores >= self.settings.min_score)
        trace = None if self.matches is None else self.matches.trace
        return found._replace(scores=jnp.where(valid, scores, 0), valid=valid, trace=trace)

    def _scores(self, probs: Float[Array, "queries classes"]) -> Float[Array, " queries"]:
        if self.settings.scoring == "paper":
            return jnp.where(self.frame.scores > 0, probs.max(axis=-1), 0)
        change = probs.max(axis=-1) / jnp.maximum(self.frame.class_probs.max(axis=-1), TINY)
        return scale_odds(self.frame.scores, change)
