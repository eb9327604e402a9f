"""Reproduces Table 4 of the TRUST paper: TRUST's parts, alone and together.

python -m experiments.table4 --data=SHIFT_OR_CLIPS
"""

from experiments import comparison, paper_figures

TABLE = comparison.PaperTable(
    title="Table 4: ablation on clear days",
    paper=paper_figures.TABLE_4,
    has_condition=lambda name: name == "daytime clear",
)

if __name__ == "__main__":
    comparison.run("table4", TABLE)
