"""Usage: trust-jax export DIR --format=FORMAT --out=FILE [--labels=FILE] [FLAGS]

Converts what `detect` wrote to DIR, or to the folders inside it, for another tool. With --labels,
the output has that file's image ids, category ids and frame names, and only its frames and classes.
"""

from pathlib import Path

from absl import flags

from trust_jax.cli import label_flags

FLAGS = flags.FLAGS


def define_flags() -> None:
    flags.DEFINE_enum(
        "format",
        None,
        ["coco", "mot", "mot_classes", "scalabel"],
        "COCO results; MOTChallenge for TrackEval, or with class numbers for CVAT; or Scalabel.",
    )
    flags.DEFINE_string("out", None, "The file to write; for several MOT runs, a folder.")
    flags.DEFINE_enum(
        "boxes",
        None,
        ["all", "shown", "tracked"],
        "all has the weak boxes that mAP needs; shown reach the threshold; tracked also have a "
        "track. Default: tracked for MOT, else all.",
    )
    label_flags.define_label_flags()
    label_flags.define_video_flag()
    flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.")


def main(arguments: list[str]) -> None:
    folder = label_flags.results_folder(arguments)
    if not (FLAGS.format and FLAGS.out):
        raise flags.Error("Say what to write with --format, and where with --out. See --help.")
    class_map = label_flags.class_map()
    if class_map or FLAGS.first_frame is not None:
        label_flags.require_labels()

    from trust_jax.evaluation.export import Options, export

    labels = Path(FLAGS.labels).expanduser() if FLAGS.labels else None
    options = Options(
        class_map, FLAGS.video, FLAGS.first_frame, labels, FLAGS.boxes, FLAGS.overwrite
    )
    for path, count in export(folder, Path(FLAGS.out).expanduser(), FLAGS.format, options).items():
        print(f"Wrote {count} boxes to {path}")
