"""Cheap ways to use time: class voting and running-mean scores along tracks, and Seq-NMS."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Int

from experiments.plus.trials import rows_by_frame
from trust_jax.detection.boxes import iou
from trust_jax.runs.results import BoxTable

_LINK_IOU = 0.5


def voted(found: BoxTable) -> BoxTable:
    """Gives each tracked box the class with the highest sum of scores in its track so far."""
    label = found.label.copy()
    for rows in _tracks(found):
        votes = found.score[rows, None] * np.eye(len(found.class_names))[found.label[rows]]
        label[rows] = votes.cumsum(axis=0).argmax(axis=1)
    return dataclasses.replace(found, label=label)


def running_mean(found: BoxTable, window: int) -> BoxTable:
    """Gives each tracked box the mean score of its track's last `window` boxes."""

    def means(scores: np.ndarray) -> np.ndarray:
        sums = np.convolve(scores, np.ones(window))[: len(scores)]
        return sums / np.minimum(np.arange(len(scores)) + 1, window)

    return rescored(found, means)


def rescored(found: BoxTable, rule: Callable[[np.ndarray], np.ndarray | float]) -> BoxTable:
    """Replaces the scores of each track with what `rule` makes of them."""
    score = found.score.copy()
    for rows in _tracks(found):
        score[rows] = rule(found.score[rows])
    return dataclasses.replace(found, score=score)


def seq_nms(found: BoxTable, suppress_iou: float, floor: float) -> BoxTable:
    """Seq-NMS's selection: each sequence becomes a track, for `rescored`.

    It repeatedly takes the chain of overlapping boxes of one class, in consecutive frames, with
    the highest sum of scores, and deletes the boxes of that class that overlap the chain's.
    Boxes under `floor` are left as they are.
    """
    ids, kept = np.full(len(found.score), -1), found.score < floor
    frames = rows_by_frame(found, ~kept)
    table = np.full((len(frames), max(1, *map(len, frames))), -1)
    for cells, rows in zip(table, frames, strict=True):
        cells[: len(rows)] = rows
    box, label = found.box[table], found.label[table]

    def overlap(later: slice, earlier: slice) -> Float[np.ndarray, "frames boxes boxes"]:
        alike = label[later, :, None] == label[earlier, None]
        return alike * iou(box[later, :, None], box[earlier, None])

    links = overlap(slice(1, None), slice(-1)) > _LINK_IOU
    rivals = overlap(slice(None), slice(None)) > suppress_iou
    scores = np.where(table >= 0, found.score[table], -np.inf)
    for number, chain in enumerate(_best_chains(scores, links, rivals)):
        ids[table[chain]], kept[table[chain]] = number, True
    return dataclasses.replace(found, track_id=ids).select(kept)


def _best_chains(
    scores: Float[np.ndarray, "frames boxes"], links: np.ndarray, rivals: np.ndarray
) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the frames and columns of each chain, best first. Used `scores` become -inf."""
    totals = scores.copy()  # Of the best chain that ends at each box.

    def before(frame: int) -> Float[np.ndarray, "boxes boxes"]:
        return np.where(links[frame - 1], totals[frame - 1], 0)

    def refresh(first: int, last: int) -> None:
        """Recomputes frames `first` to `last`, and later ones for as long as they change."""
        for frame in range(first, len(scores)):
            new = scores[frame] + (before(frame).max(axis=1, initial=0) if frame else 0)
            if frame > last and (new == totals[frame]).all():
                return
            totals[frame] = new

    refresh(0, len(scores))
    while np.isfinite(totals.flat[best := totals.argmax()]):
        frame, column = divmod(int(best), scores.shape[1])
        frames, columns = [frame], [column]
        while frame and (options := before(frame)[column]).max() > 0:
            frame, column = frame - 1, int(options.argmax())
            frames.append(frame)
            columns.append(column)
        yield frames, columns
        scores[frames] = np.where(rivals[frames, columns], -np.inf, scores[frames])
        scores[frames, columns] = -np.inf
        refresh(frames[-1], frames[0])


def _tracks(found: BoxTable) -> list[Int[np.ndarray, " rows"]]:
    """Each track's rows, in order of time."""
    rows = np.flatnonzero(found.track_id >= 0)
    rows = rows[np.argsort(found.track_id[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(found.track_id[rows])) + 1) if len(rows) else []
