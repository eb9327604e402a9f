"""Builds the API reference with pdoc, and fails if a public name has no docstring.

    python docs/reference.py OUT

A name is public if `trust_jax` exports it, or if the manual imports it or gives its full path.
"""

import collections
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pdoc
import pdoc.doc
import pdoc.doc_ast
import pdoc.render

import trust_jax

ROOT = Path(__file__).parents[1]

_IMPORT = re.compile(r"^from (trust_jax[\w.]*) import (.+)$", re.MULTILINE)
_EXPORT = re.compile(r"^from (\S+) import (\w+) as", re.MULTILINE)
_PATH = re.compile(r"`(trust_jax(?:\.\w+){2,})")


def public_paths(manual: str) -> set[str]:
    """Returns the full path of each public name. A path that leads nowhere is an error."""
    paths = {f"trust_jax.{name}" for name in trust_jax.__all__} | set(_PATH.findall(manual))
    for module, names in _IMPORT.findall(manual):
        paths |= {f"{module}.{name}" for name in names.split(", ")}
    for path in [path for path in paths if inspect.ismodule(pkgutil.resolve_name(path))]:
        used = re.findall(rf"(?<![\w/-]){path.rpartition('.')[2]}\.(?!md\b|py\b)(\w+)", manual)
        paths = paths - {path} | {f"{path}.{name}" for name in used}
    return paths


def public_modules(paths: set[str]) -> list[pdoc.doc.Module]:
    """Returns the modules of `paths`, each cut down to those names."""
    names = collections.defaultdict(list)
    for path in sorted(paths):
        pkgutil.resolve_name(path)
        module, _, name = path.rpartition(".")
        names[module].append(name)
    for module in names:
        vars(sys.modules[module])["__all__"] = names[module]
    return [pdoc.doc.Module.from_name(module) for module in sorted(names)]


def undocumented(module: pdoc.doc.Module) -> Iterator[str]:
    for member in module.members.values():
        # A dataclass or a named tuple without a docstring is given its signature as one.
        if not member.docstring or re.match(r"\w+\(.*\)$", member.docstring):
            yield member.fullname


def copy_constants_docstrings(package: pdoc.doc.Module) -> None:
    """A constant does not know where it is defined, so pdoc cannot follow a lazy export of one."""
    for origin, name in _EXPORT.findall((ROOT / "trust_jax/__init__.pyi").read_text("utf-8")):
        if not (member := package.members[name]).docstring:
            source = pdoc.doc_ast.walk_tree(pkgutil.resolve_name(f"trust_jax{origin}"))
            member.docstring = source.var_docstrings.get(name, "")


def copy_aliases_docstrings(module: pdoc.doc.Module) -> None:
    """pdoc takes a class that is imported under another name for a variable."""
    for name, member in module.members.items():
        if not member.docstring and inspect.isclass(target := getattr(module.obj, name)):
            member.docstring = target.__doc__


def main(out: Path) -> None:
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    manual = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    modules = {module.fullname: module for module in public_modules(public_paths(manual))}
    copy_constants_docstrings(modules["trust_jax"])
    for module in modules.values():
        copy_aliases_docstrings(module)
    if missing := [name for module in modules.values() for name in undocumented(module)]:
        sys.exit(f"These public names need a docstring: {', '.join(missing)}")
    pdoc.render.configure(docformat="google", footer_text=f"trust-jax {trust_jax.__version__}")
    pdoc.pdoc(*modules, output_directory=out)
    print(f"Wrote {out / 'index.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
