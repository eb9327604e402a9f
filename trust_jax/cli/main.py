"""The `trust-jax` program. Nothing heavy is imported until a command's flags have been checked."""

import contextlib
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import platformdirs
from absl import flags
from tqdm import tqdm

import trust_jax
from trust_jax.data.streams import without_secrets
from trust_jax.errors import InputError, Interrupted, unknown_name

COMMANDS = {
    "detect": "Detect, adapt and track objects in videos, cameras, frames or recordings.",
    "record": "Run a detector once and save its outputs for replay.",
    "evaluate": "Score the results of detect against labels.",
    "export": "Convert the results of detect to COCO, MOT or Scalabel.",
    "tune": "Search a method's settings on labelled recordings.",
    "segment": "Segment pictures or a video while adapting the model to them.",
}
"""Each is a module of this package, with `define_flags()` and `main(arguments)`."""

_HELP_FLAGS = {"-h", "-help", "--help"}
_SIGNALLED = 128  # As in a shell, the status is this plus the signal's number.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns the exit status. A fault of the input becomes one line."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        _dispatch(arguments)
    except (flags.Error, InputError, OSError, KeyboardInterrupt) as error:
        message, status = _explain(error)
        message = " ".join([message, *dict.fromkeys(getattr(error, "__notes__", ()))])
    else:
        return 0
    for argument in arguments:  # A URL in the wrong place is quoted as a name or as a path.
        if (safe := without_secrets(argument)) != argument:
            message = message.replace(argument, safe).replace(str(Path(argument)), safe)
    with contextlib.suppress(OSError):  # After a hang-up, the terminal is gone.
        print("trust-jax:", *message.splitlines(), file=sys.stderr, flush=True)
    if (
        status > _SIGNALLED
        and "jax" in sys.modules
        and sys.modules["jax"].distributed.is_initialized()
    ):
        os._exit(status)  # At an ordinary exit, JAX would wait minutes for the other hosts.
    return status


def _explain(error: BaseException) -> tuple[str, int]:
    """Returns the message and the exit status."""
    if isinstance(error, KeyboardInterrupt):
        number = error.args[0] if isinstance(error, Interrupted) else signal.SIGINT
        return "Interrupted.", _SIGNALLED + number
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}.", 1
    return f"{error}", 2 if isinstance(error, flags.Error) else 1


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in (*_HELP_FLAGS, "help"):
        print("Usage: trust-jax COMMAND [ARGUMENTS] [FLAGS]\n")
        print(*(f"  {name:10}{summary}" for name, summary in COMMANDS.items()), sep="\n")
        print("\n`trust-jax COMMAND --help` lists a command's flags.")
        return
    if argv[0] == "--version":
        print(f"trust-jax {trust_jax.__version__}")
        return
    if argv[0] not in COMMANDS:
        raise unknown_name("command", argv[0], COMMANDS)
    command = importlib.import_module(f"trust_jax.cli.{argv[0]}")
    others = set(flags.FLAGS)
    command.define_flags()
    if _HELP_FLAGS.intersection(argv):
        print(command.__doc__)
        print(
            *(_describe(flags.FLAGS[name]) for name in flags.FLAGS if name not in others), sep="\n"
        )
        return
    arguments = flags.FLAGS(argv)[1:]
    logging.basicConfig(format="%(levelname)s: %(message)s", handlers=[_AboveProgressBar()])
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    use_compilation_cache()
    command.main(arguments)


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder. Call it before importing JAX."""
    folder = platformdirs.user_cache_path("trust-jax", appauthor=False) / "xla"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


def _describe(flag: flags.Flag) -> str:
    name = f"--[no]{flag.name}" if flag.boolean and flag.default is not False else f"--{flag.name}"
    default = "" if flag.boolean or not flag.default else f" Default: {flag.default_as_str}."
    return flags.text_wrap(f"{flag.help}{default}", 100, " " * 20, f"  {name:17} ")
