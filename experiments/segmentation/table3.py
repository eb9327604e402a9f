"""Table 3: TENT on BatchNorm against TENT on attention, and on every norm."""

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Variant, miou_table, run

ROWS = {
    "TENT": Variant("tent"),
    "TENT (attention)": Variant("tent_attention"),
    "TENT (CoTTA's lineage)": Variant("tent_continual"),
}


def study(runs: RunCache) -> Result:
    return Result([miou_table(runs, ROWS, runs.shifts)])


if __name__ == "__main__":
    run("table3", study)
