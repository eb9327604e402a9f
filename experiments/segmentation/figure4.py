"""Figure 4: do augmentation and region-level resampling narrow the spread between classes?"""

import numpy as np
from matplotlib.figure import Figure

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Table, run

METHODS = {
    "Pseudo-labels": "teacher_student",
    "With Aug": "teacher_student_aug",
    "With regions": "region_resampling",
}


def study(runs: RunCache) -> Result:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes, places, rows = figure.subplots(), np.arange(len(runs.weather)), []
    for offset, (title, method) in zip((-0.27, 0, 0.27), METHODS.items(), strict=True):
        reports = [runs.online(method, stream) for stream in runs.weather.values()]
        ious = np.array([[row["iou"] for row in report["per_class"]] for report in reports], float)
        means, deviations = np.nanmean(ious, 1), np.nanstd(ious, 1)
        axes.bar(places + offset, means, 0.27, yerr=deviations, capsize=3, label=title)
        rows.append([title, float(means.mean()), float(deviations.mean())])
    axes.set_xticks(places, list(runs.weather))
    axes.set_ylabel("mIoU (%), and deviation over classes")
    axes.legend()
    return Result([Table(["Method", "mIoU", "Deviation over classes"], rows)], figure)


if __name__ == "__main__":
    run("figure4", study)
