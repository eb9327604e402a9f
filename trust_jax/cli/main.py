"""The `trust-jax` program: it parses the flags, runs a command, and makes any fault one line."""

import argparse
import contextlib
import functools
import inspect
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import platformdirs
from absl.flags import Error, FlagValues, argparse_flags
from tqdm import tqdm

import trust_jax
from trust_jax.cli import flags
from trust_jax.cli.commands import COMMANDS
from trust_jax.data.video.streams import without_secrets
from trust_jax.errors import InputError, Interrupted, UsageError, unknown_name

_SIGNALLED = 128  # As in a shell, the status is this plus the signal's number.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        command = parse(arguments)
        logging.basicConfig(format="%(levelname)s: %(message)s", handlers=[_AboveProgressBar()])
        if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        use_compilation_cache()
        command()
    except (Error, InputError, OSError, KeyboardInterrupt) as error:
        message, status = _explain(error)
        message = " ".join([message, *dict.fromkeys(getattr(error, "__notes__", ()))])
    else:
        return 0
    for argument in arguments:  # A URL in the wrong place is quoted as a name or as a path.
        if (safe := without_secrets(argument)) != argument:
            message = message.replace(argument, safe).replace(str(Path(argument)), safe)
    with contextlib.suppress(OSError):  # After a hang-up, the terminal is gone.
        print("trust-jax:", *message.splitlines(), file=sys.stderr, flush=True)
    if status > _SIGNALLED and (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        os._exit(status)  # At an ordinary exit, JAX would wait minutes for the other hosts.
    return status


def parse(arguments: list[str]) -> Callable[[], None]:
    """Returns the command that `arguments` ask for, with its options checked."""
    arguments = ["--help"] if arguments in ([], ["help"]) else arguments
    if not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise unknown_name("command", arguments[0], COMMANDS)
    parser = _Parser(prog="trust-jax", inherited_absl_flags=None)
    parser.add_argument("--version", action="version", version=f"%(prog)s {trust_jax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (run, methods) in COMMANDS.items():
        values, text = FlagValues(), inspect.getdoc(run) or ""
        if name == arguments[0]:  # Another command's flags may need slow imports.
            _, *kinds = (part.annotation for part in inspect.signature(run).parameters.values())
            chosen = values
            for kind in kinds:
                flags.define(kind, values)
        rows = [f"  {method:26}{about}" for method, about in (methods or {}).items()]
        commands.add_parser(
            name,
            help=text.splitlines()[0],
            usage="%(prog)s INPUT... [FLAGS]",
            description=text,
            epilog="\n".join(["methods:", *rows]) if rows else None,
            inherited_absl_flags=values,
        )
    named, inputs = parser.parse_known_args(arguments)
    inputs = [given for given in inputs if given != "--"]
    for unknown in (given for given in inputs if given.startswith("--")):
        raise UsageError(
            unknown_name("flag", unknown.partition("=")[0], [f"--{x}" for x in chosen])
        )
    if not inputs:
        raise UsageError("Give an INPUT. See --help.")
    options = [flags.parsed(kind, chosen) for kind in kinds]
    return functools.partial(COMMANDS[named.command].run, inputs, *options)


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder. Call it before importing JAX."""
    folder = platformdirs.user_cache_path("trust-jax", appauthor=False) / "xla"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _explain(error: BaseException) -> tuple[str, int]:
    """Returns the message and the exit status."""
    if isinstance(error, KeyboardInterrupt):
        number = error.args[0] if isinstance(error, Interrupted) else signal.SIGINT
        return "Interrupted.", _SIGNALLED + number
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}.", 1
    return f"{error}", 2 if isinstance(error, Error | UsageError) else 1


class _Parser(argparse_flags.ArgumentParser):
    def __init__(self, **keywords: object) -> None:
        style = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=style, allow_abbrev=False, **keywords)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)
