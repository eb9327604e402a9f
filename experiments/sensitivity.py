"""Measures how much each numeric setting matters: one is moved at a time, across its range.

python -m experiments.sensitivity --data=SHIFT_OR_CLIPS --method=trust
"""

from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from experiments import study
from trust_jax.detection.methods import DEFAULT_METHOD, METHODS, make_adapter
from trust_jax.detection.settings import settings_of
from trust_jax.evaluation.benchmark import METRICS
from trust_jax.evaluation.bootstrap import paired_interval
from trust_jax.evaluation.report import markdown
from trust_jax.jobs.tune import is_logarithmic, search_ranges

FLAGS = flags.FLAGS

_COLUMNS = 6


def measure() -> study.Output:
    data = study.load_data()
    benchmark = data.benchmark()
    state = make_adapter(FLAGS.method, scoring=FLAGS.scoring).init(benchmark.specs[0])
    defaults, ranges = settings_of(state), search_ranges(state, FLAGS.search)
    changes = [{name: value} for name, bounds in ranges.items() for value in _grid(*bounds)]
    adapters = [make_adapter(FLAGS.method, scoring=FLAGS.scoring, **c) for c in [{}, *changes]]
    at_default, *moved = benchmark.sweep(adapters)[..., METRICS.index("map50")]

    clips = [video.clip for video in data.videos]
    curves: dict[str, list[dict[str, float]]] = {name: [] for name in ranges}
    for change, scores in zip(changes, moved, strict=True):
        ((name, value),) = change.items()
        curves[name].append(
            {"value": value, **paired_interval(scores - at_default, clips)._asdict()}
        )
    curves = dict(sorted(curves.items(), key=lambda c: -np.ptp([0, *(p["mean"] for p in c[1])])))

    title = f"Sensitivity of {FLAGS.method}"
    intro = (
        f"Change in mAP@0.5, in points, from {np.nanmean(at_default):.2f} at the defaults: the "
        f"mean per video. {data.describe()}"
    )
    table = markdown(
        ["Setting", "Default", "Range", "Lowest", "at", "Highest", "at"],
        [_row(name, defaults[name], points) for name, points in curves.items()],
    )
    details = {
        "data": data.describe(),
        "method": FLAGS.method,
        "settings": defaults,
        "curves": curves,
    }
    return study.Output(f"# {title}\n\n{intro}\n\n{table}", details, _plot(title, defaults, curves))


def _grid(low: float, high: float) -> list[float]:
    spaced = np.geomspace if is_logarithmic(low, high) else np.linspace
    return spaced(low, high, FLAGS.points).tolist()


def _row(name: str, default: float, points: list[dict[str, float]]) -> list[str]:
    cells = [name, f"{default:g}", f"{points[0]['value']:g} to {points[-1]['value']:g}"]
    for extreme in (min, max):
        point = extreme(points, key=lambda point: point["mean"])
        cells += [f"{point['mean']:+.2f}", f"{point['value']:.3g}"]
    return cells


def _plot(
    title: str, defaults: dict[str, Any], curves: dict[str, list[dict[str, float]]]
) -> Figure:
    columns = min(len(curves), _COLUMNS)
    rows = -(-len(curves) // columns)
    figure = Figure(figsize=(2 + 2.2 * columns, 1 + 1.8 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for axes, (name, points) in zip(panels, curves.items(), strict=False):
        table = [(defaults[name], 0, 0, 0), *(tuple(point.values()) for point in points)]
        value, mean, low, high = np.array(sorted(table)).T
        axes.fill_between(value, low, high, alpha=0.25, linewidth=0)
        axes.plot(value, mean, ".-")
        axes.axvline(defaults[name], color="0.5", linestyle=":")
        axes.set_xscale("log" if is_logarithmic(value[0], value[-1]) else "linear")
        axes.tick_params(which="minor", labelbottom=False)
        axes.set_title(name, fontsize=10)
    for axes in panels[len(curves) :]:
        axes.set_visible(False)
    figure.supylabel("Change in mAP@0.5 (points)")
    figure.suptitle(f"{title} (band: 95% interval; dotted: default)")
    return figure


if __name__ == "__main__":
    flags.DEFINE_enum("method", DEFAULT_METHOD, list(METHODS), "The method to examine.")
    flags.DEFINE_enum("scoring", "objectness", ["objectness", "paper"], "How boxes are scored.")
    flags.DEFINE_list("search", [], "The settings to move. Default: all the numeric ones.")
    flags.DEFINE_integer("points", 4, "How many values each setting takes.", 2)
    study.run("sensitivity", measure)
