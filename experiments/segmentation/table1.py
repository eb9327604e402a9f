"""Table 1: does updating BatchNorm help?"""

from experiments.segmentation.lab import Lab
from experiments.segmentation.study import Result, Row, miou_table, run

ROWS = {
    "Source only": Row("source"),
    "TENT": Row("tent"),
    "TENT (batch of 4)": Row("tent", {"batch_size": 4}),
    "TENT (BN fixed)": Row("tent_bn_fixed"),
    "BN adapt": Row("bn_adapt"),
    "AugBN": Row("augbn"),
}


def study(lab: Lab) -> Result:
    return Result([miou_table(lab, ROWS, lab.shifts)])


if __name__ == "__main__":
    run("table1", study)
