"""Usage: trust-jax evaluate DIR --labels=FILE [--class_map=person:pedestrian] [FLAGS]

Scores what `detect` wrote to DIR, or to the folders inside it: mAP; the precision, recall and F1
of the boxes shown; and HOTA, IDF1, identity switches and tracks per object. Prints the tables and
writes DIR/metrics.json.
"""

from pathlib import Path

from absl import flags

from trust_jax.cli import label_flags

FLAGS = flags.FLAGS


def define_flags() -> None:
    label_flags.define_label_flags()
    label_flags.define_video_flag()
    flags.DEFINE_string("baseline", None, "Another method's DIR, to report the gain over it.")
    flags.DEFINE_enum(
        "evaluator",
        "pycocotools",
        ["pycocotools", "hotcoco"],
        "What matches boxes to objects. hotcoco gives the same figures, faster.",
    )


def main(arguments: list[str]) -> None:
    folder = label_flags.results_folder(arguments)
    label_flags.require_labels()
    class_map = label_flags.class_map()

    from trust_jax.evaluation.report import format_report
    from trust_jax.evaluation.runs import Options, evaluate

    baseline = Path(FLAGS.baseline).expanduser() if FLAGS.baseline else None
    options = Options(class_map, FLAGS.video, FLAGS.first_frame, baseline, FLAGS.evaluator)
    print(format_report(evaluate(folder, Path(FLAGS.labels).expanduser(), options)))
