"""Table 4: does the order of the images matter? Single (true labels) is an oracle."""

import numpy as np

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Table, Variant, run

SEEDS = (0, 9, 99, 999, 9999)
ROWS = {
    "Single (true labels)": Variant("single", {"true_share": 1.0}),
    "Teacher-student": Variant("teacher_student"),
}


def study(runs: RunCache) -> Result:
    # The paper's Foggy and Rainy Cityscapes come after ACDC's fog and rain, and replace them.
    streams = {name.split("-")[-1]: stream for name, stream in runs.shifts.items()}
    cells = []
    for name in ("fog", "rain"):
        for title, (method, protocol) in ROWS.items():
            orders = (streams[name].shuffled(seed) for seed in SEEDS)
            scores = [runs.online(method, order, **protocol)["miou"] for order in orders]
            cells.append([f"{name}, {title}", *scores, float(np.ptp(scores))])
    return Result([Table(["Stream and method", *map(str, SEEDS), "Range"], cells)])


if __name__ == "__main__":
    run("table4", study)
