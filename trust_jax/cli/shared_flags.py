"""Flags that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from trust_jax.data.class_names import check_encodable, check_separate, read_class_names
from trust_jax.data.streams import Input, parse_input
from trust_jax.detection.methods import DEFAULT_METHOD, METHODS
from trust_jax.errors import InputError, unknown_name
from trust_jax.pipeline.settings_file import read_settings

if TYPE_CHECKING:
    from trust_jax.pipeline.streaming import DetectorChoice

FLAGS = flags.FLAGS

MAX_COUNT = 2**31 - 1
"""Frames are numbered in 32 bits."""


def define_method_flags() -> None:
    """Defines the flags that choose a detection method."""
    listed = "".join(f"\n{name}: {method.description}" for name, method in METHODS.items())
    flags.DEFINE_string("method", None, f"Default: {DEFAULT_METHOD}.{listed}")
    flags.DEFINE_string("settings", None, "A JSON file of the method's settings.")


def method_and_settings() -> tuple[str, dict[str, Any]]:
    """Returns what the flags of `define_method_flags` ask for. --method overrides the file."""
    in_file, settings = (
        read_settings(Path(FLAGS.settings).expanduser()) if FLAGS.settings else (None, {})
    )
    if (method := FLAGS.method or in_file or DEFAULT_METHOD) not in METHODS:
        raise unknown_name("method", method, METHODS)
    return method, settings


def define_detector_flags() -> None:
    """Defines the flags that choose a detector."""
    flags.DEFINE_list("classes", None, "What to look for, as in car,traffic light.")
    flags.DEFINE_string("classes_file", None, "The same from a file: one name a line, or JSON.")
    flags.DEFINE_string(
        "model", None, "A Hugging Face id or a folder. Default: IDEA-Research/grounding-dino-tiny."
    )
    flags.DEFINE_string("revision", None, "The model's commit or branch on the hub.")
    flags.DEFINE_integer(
        "size", None, "The short side that the network sees. Default: the model's own.", 1
    )
    flags.DEFINE_integer(
        "tile_size", None, "Also look at tiles of this side in pixels, to find small objects.", 1
    )
    flags.DEFINE_enum(
        "dtype", "float32", ["float32", "bfloat16"], "The network's number type, for GPU and TPU."
    )


def detector_choice() -> "DetectorChoice":
    """Returns what the flags of `define_detector_flags` ask for."""
    if FLAGS.classes_file is None:  # A blank is a doubled or trailing comma.
        classes = None if FLAGS.classes is None else tuple(filter(None, FLAGS.classes))
    elif FLAGS.classes is None:
        classes = read_class_names(Path(FLAGS.classes_file).expanduser())
    else:
        raise flags.Error("Choose one of --classes and --classes_file.")
    check_encodable(classes or (), "The classes")
    check_separate(classes or ())

    from trust_jax.pipeline.streaming import DetectorChoice

    return DetectorChoice(
        FLAGS.model, classes, FLAGS.size, FLAGS.dtype, FLAGS.tile_size, FLAGS.revision
    )


def define_frame_flags() -> None:
    """Defines the flags that say how to read frames."""
    flags.DEFINE_integer(
        "max_frames", None, "Stop after this many frames of each input.", 1, MAX_COUNT
    )
    flags.DEFINE_float(
        "fps", None, "Frames a second, in place of the input's own times. Pictures have 25."
    )
    flags.register_validator(
        "fps", lambda fps: fps is None or 0.001 <= fps <= 10_000, "must be from 0.001 to 10,000."
    )
    flags.DEFINE_bool("every_frame", False, "Make a live stream wait, so that no frame is dropped.")
    flags.DEFINE_bool("live", False, "Treat a pipe or URL as a camera: take its newest frame.")


def inputs(arguments: list[str]) -> list[Input]:
    """Returns the files and streams that a command with `define_frame_flags` was given."""
    found = [parse_input(argument, FLAGS.every_frame, FLAGS.live) for argument in arguments]
    for path in found:
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"{path} does not exist.")
    return found


def define_host_flags() -> None:
    """Defines the flags that make a process one of many."""
    flags.DEFINE_bool(
        "distributed", False, "Share the videos among the hosts of a Slurm, MPI or TPU job."
    )
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, to start hosts by hand.")
    flags.DEFINE_integer("num_processes", None, "How many processes --coordinator joins.", 1)
    flags.DEFINE_integer("process_id", None, "Which of them this is, counted from 0.", 0)


def join_hosts() -> None:
    """Joins the job that `define_host_flags` describes, if any. Call it before using a device."""
    by_hand = FLAGS.coordinator, FLAGS.num_processes, FLAGS.process_id
    if by_hand.count(None) == len(by_hand) and not FLAGS.distributed:
        return
    if None in by_hand and not FLAGS.distributed:
        raise flags.Error("--coordinator, --num_processes and --process_id go together.")
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(*by_hand)
    except ValueError as error:
        raise InputError(f"Cannot join the other hosts: {error}") from error


def check_resume() -> None:
    if FLAGS.resume and FLAGS.overwrite:
        raise flags.Error("Choose one of --resume and --overwrite.")


def require_paths(arguments: list[str]) -> None:
    """Refuses a command line without an input or without --out."""
    if not arguments:
        raise flags.Error("Give at least one INPUT. See --help.")
    if not FLAGS.out:
        raise flags.Error("Say where to write with --out. See --help.")
