"""Table 5: TTAP against TENT, CoTTA and the prompt baselines. The benchmark gives their cost."""

import dataclasses

from absl import flags

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Variant, miou_table, run

ROWS = {
    "Source only": Variant("source"),
    "TENT": Variant("tent"),
    "CoTTA": Variant("cotta"),
    "DePT (re-implemented)": Variant("dept"),
    "DVPT (re-implemented)": Variant("dvpt"),
    "UniVPT (re-implemented)": Variant("univpt"),
    "SVDP (re-implemented)": Variant("svdp"),
    "TTAP": Variant("ttap"),
}
WARMED_ROWS = {
    "Warmed up, frozen": Variant("source"),
    "Warmed up, TTAP as released": Variant("ttap_released"),
}


def study(runs: RunCache, warmed: str | None = None, **other_sources: str | None) -> Result:
    """`other_sources` are models trained elsewhere, by name. They adapt to the clear stream."""
    tables = [miou_table(runs, ROWS, runs.shifts)]
    if warmed:
        tables.append(miou_table(dataclasses.replace(runs, model=warmed), WARMED_ROWS, runs.shifts))
    for name, model in other_sources.items():
        if model:
            clear = {f"Clear, from {name}": runs.suite.clear.shortened(runs.frames)}
            tables.append(miou_table(dataclasses.replace(runs, model=model), ROWS, clear))
    return Result(tables)


if __name__ == "__main__":
    _WARMED = flags.DEFINE_string("warmed_model", None, "What train.py --warm_up wrote.")
    _GTA5 = flags.DEFINE_string("gta5_model", None, "Your SegFormer that was trained on GTA5.")
    _SYNTHIA = flags.DEFINE_string("synthia_model", None, "Yours that was trained on SYNTHIA.")
    run("table5", lambda runs: study(runs, _WARMED.value, GTA5=_GTA5.value, SYNTHIA=_SYNTHIA.value))
