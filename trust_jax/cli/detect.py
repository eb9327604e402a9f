"""Usage: trust-jax detect INPUT... --out=DIR [--classes=a,b] [FLAGS]

Detects objects, adapts to drift and tracks them. INPUT is a video, a folder of frames, an image, a
recording (.npz), a MOTChallenge det.txt, a COCO results file, or a camera, pipe or URL, which
Ctrl-C ends. DIR gets detections.jsonl, annotated.mp4, run.json and a summary; several inputs get a
folder each inside it.
"""

import re
from pathlib import Path

from absl import flags

from trust_jax.cli import shared_flags

FLAGS = flags.FLAGS


def define_flags() -> None:
    flags.DEFINE_string("out", None, "The folder for the results.")
    shared_flags.define_detector_flags()
    shared_flags.define_method_flags()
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
    flags.DEFINE_list(
        "class_thresholds",
        [],
        "Other thresholds for some classes, as in car:0.5,traffic light:0.2.",
    )
    flags.DEFINE_bool("exposure", None, "Correct dense fog before the detector.")
    flags.DEFINE_bool("offline", False, "Also use later frames: steadier boxes and fewer gaps.")
    flags.DEFINE_integer(
        "detect_every",
        1,
        "Run the detector on every K-th frame, and let tracks fill the rest.",
        1,
        shared_flags.MAX_COUNT,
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
        lambda size: size is None or bool(re.fullmatch("[1-9][0-9]{0,5}x[1-9][0-9]{0,5}", size)),
        "must be like 1280x720.",
    )
    flags.DEFINE_string("coco_labels", None, "The label file whose ids COCO results use.")
    flags.DEFINE_integer(
        "first_frame", None, "The number that a det.txt or COCO results give the first frame."
    )
    flags.DEFINE_bool("resume", False, "Carry on from where the results in --out stopped.")
    flags.DEFINE_bool("overwrite", False, "Replace the results in --out.")


def main(arguments: list[str]) -> None:
    shared_flags.require_paths(arguments)
    shared_flags.check_resume()
    method, settings = shared_flags.method_and_settings()
    if FLAGS.scoring:
        settings["scoring"] = FLAGS.scoring
    class_thresholds, inputs = _class_thresholds(), shared_flags.inputs(arguments)
    choice = shared_flags.detector_choice()

    from trust_jax.pipeline.detect import detect
    from trust_jax.pipeline.options import Options
    from trust_jax.pipeline.results import DETECTIONS, PLOT, RUN, TRACKS, VIDEO
    from trust_jax.pipeline.summary import describe_tracks
    from trust_jax.types import MODERATE, SATURATING

    width, _, height = (FLAGS.image_size or "").partition("x")
    options = Options(
        detector=choice,
        method=method,
        settings=settings,
        threshold=FLAGS.threshold,
        class_thresholds=class_thresholds,
        exposure=FLAGS.exposure,
        offline=FLAGS.offline,
        detect_every=FLAGS.detect_every,
        max_frames=FLAGS.max_frames,
        fps=FLAGS.fps,
        score_scale={"saturating": SATURATING, "moderate": MODERATE}.get(FLAGS.score_scale),
        image_size=(int(width), int(height)) if width else None,
        coco_labels=Path(FLAGS.coco_labels).expanduser() if FLAGS.coco_labels else None,
        first_frame=FLAGS.first_frame,
        resume=FLAGS.resume,
        overwrite=FLAGS.overwrite,
    )
    for folder, frames in detect(inputs, Path(FLAGS.out).expanduser(), options).items():
        names = VIDEO, DETECTIONS, RUN, TRACKS, PLOT
        written = ", ".join(name for name in names if (folder / name).exists())
        print(f"Wrote {frames} frames to {folder}: {written}", *describe_tracks(folder), sep="\n")


def _class_thresholds() -> dict[str, float]:
    """The number follows the last colon or equals sign, so a name may hold either."""
    thresholds = {}
    for pair in filter(None, FLAGS.class_thresholds):
        parts = re.fullmatch(r"(.*\S)\s*[:=]\s*(\d+\.?\d*|\.\d+)", pair)
        if not parts or float(parts[2]) > 1:
            raise flags.Error(
                f"--class_thresholds takes pairs such as car:0.5, from 0 to 1, not {pair!r}."
            )
        if parts[1] in thresholds:
            raise flags.Error(f"--class_thresholds names {parts[1]!r} twice.")
        thresholds[parts[1]] = float(parts[2])
    return thresholds
