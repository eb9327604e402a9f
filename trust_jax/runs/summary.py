"""What a finished run found: its tracks, how many each class has, and confidence over time."""

import csv
import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from jaxtyping import Bool, Float

from trust_jax.data.class_names import abridged
from trust_jax.data.growing_array import open_records, read_blocks
from trust_jax.data.storage import atomic_write, read_json_object, write_json
from trust_jax.runs import results
from trust_jax.runs.manifest import DetectManifest

VERSION = 1
TRACKS, SUMMARY, PLOT = FILES = "tracks.csv", "summary.json", "summary.png"

_CURVE_POINTS, _MAX_BARS, _MAX_NAME_LENGTH = 300, 15, 24
_CONFIRMING_FRAMES = 3
_FORMULA_STARTS = ("=", "+", "-", "@")
_TALLY = np.dtype(
    [
        ("track_id", "i4"),
        ("label", "i4"),
        ("first", "i4"),
        ("last", "i4"),
        ("frames", "i4"),
        ("total_score", "f8"),
        ("first_centre", "f8", 2),
        ("last_centre", "f8", 2),
    ]
)


def write_summary(claim: Callable[[str], Path], folder: Path, run: DetectManifest) -> None:
    """Summarises a run's files, holding one row for each track and nothing for each frame."""
    blocks, names = results.box_blocks(folder, run), run.classes
    tracks = _tracks(results.shown(b[b["track_id"] >= 0], run.thresholds) for b in blocks)
    times = open_records(folder / results.TIMELINE, results.MOMENT)["time"]
    first, last = times[tracks["first"]], times[tracks["last"]]
    # Where no track lasts that long, as in a folder of photographs, the longest there are count.
    confirmed = tracks["frames"] >= min(_CONFIRMING_FRAMES, tracks["frames"].max(initial=0))
    classes = {
        names[label]: {
            "tracks": int(own.sum()),
            "first_time": float(first[own].min()),
            "last_time": float(last[own].max()),
        }
        for label in np.unique(tracks["label"][confirmed]).tolist()
        for own in [confirmed & (tracks["label"] == label)]
    }
    summary = {
        "version": VERSION,
        "frames": run.frames,
        "tracks": int(confirmed.sum()),
        "per_class": dict(sorted(classes.items(), key=lambda item: -item[1]["tracks"])),
        "confidence": _confidence(folder, run.frames),
    }
    _write_tracks(claim(TRACKS), tracks, names, first, last, confirmed)
    write_json(claim(SUMMARY), summary)
    # Among the input's own frames, the plot would be read as one more.
    if os.path.realpath(run.input) != os.path.realpath(folder):
        with atomic_write(claim(PLOT)) as file:
            _plot(summary, run.method, file)


def counts(folder: Path) -> list[str]:
    """Returns a line about a finished run's tracks, or none if it has no summary or no tracks."""
    path = folder / SUMMARY
    per_class = read_json_object(path).get("per_class", {}) if path.exists() else {}
    parts = [f"{row['tracks']} {' '.join(name.split())}" for name, row in per_class.items()]
    return [f"Tracks: {abridged(parts)}"] if parts else []


def _tracks(blocks: Iterator[np.ndarray]) -> np.ndarray:
    """Returns a `_TALLY` for each track, under the class that it had most often."""
    parts = [np.empty(0, _TALLY)]
    for boxes in blocks:
        rows = np.ones(len(boxes), _TALLY)
        rows["track_id"], rows["label"] = boxes["track_id"], boxes["label"]
        rows["first"] = rows["last"] = boxes["frame"]
        rows["total_score"] = boxes["score"]
        rows["first_centre"] = rows["last_centre"] = boxes["box"].reshape(-1, 2, 2).mean(axis=1)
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
    group = np.searchsorted(sorted_keys[starts], sorted_keys)
    for end in "first", "last":
        own = rows[end] == merged[end][group]
        merged[f"{end}_centre"][group[own]] = rows[f"{end}_centre"][own]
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
    confirmed: Bool[np.ndarray, " tracks"],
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
        "confirmed": confirmed.astype(int),
        **{
            f"{end}_{axis}": tracks[f"{end}_centre"][:, index].round(1)
            for end in ("first", "last")
            for index, axis in enumerate("xy")
        },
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


def _plot(summary: Mapping[str, Any], method: str, file: IO[bytes]) -> None:
    """Writes a PNG of the contents of `summary.json`."""
    from matplotlib.figure import Figure  # Late: it is slow to import.

    figure, curves = Figure(figsize=(12, 4.5)), summary["confidence"]
    axes = figure.add_axes((0.06, 0.12, 0.58, 0.8))
    seconds = np.subtract(curves["time"], curves["time"][:1])
    axes.plot(seconds, curves["detector_score"], ".-", ms=3, c="tab:orange", label="Detector alone")
    axes.plot(seconds, curves["score"], ".-", ms=3, c="tab:blue", label=f"With {method}")
    axes.set(title="Confidence in the boxes shown", xlabel="Seconds", ylabel="Mean score")
    axes.legend(loc="lower left")

    axes, per_class = figure.add_axes((0.8, 0.12, 0.18, 0.8)), summary["per_class"]
    shown = dict(itertools.islice(per_class.items(), _MAX_BARS))
    axes.bar_label(axes.barh(range(len(shown)), [x["tracks"] for x in shown.values()]), padding=3)
    names = [" ".join(name.split()) for name in shown]
    names = [x if len(x) <= _MAX_NAME_LENGTH else f"{x[: _MAX_NAME_LENGTH - 1]}…" for x in names]
    axes.set_yticks(range(len(shown)), names, parse_math=False, usetex=False)
    axes.locator_params("x", nbins=4, integer=True)
    axes.margins(x=0.25)
    more = f" (top {len(shown)} of {len(per_class)})" if len(shown) < len(per_class) else ""
    axes.set(title=f"Tracks{more}" if shown else "No tracks", ylim=(_MAX_BARS - 0.4, -0.6))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="png", dpi=100)
