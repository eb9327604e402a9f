"""Runs the methods of one of the paper's tables under both scorings, beside the paper's figures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from experiments import paper_figures, study
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.settings import settings_of
from trust_jax.evaluation.conditions import conditions
from trust_jax.evaluation.report import gains, markdown, summarise
from trust_jax.iterators import progress

FLAGS = flags.FLAGS

_BASELINE = "vanilla"
_SCORINGS = {
    "objectness": "The detector's own confidence (default)",
    "paper": "The paper's score (--scoring=paper)",
}

_Cells = Mapping[str, Mapping[str, float]]
"""mAP@0.5 by method, then condition."""

_Results = Mapping[str, Mapping[str, Any]]
"""For each method: its settings, its report and its gains over the baseline."""


class PaperTable(NamedTuple):
    """One of the paper's tables.

    Attributes:
        title: Its heading.
        paper: What the paper prints in it.
        has_condition: Which conditions belong in it.
    """

    title: str
    paper: _Cells
    has_condition: Callable[[str], bool]


def run(name: str, table: PaperTable) -> None:
    """Runs the script that reproduces `table`."""
    newer = [method for method in METHODS if method not in paper_figures.METHODS]
    flags.DEFINE_list("methods", [*table.paper, *newer], "The rows. vanilla is always one.")
    flags.DEFINE_multi_enum("scoring", list(_SCORINGS), list(_SCORINGS), "Repeat it for both.")
    study.run(name, lambda: _compare(table))


def _compare(table: PaperTable) -> study.Output:
    methods = list(dict.fromkeys([_BASELINE, *FLAGS.methods]))
    for method in methods:
        make_adapter(method)  # Refuses an unknown name before anything is recorded.
    adapters = {
        (scoring, method): make_adapter(method, scoring=scoring)
        for scoring in FLAGS.scoring
        for method in methods
        if scoring != "paper" or method in paper_figures.METHODS
    }
    data = study.load_data(lambda labels: any(map(table.has_condition, conditions(labels))))
    benchmark = data.benchmark()
    settings = {key: settings_of(a.init(benchmark.specs[0])) for key, a in adapters.items()}
    clips = {video.name: video.clip for video in data.videos}

    results: dict[str, dict[str, Any]] = {scoring: {} for scoring in FLAGS.scoring}
    for scoring, method in progress(adapters, len(adapters), "Replaying", unit="method"):
        report = summarise(benchmark.score(adapters[scoring, method]))
        baseline = results[scoring].get(_BASELINE, report)
        gain = gains(report, baseline, clips)
        results[scoring][method] = {"settings": settings[scoring, method], **report, "gain": gain}

    sections = [f"# {table.title}", f"mAP@0.5 in percent. {data.describe()}"]
    if not data.is_shift:
        sections.append("This is not SHIFT, so the figures cannot be compared with the paper's.")
    for scoring, rows in results.items():
        sections += [f"## {_SCORINGS[scoring]}", *_format_results(table, rows)]
    sections += ["## The paper (SHIFT, Grounding DINO)", _format_cells(table.paper)]
    details = {"data": data.describe(), "results": results, "paper": table.paper}
    return study.Output("\n\n".join(sections), details, _plot(table, results))


def _format_results(table: PaperTable, rows: _Results) -> list[str]:
    order = {name: rank for rank, name in enumerate(paper_figures.TABLE_3[_BASELINE])}
    present = filter(table.has_condition, rows[_BASELINE]["per_condition"])
    names = sorted(present, key=lambda name: (order.get(name, len(order)), name))
    cells = {
        method: {name: row["per_condition"][name]["map50"] for name in names}
        for method, row in rows.items()
    }
    per_video = {
        method: np.array([video["map50"] for video in row["per_video"].values()])
        for method, row in rows.items()
    }
    differences = {method: scores - per_video[_BASELINE] for method, scores in per_video.items()}
    extra = {
        "Gain per video [95%]": {method: str(row["gain"]["map50"]) for method, row in rows.items()},
        "Worst video": {method: f"{np.nanmin(d):+.2f}" for method, d in differences.items()},
    }
    parts = [_format_cells(cells, extra)]
    if same := [m for m, d in differences.items() if m != _BASELINE and not np.nan_to_num(d).any()]:
        parts.append(f"Equal to {_BASELINE} on every video: {', '.join(same)}.")
    return parts


def _format_cells(cells: _Cells, extra: Mapping[str, Mapping[str, str]] | None = None) -> str:
    """Returns a row for each method, with its true mean if it has every condition."""
    names, extra = list(cells[_BASELINE]), extra or {}
    has_mean = len(names) > 1
    rows = []
    for method, row in cells.items():
        values = [row.get(name, np.nan) for name in names]
        others = ["" if method == _BASELINE else column[method] for column in extra.values()]
        rows.append([method, *values, *[float(np.mean(values))] * has_mean, *others])
    return markdown(["Method", *names, *["Mean"] * has_mean, *extra], rows)


def _paper_gain(paper: _Cells, method: str) -> float:
    """Returns the mean gain over the conditions for which the paper reports `method`."""
    row = paper.get(method, {})
    return float(np.mean([row[name] - paper[_BASELINE][name] for name in row] or np.nan))


def _plot(table: PaperTable, results: Mapping[str, _Results]) -> Figure:
    methods: Sequence[str] = list(dict.fromkeys(m for rows in results.values() for m in rows))[1:]
    figure = Figure(figsize=(2 + 4 * len(results), 2 + 0.35 * len(methods)), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (scoring, rows) in zip(panels, results.items(), strict=True):
        places = [place for place, method in enumerate(methods) if method in rows]
        intervals = [rows[methods[place]]["gain"]["map50"] for place in places]
        mean, low, high = np.reshape(intervals, (-1, 3)).T
        axes.axvline(0, color="0.7", linewidth=1)
        axes.hlines(places, low, high)
        axes.plot(mean, places, "o", label="Here: mean per video, 95% interval")
        printed = [_paper_gain(table.paper, method) for method in methods]
        axes.plot(printed, range(len(methods)), "x", label="Paper: SHIFT, mean per condition")
        axes.set(title=_SCORINGS[scoring], xlabel="mAP@0.5 gain over vanilla (points)")
    panels[0].set_yticks(range(len(methods)), methods)
    panels[0].set_ylim(len(methods), -1)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(table.title)
    return figure
