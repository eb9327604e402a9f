"""What a finished run found: its tracks, how many each class has, and confidence over time."""

import csv
import io
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from jaxtyping import Float

from trust_jax.data.class_names import abridged
from trust_jax.data.growing_array import open_records, read_blocks
from trust_jax.data.storage import atomic_write, read_json_object
from trust_jax.pipeline import results
from trust_jax.pipeline.thresholds import shown, thresholds_of

VERSION = 1

_CURVE_POINTS = 300
_FORMULA_STARTS = ("=", "+", "-", "@")
_TALLY = np.dtype(
    [
        ("track_id", "i4"),
        ("label", "i4"),
        ("first", "i4"),
        ("last", "i4"),
        ("frames", "i4"),
        ("total_score", "f8"),
    ]
)


def write_summary(claim: Callable[[str], Path], folder: Path, run: Mapping[str, Any]) -> None:
    """Summarises a run's files, holding one row for each track and nothing for each frame."""
    from trust_jax.pipeline.summary_plot import plot_summary  # Late: matplotlib is slow to import.

    tracks = _tracks(_shown_boxes(folder, run))
    names = run["classes"]
    times = open_records(folder / results.TIMELINE, results.MOMENT)["time"]
    first, last = times[tracks["first"]], times[tracks["last"]]
    classes = {
        names[label]: {
            "tracks": int(own.sum()),
            "first_time": float(first[own].min()),
            "last_time": float(last[own].max()),
        }
        for label in np.unique(tracks["label"]).tolist()
        for own in [tracks["label"] == label]
    }
    summary = {
        "version": VERSION,
        "frames": run["frames"],
        "tracks": len(tracks),
        "per_class": dict(sorted(classes.items(), key=lambda item: -item[1]["tracks"])),
        "confidence": _confidence(folder, run["frames"]),
    }
    _write_tracks(claim(results.TRACKS), tracks, names, first, last)
    with atomic_write(claim(results.SUMMARY)) as file:
        file.write(orjson.dumps(summary, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    # Among the input's own frames, the plot would be read as one more.
    if os.path.realpath(run["input"]) != os.path.realpath(folder):
        with atomic_write(claim(results.PLOT)) as file:
            plot_summary(summary, run["method"], file)


def describe_tracks(folder: Path) -> list[str]:
    """Returns a line about a finished run's tracks, or none if it has no summary or no tracks."""
    path = folder / results.SUMMARY
    per_class = read_json_object(path).get("per_class", {}) if path.exists() else {}
    counts = [f"{row['tracks']} {' '.join(name.split())}" for name, row in per_class.items()]
    return [f"Tracks: {abridged(counts)}"] if counts else []


def _shown_boxes(folder: Path, run: Mapping[str, Any]) -> Iterator[np.ndarray]:
    thresholds = thresholds_of(run)
    for boxes in results.box_blocks(folder, run["frames"]):
        yield shown(boxes[boxes["track_id"] >= 0], thresholds)


def _tracks(blocks: Iterator[np.ndarray]) -> np.ndarray:
    """Returns a `_TALLY` for each track, under the class that it had most often."""
    parts = [np.empty(0, _TALLY)]
    for boxes in blocks:
        rows = np.ones(len(boxes), _TALLY)
        rows["track_id"], rows["label"] = boxes["track_id"], boxes["label"]
        rows["first"] = rows["last"] = boxes["frame"]
        rows["total_score"] = boxes["score"]
        parts.append(_by_track_and_class(rows))
    pairs = _by_track_and_class(np.concatenate(parts))
    pairs = pairs[np.lexsort((-pairs["frames"], pairs["track_id"]))]
    return _merged(pairs, pairs["track_id"])


def _by_track_and_class(rows: np.ndarray) -> np.ndarray:
    keys = rows["track_id"].astype(np.int64) << 32 | rows["label"]
    order = np.argsort(keys, kind="stable")
    return _merged(rows[order], keys[order])


def _merged(rows: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Adds up the rows of each key into the first of them."""
    starts = np.flatnonzero(np.diff(sorted_keys, prepend=-1))
    merged = rows[starts]
    rules = {"first": np.minimum, "last": np.maximum, "frames": np.add, "total_score": np.add}
    for name, rule in rules.items():
        merged[name] = rule.reduceat(rows[name], starts)
    return merged


def _confidence(folder: Path, num_frames: int) -> dict[str, list[float]]:
    """Returns the timeline, averaged over equal runs of frames. NaN marks a run without boxes."""
    columns, points = results.MOMENT.names or (), min(num_frames, _CURVE_POINTS)
    totals, counts, done = np.zeros((len(columns), points)), np.zeros((len(columns), points)), 0
    for block in read_blocks(folder / results.TIMELINE, results.MOMENT, num_frames):
        point = (done + np.arange(len(block))) * points // num_frames
        for total, count, name in zip(totals, counts, columns, strict=True):
            known = np.isfinite(block[name])
            total += np.bincount(point[known], block[name][known], points)
            count += np.bincount(point[known], minlength=points)
        done += len(block)
    means = totals / np.where(counts > 0, counts, np.nan)
    return dict(zip(columns, means.round(6).tolist(), strict=True))


def _write_tracks(
    path: Path,
    tracks: np.ndarray,
    names: list[str],
    first: Float[np.ndarray, " tracks"],
    last: Float[np.ndarray, " tracks"],
) -> None:
    columns = {
        "track_id": tracks["track_id"],
        "label": (_as_text(names[label]) for label in tracks["label"]),
        "first_time": first,
        "last_time": last,
        "first_frame": tracks["first"],
        "last_frame": tracks["last"],
        "frames": tracks["frames"],
        "mean_score": (tracks["total_score"] / tracks["frames"]).round(4),
    }
    with atomic_write(path) as file:
        # The byte order mark tells Excel that the names are UTF-8.
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(columns)
        table.writerows(zip(*columns.values(), strict=True))
        text.detach()


def _as_text(name: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name
