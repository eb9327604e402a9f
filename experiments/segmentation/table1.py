"""Table 1: does updating BatchNorm help?"""

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Variant, miou_table, run

ROWS = {
    "Source only": Variant("source"),
    "TENT": Variant("tent"),
    "TENT (batch of 4)": Variant("tent", {"batch_size": 4}),
    "TENT (BN fixed)": Variant("tent_bn_fixed"),
    "BN adapt": Variant("bn_adapt"),
    "AugBN": Variant("augbn"),
}


def study(runs: RunCache) -> Result:
    return Result([miou_table(runs, ROWS, runs.shifts)])


if __name__ == "__main__":
    run("table1", study)
