"""For each group of trust_plus's constants, a quick way to score many candidates.

A stage does once whatever its constants cannot change. It returns a function from candidates to
their figures, by `surrogate`, on each set of videos.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from experiments.plus.constants import Fit
from experiments.plus.surrogate import Judged, hota
from experiments.plus.trials import BENCHMARKS, Trial
from trust_jax import Layer, run, smooth
from trust_jax.detection.offline import rescoring as offline
from trust_jax.detection.offline import window
from trust_jax.detection.plus import rescoring, scores
from trust_jax.detection.slots import traced_settings
from trust_jax.evaluation.batched import replay_many
from trust_jax.filters.arrays import stack
from trust_jax.runs.results import BoxTable

Sets = Mapping[str, Sequence[Trial]]
Figures = dict[str, np.ndarray]
"""For a benchmark, HOTA and the tracks for each object. For clips, mAP@0.5, F1 and recall."""
Measure = Callable[[Sequence[Fit]], list[Figures]]
_Scorer = Callable[[Sequence[Fit]], list[np.ndarray]]  # One video's counts for each candidate.

_FAINT = 0.002  # A box that scores less under one candidate matters under none.
_FEW_QUERIES, _FEW_TRACKS = 32, 40


def _counts(name: str, video: Trial, judged: Judged, found: np.ndarray, ids: Any) -> np.ndarray:
    if name in BENCHMARKS:
        return judged.tracking(found >= video.threshold, ids)
    return judged.detection(found, video.threshold)


def _pooled(videos: Sequence[np.ndarray]) -> np.ndarray:
    return np.array(hota(videos)) if videos[0].ndim == 2 else np.mean(videos, axis=0)


def _by_video(scorer: Callable[[str, Trial], _Scorer], sets: Sets) -> Measure:
    scorers = {name: [scorer(name, video) for video in videos] for name, videos in sets.items()}

    def measure(fits: Sequence[Fit]) -> list[Figures]:
        counts = {name: [each(fits) for each in own] for name, own in scorers.items()}
        return [
            {name: _pooled([x[k] for x in own]) for name, own in counts.items()}
            for k in range(len(fits))
        ]

    return measure


def tracker(_: Fit, sets: Sets) -> Measure:
    """Every candidate makes other tracks, so the whole step runs, under `vmap` over them."""

    def scorer(name: str, video: Trial) -> _Scorer:
        queries = video.recording.spec.num_queries
        room = (
            {"max_candidates": queries, "max_tracks": _FEW_TRACKS} if queries < _FEW_QUERIES else {}
        )
        least, alignment = video.threshold if name in BENCHMARKS else _FAINT, video.alignment

        def counts(fits: Sequence[Fit]) -> list[np.ndarray]:
            adapters = [fit.adapter(min_score=least, **room) for fit in fits]
            [(_, runs)] = replay_many(adapters, [video.recording], lanes_per_device=1)
            return [
                _counts(name, video, Judged.of(alignment, x), x.score, x.track_id) for x in runs
            ]

        return counts

    return _by_video(scorer, {name: sets[name] for name in (*BENCHMARKS, "Clips")})


class _Rows(NamedTuple):
    """A video's boxes, of which the first ones belong to tracks, with the evidence for those."""

    table: BoxTable
    evidence: Any
    settings: Any


def _rescored(rows_of: Callable[[Trial], _Rows], score: Callable[..., Any], sets: Sets) -> Measure:
    """Scores change no track, so only `score` runs again, under `vmap` over the candidates."""
    score_all = jax.jit(jax.vmap(score, in_axes=(0, None, None)))

    def scorer(name: str, video: Trial) -> _Scorer:
        table, evidence, settings = rows_of(video)
        judged, tracked = Judged.of(video.alignment, table), len(jax.tree.leaves(evidence)[0])
        padding = (0, 2 ** tracked.bit_length() - tracked)  # So that few lengths are compiled.
        evidence = jax.device_put(jax.tree.map(lambda x: np.pad(x, padding), evidence))

        def counts(fits: Sequence[Fit]) -> list[np.ndarray]:
            found = np.tile(table.score, (len(fits), 1))
            padded = score_all(_stacked(tuple(fits)), evidence, settings)
            found[:, :tracked] = np.asarray(padded)[:, :tracked]
            return [_counts(name, video, judged, each, table.track_id) for each in found]

        return counts

    return _by_video(scorer, sets)


_stacked = functools.lru_cache(1)(lambda fits: jax.device_put(stack(fits)))


def _with_untracked(video: Trial, found: Any, *tracked: np.ndarray) -> BoxTable:
    """Adds the boxes that no track took to the columns of the others."""
    is_taken = (found.trace.queries[:, None] == found.source_query[..., None]).any(axis=-1)
    others = found._replace(valid=(found.scores > _FAINT) & (found.source_query >= 0) & ~is_taken)
    rest = BoxTable.from_detections(others, video.recording.spec.class_names)
    columns = rest.frame, rest.box, rest.score, rest.label, rest.track_id
    joined = map(np.concatenate, zip(tracked, columns, strict=True))
    return BoxTable(rest.class_names, rest.num_frames, *joined)


_KEEP_EVIDENCE = Layer(
    "evidence",
    lambda _, found, context: (context[rescoring.Evidence], found),
    lambda spec, settings: rescoring.Evidence(
        *[zeros := np.zeros(settings.max_tracks, np.float32)] * 4,
        rescoring.RunningMean(zeros, zeros),
        *[zeros] * 5,
        zeros > 0,
    ),
    needs=(rescoring.Evidence,),
)


def causal(fit: Fit, sets: Sets) -> Measure:
    adapter = fit.adapter(_KEEP_EVIDENCE)

    def step(state: Any, frame: Any) -> tuple[Any, Any]:
        state, found = adapter.step(state, frame)
        return state, found._replace(trace=(found.trace, state.layers["evidence"]))

    def rows_of(video: Trial) -> _Rows:
        state, found = run(adapter._replace(step=step), video.recording)
        trace, evidence = found.trace
        own = np.where(trace.queries >= 0, trace.queries, np.arange(-trace.keys.shape[1], 0))
        frame, slot = np.nonzero(np.take_along_axis(found.scores, own, 1) > _FAINT / 10)
        fields = (x[frame, own[frame, slot]] for x in (found.boxes, found.scores, found.labels))
        found = found._replace(trace=trace)
        table = _with_untracked(video, found, frame, *fields, trace.keys[frame, slot])
        return _Rows(table, jax.tree.map(lambda x: x[frame, slot], evidence), state.settings)

    def score(candidate: Fit, evidence: rescoring.Evidence, settings: Any) -> Any:
        settings = dataclasses.replace(settings, disagreement_penalty=candidate.causal_penalty)
        return rescoring.score(evidence, settings, candidate.causal)

    return _rescored(rows_of, score, sets)


def decisions(fit: Fit, sets: Sets) -> Measure:
    """Links and smoothing change all that follows, so the whole offline pass runs for each."""

    def scorer(name: str, video: Trial) -> _Scorer:
        followed = jax.device_get(run(fit.adapter(), video.recording)[1])
        alignment = video.alignment

        def counts(candidate: Fit) -> np.ndarray:
            found = video._replace(fit=candidate).smoothed(followed)
            found = found.select(found.score >= video.threshold)
            return _counts(name, video, Judged.of(alignment, found), found.score, found.track_id)

        return lambda fits: list(map(counts, fits))

    return _by_video(scorer, {name: sets[name] for name in BENCHMARKS})


def offline_scores(fit: Fit, sets: Sets) -> Measure:
    def rows_of(video: Trial) -> _Rows:
        state, followed = run(fit.adapter(), video.recording)
        groups, blocks, rescore, rewritten = [], [], offline.rescore, window.rewritten

        def noting_evidence(tracks: Any, trace: Any, *given: Any) -> Any:
            paths, evidence = jax.device_get(rescore(tracks, trace, *given))
            frame, column = window.block_rows(paths, trace)
            groups.append(
                jax.tree.map(
                    lambda x: x[frame, column],
                    (np.indices(paths.scores.shape)[0], paths.scores, tracks.scores, evidence),
                )
            )
            return paths, evidence

        def noting_rows(block: Any, frame: np.ndarray, rows: Any, *given: Any) -> Any:
            if groups:
                frames, *own = _joined(groups)
                raw, score, evidence = jax.tree.map(
                    lambda x: x[np.argsort(frames, kind="stable")], own
                )
                columns = (
                    frame + window.BLOCK * len(blocks),
                    rows.boxes,
                    rows.scores,
                    rows.labels,
                    rows.track_ids,
                )
                groups[:] = [(columns, (evidence, score, rows.scores < raw))]
            blocks.append(groups.pop() if groups else None)
            return rewritten(block, frame, rows, *given)

        with (
            fit.for_smoothing(),
            mock.patch.object(offline, "rescore", noting_evidence),
            mock.patch.object(window, "rewritten", noting_rows),
        ):
            found = smooth(followed)
        rows = _joined([block for block in blocks if block])
        columns, evidence = jax.tree.map(lambda x: x[rows[0][2] > _FAINT / 10], rows)
        return _Rows(
            _with_untracked(video, found, *columns), evidence, traced_settings(state.settings)
        )

    def score(candidate: Fit, rows: Any, settings: dict[str, Any]) -> Any:
        evidence, given, is_duplicate = rows
        found = offline.score(evidence, settings, candidate.offline)
        found *= jax.numpy.where(is_duplicate, settings["duplicate_weight"], 1)
        least = scores.least_score(given, settings["confident_score"], settings["score_ceiling"])
        return jax.numpy.maximum(found, least)

    return _rescored(rows_of, score, sets)


def _joined(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)
