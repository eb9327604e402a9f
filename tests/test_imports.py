"""Imports point one way, between modules and between packages."""

import ast
import graphlib
import inspect
from pathlib import Path

import trust_jax

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "trust_jax").rglob("[!_]*.py")
}
PACKAGES = "filters data detection pixels models segmentation runs evaluation jobs".split()  # noqa: SIM905


def imports_of(path):
    """Counts an import inside a function too, and one for type checking."""
    found = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found & MODULES.keys()


GRAPH = {name: imports_of(path) for name, path in MODULES.items()}


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES) > 50


def test_a_package_imports_only_those_before_it():
    rank = {name: place for place, name in enumerate((*PACKAGES, "cli"))}
    upward = [
        (name, other)
        for name, others in GRAPH.items()
        for other in others
        if rank.get(other.split(".")[1], -1) > rank.get(name.split(".")[1], len(rank))
    ]
    assert not upward


def test_every_public_signature_can_be_inspected():
    public = [getattr(trust_jax, name) for name in trust_jax.__all__]
    members = [x for each in public if inspect.isclass(each) for x in vars(each).values()]
    functions = list(filter(inspect.isfunction, [*public, *members]))
    assert trust_jax.Tracker.update in functions
    for function in functions:
        inspect.signature(function)
