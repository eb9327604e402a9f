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

from absl.flags import Error, FlagValues, argparse_flags

import trust_jax
from trust_jax.cli import flags
from trust_jax.cli.commands import COMMANDS
from trust_jax.data.video.streams import without_secrets
from trust_jax.environment import share_the_gpu, use_compilation_cache
from trust_jax.errors import InputError, Interrupted, UsageError, unknown_name

_HELP = {"-h", "-help", "--help"}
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
        share_the_gpu()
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
    name = arguments[0] if arguments else "help"
    if name == "--version":
        return functools.partial(print, f"trust-jax {trust_jax.__version__}")
    values = FlagValues()
    if name in ("help", *_HELP):
        return functools.partial(_show_help, ["--help"], values)
    if name not in COMMANDS:
        raise unknown_name("command", name, COMMANDS)
    run = COMMANDS[name].run
    _, *kinds = (part.annotation for part in inspect.signature(run).parameters.values())
    for kind in kinds:
        flags.define(kind, values)
    if _HELP.intersection(arguments):
        return functools.partial(_show_help, [name, "--help"], values)
    if not (inputs := values(arguments)[1:]):
        raise UsageError("Give an INPUT. See --help.")
    return functools.partial(run, inputs, *(flags.parsed(kind, values) for kind in kinds))


def _show_help(arguments: list[str], values: FlagValues) -> None:
    """argparse lays out the help, and exits. It does not parse flags: it refuses --offline=true."""
    parser = argparse_flags.ArgumentParser(prog="trust-jax", inherited_absl_flags=None)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, (run, methods) in COMMANDS.items():
        text = inspect.getdoc(run) or ""
        rows = [f"  {method:26}{about}" for method, about in (methods or {}).items()]
        commands.add_parser(
            name,
            help=text.splitlines()[0],
            usage="%(prog)s INPUT... [FLAGS]",
            description=text,
            epilog="\n".join(["methods:", *rows]) if rows else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            inherited_absl_flags=values,
        )
    parser.parse_args(arguments)


def _explain(error: BaseException) -> tuple[str, int]:
    """Returns the message and the exit status."""
    if isinstance(error, KeyboardInterrupt):
        number = error.args[0] if isinstance(error, Interrupted) else signal.SIGINT
        return "Interrupted.", _SIGNALLED + number
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}.", 1
    return f"{error}", 2 if isinstance(error, Error | UsageError) else 1


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Late: --help need not wait for it.

        tqdm.write(self.format(record), sys.stderr)
