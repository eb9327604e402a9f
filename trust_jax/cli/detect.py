"""Usage: trust-jax detect INPUT... --out=DIR [--classes=a,b] [FLAGS]

Detects objects, adapts to drift and tracks them. INPUT is a video, a folder of frames, an image, a
recording (.npz), a MOTChallenge det.txt or a COCO results file. DIR gets detections.jsonl,
annotated.mp4 and run.json; several inputs get a folder each inside it.
"""

import re
from pathlib import Path

from absl import flags

from trust_jax.cli import shared_flags
from trust_jax.pipeline.settings_file import read_settings

FLAGS = flags.FLAGS


def define_flags() -> None:
    flags.DEFINE_string("out", None, "The folder for the results.")
    shared_flags.define_detector_flags()
    flags.DEFINE_string(
        "method", None, "trust_plus (the default), trust, vanilla or another in docs/methods.md."
    )
    flags.DEFINE_string("settings", None, "A JSON file of the method's settings.")
    flags.DEFINE_enum(
        "scoring",
        None,
        ["objectness", "paper"],
        "Score boxes as the detector or as the paper does.",
    )
    flags.DEFINE_float(
        "threshold",
        None,
        "The score from which a box is shown; 0 shows all. Default: what suits the detector.",
    )
    flags.register_validator(
        "threshold", lambda score: score is None or 0 <= score <= 1, "must be from 0 to 1."
    )
    flags.DEFINE_bool("exposure", None, "Undo fog before detecting. Default: only for trust_plus.")
    flags.DEFINE_bool("offline", False, "Also use later frames: steadier boxes and fewer gaps.")
    flags.DEFINE_integer(
        "detect_every", 1, "Run the detector on every K-th frame, and let tracks fill the rest.", 1
    )
    shared_flags.define_frame_flags()
    flags.DEFINE_enum(
        "score_scale",
        None,
        ["saturating", "moderate"],
        "Whether true boxes score near 1 or about 0.3-0.7. Default: what the input suggests.",
    )
    flags.DEFINE_string("image_size", None, "WIDTHxHEIGHT, for a det.txt or COCO results file.")
    flags.register_validator(
        "image_size",
        lambda size: size is None or bool(re.fullmatch("[1-9][0-9]*x[1-9][0-9]*", size)),
        "must be like 1280x720.",
    )
    flags.DEFINE_string("coco_labels", None, "The label file whose ids COCO results use.")
    flags.DEFINE_bool("resume", False, "Carry on from where the results in --out stopped.")
    flags.DEFINE_bool("overwrite", False, "Replace the results in --out.")


def main(arguments: list[str]) -> None:
    shared_flags.require_paths(arguments)
    if FLAGS.resume and FLAGS.overwrite:
        raise flags.Error("Choose one of --resume and --overwrite.")
    method, settings = read_settings(Path(FLAGS.settings)) if FLAGS.settings else (None, {})
    if FLAGS.scoring:
        settings["scoring"] = FLAGS.scoring

    from trust_jax.pipeline.detect import detect
    from trust_jax.pipeline.options import Options
    from trust_jax.pipeline.results import DETECTIONS, RUN, VIDEO
    from trust_jax.types import MODERATE, SATURATING

    width, _, height = (FLAGS.image_size or "").partition("x")
    options = Options(
        detector=shared_flags.detector_choice(),
        method=FLAGS.method or method or Options.method,
        settings=settings,
        threshold=FLAGS.threshold,
        exposure=FLAGS.exposure,
        offline=FLAGS.offline,
        detect_every=FLAGS.detect_every,
        max_frames=FLAGS.max_frames,
        fps=FLAGS.fps,
        score_scale={"saturating": SATURATING, "moderate": MODERATE}.get(FLAGS.score_scale),
        image_size=(int(width), int(height)) if width else None,
        coco_labels=Path(FLAGS.coco_labels) if FLAGS.coco_labels else None,
        resume=FLAGS.resume,
        overwrite=FLAGS.overwrite,
    )
    inputs = [Path(argument) for argument in arguments]
    try:
        done = detect(inputs, Path(FLAGS.out).expanduser(), options)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Interrupted. The same command with --resume carries on.") from None
    for folder, frames in done.items():
        written = (name for name in (VIDEO, DETECTIONS, RUN) if (folder / name).exists())
        print(f"Wrote {frames} frames to {folder}: {', '.join(written)}")
