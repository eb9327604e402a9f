"""Table 3: TENT on BatchNorm against TENT on attention, and on every norm."""

from experiments.segmentation.lab import Lab
from experiments.segmentation.study import Result, Row, miou_table, run

ROWS = {
    "TENT": Row("tent"),
    "TENT (attention)": Row("tent_attention"),
    "TENT (CoTTA's lineage)": Row("tent_continual"),
}


def study(lab: Lab) -> Result:
    return Result([miou_table(lab, ROWS, lab.shifts)])


if __name__ == "__main__":
    run("table3", study)
