"""Reproduces Table 3 of the TRUST paper: every condition, with TRUST in all of them.

python -m experiments.table3 --data=SHIFT_OR_CLIPS
"""

from experiments import comparison, paper_figures

TABLE = comparison.PaperTable(
    title="Table 3: time of day and weather",
    paper=paper_figures.TABLE_3,
    has_condition=lambda name: True,
)

if __name__ == "__main__":
    comparison.run("table3", TABLE)
