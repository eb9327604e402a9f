"""Usage: trust-jax segment IMAGES --out=DIR [--model=ID_OR_FOLDER] [--labels=FOLDER] [FLAGS]

Segments pictures while adapting a SegFormer to them. IMAGES is a folder, an image, a video, or a
split of Cityscapes or ACDC. DIR gets masks/, overlays, the adapted model/, run.json and, with
labels, metrics.json.
"""

import re
from pathlib import Path

from absl import flags

from trust_jax.cli import shared_flags
from trust_jax.data.streams import parse_input
from trust_jax.pipeline.settings_file import read_settings

FLAGS = flags.FLAGS


def define_flags() -> None:
    flags.DEFINE_string("out", None, "The folder for the results.")
    flags.DEFINE_string(
        "model", None, "A Hugging Face id or a folder. Default: NVIDIA's Cityscapes SegFormer-B0."
    )
    flags.DEFINE_string("revision", None, "The model's commit or branch on the hub.")
    define_size_flag()
    flags.DEFINE_string(
        "method", None, "Such as source, tent, cotta or ttap; docs/segmentation.md has all."
    )
    flags.DEFINE_string("settings", None, "A JSON file of the method's settings.")
    flags.DEFINE_bool(
        "exposure", None, "Undo fog and darkness first. Default: only for the default method."
    )
    flags.DEFINE_string("labels", None, "A folder of label images, used only for scoring.")
    flags.DEFINE_integer("max_frames", None, "Stop after this many pictures.", 1)
    flags.DEFINE_bool("resume", False, "Carry on from where the results in --out stopped.")
    flags.DEFINE_bool("overwrite", False, "Replace the results in --out.")


def define_size_flag() -> None:
    flags.DEFINE_string(
        "size", None, "WIDTHxHEIGHT that the network sees. Default: the model's own."
    )
    flags.register_validator(
        "size",
        lambda size: size is None or bool(re.fullmatch("[0-9]{1,6}x[0-9]{1,6}", size)),
        "must be like 960x540.",
    )


def size() -> tuple[int, int] | None:
    """Returns the width and height that --size asks for."""
    width, _, height = (FLAGS.size or "").partition("x")
    return (int(width), int(height)) if width else None


def main(arguments: list[str]) -> None:
    shared_flags.require_paths(arguments)
    if len(arguments) > 1:
        raise flags.Error(f"Give one folder, image or video, not {len(arguments)}.")
    if not isinstance(images := parse_input(arguments[0]), Path):
        raise flags.Error("segment reads files, not a camera, URL or pipe. Save the video first.")
    shared_flags.check_resume()
    given = FLAGS.settings and read_settings(Path(FLAGS.settings).expanduser())
    method, settings = given or (None, {})
    if FLAGS.exposure is not None:
        settings["exposure"] = FLAGS.exposure

    from trust_jax.evaluation.report import markdown
    from trust_jax.pipeline.segment import Options, segment

    options = Options(
        model=FLAGS.model or Options.model,
        revision=FLAGS.revision,
        size=size(),
        method=FLAGS.method or method or Options.method,
        settings=settings,
        labels=Path(FLAGS.labels).expanduser() if FLAGS.labels else None,
        max_frames=FLAGS.max_frames,
        resume=FLAGS.resume,
        overwrite=FLAGS.overwrite,
    )
    frames, report = segment(images, out := Path(FLAGS.out).expanduser(), options)
    summary = f"{out}: {frames} masks"
    if report:
        columns = "class", "iou", "precision", "recall"
        rows = [[row[key] for key in columns] for row in report["per_class"]]
        print(markdown(["Class", "IoU", "Precision", "Recall"], rows), end="\n\n")
        summary += f". On the {report['frames']} with labels: mIoU {report['miou']:.2f}"
        summary += f", ECE {report['ece']:.2f}."
    print(summary)
