"""Usage: trust-jax record INPUT... --out=FILE.npz --classes=a,b [FLAGS]

Runs a detector once and saves its outputs, so that `detect` can replay any method without it.
INPUT is a video, a folder of frames, an image, or a camera or stream, which Ctrl-C ends. Several
files, a folder of them or a SHIFT folder go to a folder --out, one recording each, on every device.
Run it again to carry on.
"""

from pathlib import Path

from absl import flags

from trust_jax.cli import shared_flags

FLAGS = flags.FLAGS


def define_flags() -> None:
    flags.DEFINE_string("out", None, "An .npz file, or a folder for one recording per video.")
    shared_flags.define_detector_flags()
    shared_flags.define_frame_flags()
    drifts = "fog", "night", "rain", "snow", "noise", "blur"
    flags.DEFINE_enum("drift", None, drifts, f"Add synthetic {', '.join(drifts)}.")
    flags.DEFINE_enum(
        "drift_profile",
        "ramp",
        ["ramp", "out_and_back"],
        "The drift's course: ramp or out_and_back.",
    )
    flags.DEFINE_bool("exposure", False, "Correct dense fog before the detector.")
    flags.DEFINE_bool("overwrite", False, "Replace recordings that exist.")
    flags.DEFINE_bool("resume", False, "Also extend a finished FILE.npz, or leave it as it is.")
    shared_flags.define_host_flags()


def main(arguments: list[str]) -> None:
    shared_flags.require_paths(arguments)
    shared_flags.check_resume()
    inputs, choice = shared_flags.inputs(arguments), shared_flags.detector_choice()
    shared_flags.join_hosts()

    from trust_jax.pipeline.record_inputs import Edits, record_inputs

    paths = record_inputs(
        inputs,
        Path(FLAGS.out).expanduser(),
        choice,
        Edits(FLAGS.fps, FLAGS.max_frames, FLAGS.drift, FLAGS.drift_profile, FLAGS.exposure),
        FLAGS.overwrite,
        FLAGS.resume,
    )
    print(*paths, sep="\n")
