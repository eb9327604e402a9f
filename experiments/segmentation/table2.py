"""Table 2: one network against a teacher and a student, with and without augmentation."""

from experiments.segmentation.lab import Lab
from experiments.segmentation.study import Result, Row, miou_table, run

ROWS = {
    "Source only": Row("source"),
    "Source + Aug": Row("source_aug"),
    "Single": Row("single"),
    "Teacher-student": Row("teacher_student"),
    "Single + Aug": Row("single_aug"),
    "Teacher-student + Aug": Row("teacher_student_aug"),
}


def study(lab: Lab) -> Result:
    return Result([miou_table(lab, ROWS, lab.weather)])


if __name__ == "__main__":
    run("table2", study)
