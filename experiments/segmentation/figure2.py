"""Figure 2: four conditions in turn, for four rounds. Single (true labels) is an oracle."""

import numpy as np
from matplotlib.figure import Figure

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Table, Variant, run

ROUNDS = 4
ROWS = {
    "TENT": Variant("tent"),
    "Teacher-student": Variant("teacher_student"),
    "Single (true labels)": Variant("single", {"true_share": 1.0}),
}


def study(runs: RunCache) -> Result:
    streams = list(runs.weather.values())
    curves = {"Source only": [runs.online("source", stream)["miou"] for stream in streams] * ROUNDS}
    for title, (method, protocol) in ROWS.items():
        reports = runs.run(method, runs.tuned(method, **protocol), streams, ROUNDS, **protocol)
        curves[title] = [report["miou"] for report in reports]

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    for title, curve in curves.items():
        axes.plot(curve, marker="o", label=title)
    axes.set_xticks(range(ROUNDS * len(streams)), list(runs.weather) * ROUNDS, rotation=45)
    axes.set_ylabel("mIoU (%)")
    figure.legend(ncols=len(curves), loc="outside upper center")
    rows = [[title, *np.reshape(c, (ROUNDS, -1)).mean(1).tolist()] for title, c in curves.items()]
    return Result([Table(["Method", *(f"Round {i + 1}" for i in range(ROUNDS))], rows)], figure)


if __name__ == "__main__":
    run("figure2", study)
