"""Finds a page's examples, and runs them in the current folder. It needs only the product.

python tests/docs/examples.py PAGE.md
"""

import re
import shlex
import shutil
import sys
from pathlib import Path

import trust_jax
from trust_jax.cli.main import main, parse

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# An example that would reach a camera or another machine is parsed, and not run.
_ELSEWHERE = re.compile(r"""://|/dev/|[ "']\w+:\w|--distributed|--coordinator""")


def blocks(page):
    """Yields each fenced block's language and code. Blank lines keep the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in _BLOCK.finditer(text):
        yield match[1], "\n" * text.count("\n", 0, match.start(2)) + match[2]


def commands(code, program):
    """Yields the arguments of each call of `program` in shell code."""
    for line in code.replace("\\\n", "").splitlines():
        if call := re.match(rf"\s*(?:srun |\w+=\S+ )*{program}(.*)", line):
            yield shlex.split(call[1], comments=True)


def run_command(arguments):
    print("trust-jax", *arguments, flush=True)
    if _ELSEWHERE.search(" ".join(arguments)):
        parse(arguments)
        return
    arguments = [name for given in arguments for name in _expanded(given)]
    if "--resume" not in arguments:
        _make_way(arguments)
    if status := main(arguments):
        sys.exit(status)


def _expanded(argument):
    """Expands a pattern, as the shell would."""
    return sorted(map(str, Path().glob(argument))) if "*" in argument else [argument]


def _make_way(arguments):
    """Removes the stand-in, or the earlier example's result, that a command is about to write."""
    for out in (Path(x.removeprefix("--out=")) for x in arguments if x.startswith("--out=")):
        assert out.resolve().is_relative_to(Path.cwd()), "Examples must write to relative paths."
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)


class Names(dict):
    """What a page's Python blocks share, beginning with the names that any page may assume."""

    def __missing__(self, name):
        if name == "trust_jax":
            return trust_jax
        if name == "detector":
            self[name] = trust_jax.load_detector(classes=["car", "pedestrian"])
        elif name in ("time", "image"):
            self["time"], self["image"] = next(trust_jax.read_video("drive.mp4"))
        else:
            raise KeyError(name)
        return self[name]


def run_page(page):
    names = Names()
    for language, code in blocks(page):
        if language == "python":
            program = compile(code, page, "exec")
            if not _ELSEWHERE.search(code):
                exec(program, names)
        elif language in ("sh", "bash"):
            for arguments in commands(code, "trust-jax "):
                run_command(arguments)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
