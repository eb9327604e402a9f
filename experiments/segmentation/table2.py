"""Table 2: one network against a teacher and a student, with and without augmentation."""

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Variant, miou_table, run

ROWS = {
    "Source only": Variant("source"),
    "Source + Aug": Variant("source_aug"),
    "Single": Variant("single"),
    "Teacher-student": Variant("teacher_student"),
    "Single + Aug": Variant("single_aug"),
    "Teacher-student + Aug": Variant("teacher_student_aug"),
}


def study(runs: RunCache) -> Result:
    return Result([miou_table(runs, ROWS, runs.weather)])


if __name__ == "__main__":
    run("table2", study)
