"""Table 5: TTAP against TENT, CoTTA and the prompt baselines. The benchmark gives their cost."""

import dataclasses

from absl import flags

from experiments.segmentation.lab import Lab
from experiments.segmentation.study import Result, Row, miou_table, run

ROWS = {
    "Source only": Row("source"),
    "TENT": Row("tent"),
    "CoTTA": Row("cotta"),
    "DePT (re-implemented)": Row("dept"),
    "DVPT (re-implemented)": Row("dvpt"),
    "UniVPT (re-implemented)": Row("univpt"),
    "SVDP (re-implemented)": Row("svdp"),
    "TTAP": Row("ttap"),
}
WARMED_ROWS = {
    "Warmed up, frozen": Row("source"),
    "Warmed up, TTAP as released": Row("ttap_released"),
}


def study(lab: Lab, warmed: str | None = None, **other_sources: str | None) -> Result:
    """`other_sources` are models trained elsewhere, by name. They adapt to the clear stream."""
    tables = [miou_table(lab, ROWS, lab.shifts)]
    if warmed:
        tables.append(miou_table(dataclasses.replace(lab, model=warmed), WARMED_ROWS, lab.shifts))
    for name, model in other_sources.items():
        if model:
            clear = {f"Clear, from {name}": lab.suite.clear.shortened(lab.frames)}
            tables.append(miou_table(dataclasses.replace(lab, model=model), ROWS, clear))
    return Result(tables)


if __name__ == "__main__":
    _WARMED = flags.DEFINE_string("warmed_model", None, "What train.py --warm_up wrote.")
    _GTA5 = flags.DEFINE_string("gta5_model", None, "Your SegFormer that was trained on GTA5.")
    _SYNTHIA = flags.DEFINE_string("synthia_model", None, "Yours that was trained on SYNTHIA.")
    run("table5", lambda lab: study(lab, _WARMED.value, GTA5=_GTA5.value, SYNTHIA=_SYNTHIA.value))
