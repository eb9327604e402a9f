"""Figure 3: reliability diagrams and expected calibration error, on fog."""

import numpy as np
from matplotlib.figure import Figure

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Table, run
from trust_jax.evaluation.mask_scores import BINS

METHODS = {
    "Source only": "source",
    "TENT": "tent",
    "Teacher-student": "teacher_student",
    "Source + Aug": "source_aug",
}


def study(runs: RunCache) -> Result:
    reports = {title: runs.online(method, runs.fog) for title, method in METHODS.items()}
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    width = 100 / BINS
    for axes, (title, report) in zip(
        figure.subplots(1, len(reports)), reports.items(), strict=True
    ):
        accuracy, confidence = (
            np.array(report["reliability"][key], float) for key in ("accuracy", "confidence")
        )
        centres = (np.arange(BINS) + 0.5) * width
        axes.bar(centres, accuracy, width, edgecolor="white")
        axes.bar(centres, confidence - accuracy, width, accuracy, color="tab:red", alpha=0.3)
        axes.plot([0, 100], [0, 100], color="grey", linestyle="--")
        axes.set(title=f"{title}: ECE {report['ece']:.1f}%", xlabel="Confidence (%)")
    figure.supylabel("Accuracy (%), and its gap")
    rows = [[title, report["ece"]] for title, report in reports.items()]
    return Result([Table(["Method", "ECE (%)"], rows)], figure)


if __name__ == "__main__":
    run("figure3", study)
