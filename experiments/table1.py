"""Reproduces Table 1 of the TRUST paper: the methods in each daytime weather.

python -m experiments.table1 --data=SHIFT_OR_CLIPS
"""

from experiments import comparison, paper_figures

TABLE = comparison.PaperTable(
    title="Table 1: daytime weather",
    paper=paper_figures.TABLE_1,
    has_condition=lambda name: name.startswith("daytime"),
)

if __name__ == "__main__":
    comparison.run("table1", TABLE)
