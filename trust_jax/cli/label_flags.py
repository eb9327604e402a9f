"""Flags of the commands that read labels."""

from pathlib import Path

from absl import flags

FLAGS = flags.FLAGS


def define_label_flags() -> None:
    flags.DEFINE_string(
        "labels",
        None,
        "A label file or folder: COCO, YOLO, CVAT, Label Studio, Pascal VOC, Scalabel (SHIFT, "
        "BDD100K), MOTChallenge, KITTI or VisDrone.",
    )
    define_class_map_flag()
    flags.DEFINE_integer("first_frame", None, "The labels' number for a video's first frame.")


def define_class_map_flag() -> None:
    flags.DEFINE_list(
        "class_map", [], "The labels' names for requested classes, as in person:pedestrian."
    )


def define_video_flag() -> None:
    flags.DEFINE_string("video", None, "Which labelled video DIR shows, if its name does not say.")


def results_folder(arguments: list[str]) -> Path:
    if len(arguments) != 1:
        raise flags.Error("Give one DIR that `trust-jax detect` wrote. See --help.")
    return Path(arguments[0])


def require_labels() -> None:
    if not FLAGS.labels:
        raise flags.Error("Say where the labels are with --labels. See --help.")


def class_map() -> dict[str, str]:
    """Returns --class_map as {requested: labelled}."""
    renames: dict[str, str] = {}
    for pair in filter(None, FLAGS.class_map):
        names = [name.strip() for name in pair.split(":")]
        if len(names) != 2 or not all(names):
            raise flags.Error(f"--class_map takes pairs such as person:pedestrian, not {pair!r}.")
        if renames.setdefault(*names) != names[1]:
            raise flags.Error(f"--class_map gives {names[0]!r} two names.")
    return renames
