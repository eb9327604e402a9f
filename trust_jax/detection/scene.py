"""The record that a step hands from layer to layer, and the edits that layers share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from trust_jax.detection import boxes
from trust_jax.detection.frames import Clock
from trust_jax.detection.health import Health
from trust_jax.filters.arrays import TINY
from trust_jax.filters.assignment import UNMATCHED, invert, take
from trust_jax.filters.fusion import scale_odds
from trust_jax.filters.grouping import group_greedily
from trust_jax.settings import Settings, choice, number, size
from trust_jax.types import Detections, FrameOutputs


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
    ids: Int[Array, " tracks"]


class Scene(NamedTuple):
    """One frame, part of the way through a step.

    Attributes:
        frame: The detector's raw outputs, with bad rows zeroed and the first frame's embeddings.
        detections: The answer so far.
        candidates: The queries that survived NMS, best first and then UNMATCHED.
        duplicates: The queries that NMS suppressed.
        seeds: Left by the cache for the tracks.
        matches: Left by the tracks for the layers that keep something per track.
        track_boxes: Left likewise: where the motion filter has each track.
    """

    settings: SceneSettings
    frame: FrameOutputs
    clock: Clock
    health: Health
    detections: Detections
    candidates: Int[Array, " candidates"]
    duplicates: Bool[Array, " queries"]
    seeds: Seeds | None = None
    matches: Matches | None = None
    track_boxes: Float[Array, "tracks 4"] | None = None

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
        scene = cls(settings, frame, clock, health, raw, candidates, jnp.zeros_like(raw.valid))
        return scene.with_probs(frame.class_probs)

    @property
    def matched_queries(self) -> Int[Array, " tracks"]:
        """The query that each track slot took in this frame, or UNMATCHED."""
        assert self.matches is not None
        return take(self.candidates, self.matches.candidate, UNMATCHED)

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
        left_over = groups.group_of == UNMATCHED
        kept = left_over | (invert(groups.leaders, len(left_over)) != UNMATCHED)
        overflow = jnp.any(left_over & (found.scores >= settings.confident_score))
        return self._replace(
            candidates=groups.leaders,
            duplicates=~kept,
            health=self.health._replace(candidates_full=self.health.candidates_full + overflow),
        )

    def with_coasting(
        self, scores: Float[Array, " tracks"], probs: Float[Array, "tracks classes"]
    ) -> "Scene":
        """Adds a row per track slot, at its predicted box. A score of 0 leaves the row empty."""
        assert self.matches is not None and self.track_boxes is not None
        visible = boxes.clip(self.track_boxes, self.frame.image_size)
        valid = (self.matches.ids != UNMATCHED) & (scores > 0) & (boxes.area(visible) > 0)
        coasting = Detections(
            boxes=visible,
            scores=scores,
            labels=jnp.argmax(probs, axis=-1),
            class_probs=probs,
            track_ids=jnp.where(valid, self.matches.ids, UNMATCHED),
            source_query=jnp.full(len(scores), UNMATCHED),
            valid=valid,
        )
        rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), self.detections, coasting)
        return self._replace(detections=rows)

    def answer(self) -> Detections:
        """Returns the final detections, in which duplicates have lost score."""
        found = self.detections
        duplicates = jnp.pad(self.duplicates, (0, len(found.scores) - len(self.duplicates)))
        scores = found.scores * jnp.where(duplicates, self.settings.duplicate_weight, 1)
        valid = found.valid & (scores > 0) & (scores >= self.settings.min_score)
        return found._replace(scores=jnp.where(valid, scores, 0), valid=valid)

    def _scores(self, probs: Float[Array, "queries classes"]) -> Float[Array, " queries"]:
        if self.settings.scoring == "paper":
            return jnp.where(self.frame.scores > 0, probs.max(axis=-1), 0)
        change = probs.max(axis=-1) / jnp.maximum(self.frame.class_probs.max(axis=-1), TINY)
        return scale_odds(self.frame.scores, change)
