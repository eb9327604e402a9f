"""Draws a run's summary."""

import itertools
import warnings
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MAX_BARS, _MAX_NAME_LENGTH = 15, 24
_ADAPTED, _UNADAPTED = "tab:blue", "tab:orange"
_AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_summary(summary: Mapping[str, Any], method: str, file: IO[bytes]) -> None:
    """Writes a PNG of the contents of `summary.json`."""
    figure = Figure(figsize=(12, 4.5))
    _plot_confidence(figure.add_axes((0.06, 0.12, 0.58, 0.8)), summary["confidence"], method)
    _plot_tracks(figure.add_axes((0.8, 0.12, 0.18, 0.8)), summary["per_class"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="png", dpi=100)


def _plot_confidence(axes: Axes, curves: Mapping[str, list[float]], method: str) -> None:
    seconds = np.subtract(curves["time"], curves["time"][:1])
    axes.plot(seconds, curves["detector_score"], ".-", ms=3, c=_UNADAPTED, label="Detector alone")
    axes.plot(seconds, curves["score"], ".-", ms=3, c=_ADAPTED, label=f"With {method}")
    axes.set(title="Confidence in the boxes shown", xlabel="Seconds", ylabel="Mean score")
    axes.legend(loc="lower left")


def _plot_tracks(axes: Axes, per_class: Mapping[str, Any]) -> None:
    shown = dict(itertools.islice(per_class.items(), _MAX_BARS))
    bars = axes.barh(range(len(shown)), [row["tracks"] for row in shown.values()], color=_ADAPTED)
    axes.bar_label(bars, padding=3)
    axes.set_yticks(range(len(shown)), list(map(_shortened, shown)), **_AS_TYPED)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.margins(x=0.25)
    more = f" (top {len(shown)} of {len(per_class)})" if len(shown) < len(per_class) else ""
    axes.set(title=f"Tracks{more}" if shown else "No tracks", ylim=(_MAX_BARS - 0.4, -0.6))


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
