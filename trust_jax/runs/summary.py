"""What a finished run found: its tracks, how many each class has, and what adaptation changed."""

import csv
import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float

from trust_jax.data.class_names import abridged
from trust_jax.data.drawing import short_name
from trust_jax.data.formats.csv_table import as_text
from trust_jax.data.growing_array import open_records, read_blocks
from trust_jax.data.storage import atomic_write, read_json_object, write_json
from trust_jax.runs import results
from trust_jax.runs.changes import Changes, both_sides
from trust_jax.runs.manifest import DetectManifest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VERSION = 2
TRACKS, SUMMARY, PLOT = FILES = "tracks.csv", "summary.json", "summary.png"

_CURVE_POINTS, _MAX_BARS = 100, 15
_CONFIRMING_FRAMES = 3
_MEASURES = {
    "flicker": "Flicker\n(boxes that came or went)",
    "label_flips": "Label flips\n(from frame to frame)",
    "jitter": "Jitter\n(% of the box's size)",
}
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
        "changes": _changes(folder, run),
    }
    _write_tracks(claim(TRACKS), tracks, names, first, last, confirmed)
    write_json(claim(SUMMARY), summary)
    # Among the input's own frames, the plot would be read as one more.
    if os.path.realpath(run.input) != os.path.realpath(folder):
        with atomic_write(claim(PLOT)) as file:
            _plot(summary, run.method, file)


def counts(folder: Path) -> list[str]:
    """Returns lines about a finished run's tracks and changes, as far as its summary has any."""
    summary = read_json_object(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
    per_class, lines = summary.get("per_class", {}), []
    if parts := [f"{row['tracks']} {' '.join(name.split())}" for name, row in per_class.items()]:
        lines.append(f"Tracks: {abridged(parts)}")
    if (changes := summary.get("changes")) and changes["frames"] > 1:
        before, after = changes["before"], changes["after"]
        parts = [
            f"{name.replace('_', ' ')} {_figure(before[name])} -> {_figure(after[name])}"
            for name in _MEASURES
            if before[name] is not None
        ]
        if before != after or changes["added"] or changes["relabelled"]:
            lines.append(f"Changed boxes: {_box_counts(changes)}; {', '.join(parts)}")
    return lines


def _figure(value: float) -> str:
    return f"{value:.2f}%" if isinstance(value, float) else f"{value:,}"


def _box_counts(changes: Mapping[str, Any]) -> str:
    return "{added:,} added, {removed:,} removed, {relabelled:,} relabelled".format(**changes)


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


def _changes(folder: Path, run: DetectManifest) -> dict[str, Any]:
    """Returns the totals, and the boxes added and removed in equal runs of frames."""
    changes, points = Changes(), min(run.frames, _CURVE_POINTS)
    totals = np.zeros((4, points))
    blocks = read_blocks(folder / results.TIMELINE, results.MOMENT, run.frames)
    times = itertools.chain.from_iterable(block["time"].tolist() for block in blocks)
    for frame, (before, after, is_measured) in enumerate(both_sides(folder, run)):
        time = next(times)
        if is_measured and before is not None:
            totals[:, frame * points // run.frames] += 1, time, *changes.add(time, before, after)
    frames, *sums = totals[:, totals[0] > 0]
    means = np.divide(sums, frames).round(6).tolist()
    curves = dict(zip(("time", "added", "removed"), means, strict=True))
    return changes.report() | {"over_time": curves}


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
        "label": (as_text(names[label]) for label in tracks["label"]),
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


def _plot(summary: Mapping[str, Any], method: str, file: IO[bytes]) -> None:
    """Writes a PNG of the contents of `summary.json`."""
    from matplotlib.figure import Figure  # Late: it is slow to import.

    figure, changes = Figure(figsize=(12, 6)), summary["changes"]
    _plot_boxes(figure.add_axes((0.06, 0.57, 0.58, 0.36)), changes)
    for index, (name, title) in enumerate(_MEASURES.items()):
        axes = figure.add_axes((0.06 + 0.2 * index, 0.07, 0.18, 0.3), title=title, yticks=())
        values = [changes[side][name] for side in ("before", "after")]
        bars = axes.bar([0, 1], [value or 0 for value in values], color=["tab:gray", "tab:blue"])
        axes.bar_label(bars, ["none" if value is None else _figure(value) for value in values])
        axes.set_xticks([0, 1], ["Detector", method])
        axes.set_ylim(0, 1.2 * max(filter(None, values), default=1))
    _plot_tracks(figure.add_axes((0.82, 0.07, 0.16, 0.86)), summary["per_class"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="png", dpi=100)


def _plot_boxes(axes: Axes, changes: Mapping[str, Any]) -> None:
    curves = changes["over_time"]
    seconds = np.subtract(curves["time"], curves["time"][:1])
    axes.plot(seconds, curves["added"], ".-", ms=3, c="tab:blue", label="Added")
    axes.plot(seconds, curves["removed"], ".-", ms=3, c="tab:orange", label="Removed")
    title = f"The detector's {changes['before']['boxes']:,} boxes: {_box_counts(changes)}"
    axes.set(title=title, xlabel="Seconds", ylabel="Boxes a frame")
    axes.set_ylim(0, 1.3 * max([1, *curves["added"], *curves["removed"]]))
    axes.legend(loc="upper left", ncols=2, frameon=False)


def _plot_tracks(axes: Axes, per_class: Mapping[str, Any]) -> None:
    shown = dict(itertools.islice(per_class.items(), _MAX_BARS))
    axes.bar_label(axes.barh(range(len(shown)), [x["tracks"] for x in shown.values()]), padding=3)
    axes.set_yticks(range(len(shown)), list(map(short_name, shown)), parse_math=False, usetex=False)
    axes.locator_params("x", nbins=4, integer=True)
    axes.margins(x=0.25)
    more = f" (top {len(shown)} of {len(per_class)})" if len(shown) < len(per_class) else ""
    axes.set(title=f"Tracks{more}" if shown else "No tracks", ylim=(_MAX_BARS - 0.4, -0.6))
