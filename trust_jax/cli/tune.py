"""Usage: trust-jax tune RECORDING... --labels=FILE_OR_FOLDER --out=FILE.json [FLAGS]

Searches a method's settings on labelled recordings, reports the gain on clips held out from the
search, and writes a file for `detect --settings`. RECORDING is NAME.npz, NAME.CONDITION.npz or a
folder of them, where NAME is a labelled video.
"""

from pathlib import Path

from absl import flags

from trust_jax.cli import label_flags, shared_flags
from trust_jax.data.storage import check_out_file

FLAGS = flags.FLAGS


def define_flags() -> None:
    flags.DEFINE_string("out", None, "The settings file to write.")
    label_flags.define_label_flags()
    shared_flags.define_method_flags()
    flags.DEFINE_list("search", [], "The settings to vary. Default: all the numeric ones.")
    flags.DEFINE_integer("trials", 64, "How many settings to try, rounded up to batches of 8.", 2)
    flags.DEFINE_enum("metric", "map50", ["map50", "map"], "Maximise mAP@0.5 or mAP@[.5:.95].")
    flags.DEFINE_list("held_out", [], "The clips to keep out of the search. Default: a third.")
    flags.DEFINE_integer("seed", 0, "Fixes the split and the search.", 0, 2**32 - 1)
    flags.DEFINE_bool("overwrite", False, "Replace --out if it exists.")
    shared_flags.define_host_flags()


def main(arguments: list[str]) -> None:
    shared_flags.require_paths(arguments)
    label_flags.require_labels()
    class_map = label_flags.class_map()
    method, settings = shared_flags.method_and_settings()
    out = Path(FLAGS.out).expanduser()
    check_out_file(out, FLAGS.overwrite)
    shared_flags.join_hosts()

    import optuna

    from trust_jax.data.dataset import check_not_input, labelled_recordings
    from trust_jax.evaluation.tuning import Options, format_tuned, tune_to_file

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    options = Options(
        method=method,
        settings=settings,
        search=FLAGS.search,
        trials=FLAGS.trials,
        metric=FLAGS.metric,
        held_out=FLAGS.held_out,
        class_map=class_map,
        seed=FLAGS.seed,
    )
    labels = Path(FLAGS.labels).expanduser()
    videos = labelled_recordings(arguments, labels, FLAGS.first_frame)
    check_not_input(out, [labels, *(video.path for video in videos)])
    print(format_tuned(tune_to_file(videos, options, out, FLAGS.overwrite), options))
    print(f"Wrote {out}, for `trust-jax detect --settings`.")
