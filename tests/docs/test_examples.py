"""Runs the examples in the README and docs/, outside the checkout.

`make test` sets INSTALLED_PYTHON to an environment that holds only the built wheel and what it
requires. Without that, the examples run in this one.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from absl import app, flags
from absl.testing import flagsaver

from tests.docs import examples, stand_ins

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INSTALLED_PYTHON = os.environ.get("INSTALLED_PYTHON")
PYTHON = Path(INSTALLED_PYTHON or sys.executable).absolute()


def pages_with(pattern):
    found = [page for page in PAGES if re.search(pattern, page.read_text(encoding="utf-8"))]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def run():
    """Runs a program in a folder, and returns what it printed."""
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",  # A model without a stand-in fails, instead of being downloaded.
        "PYTHONPATH": "",
    }

    def run(folder, *command):
        result = subprocess.run(
            command, cwd=folder, env=environment, input="", capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="module")
def workspace(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    stand_ins.write_inputs(folder)
    (folder / "results.md").write_text(f"```sh{stand_ins.RESULTS}```")
    run(folder, PYTHON, examples.__file__, "results.md")
    return folder


@pytest.mark.skipif(not INSTALLED_PYTHON, reason="needs the wheel that `make test` installs")
def test_the_wheel_runs_without_the_checkout_or_torch(run, workspace, tmp_path):
    check = """if True:
        import importlib.metadata, importlib.resources, importlib.util, sys, trust_jax
        assert trust_jax.__file__.startswith(sys.prefix)
        assert importlib.metadata.version("trust-jax") == trust_jax.__version__
        assert (importlib.resources.files(trust_jax) / "py.typed").is_file()
        assert not any(map(importlib.util.find_spec, ["torch", "experiments"]))
    """
    run(workspace, PYTHON, "-c", check)
    out = tmp_path / "out"
    detect = ["detect", "drive.mp4", "--classes=car,person"]
    run(workspace, PYTHON.with_name("trust-jax"), *detect, f"--out={out}")
    assert len((out / "detections.jsonl").read_text().splitlines()) == 3
    assert (out / "annotated.mp4").stat().st_size


@pages_with(r"```python|\ntrust-jax ")
def test_examples_run(run, workspace, tmp_path, page):
    needs_extra = "import supervision" in page.read_text(encoding="utf-8")
    folder = shutil.copytree(workspace, tmp_path / "work")
    run(folder, sys.executable if needs_extra else PYTHON, examples.__file__, page)


@pages_with(r"python -m experiments\.\w")
@pytest.mark.filterwarnings("ignore:.* found in sys.modules:RuntimeWarning")
def test_experiments_take_their_flags(monkeypatch, page):
    monkeypatch.setattr(app, "run", lambda main: flags.FLAGS(sys.argv))
    text = page.read_text(encoding="utf-8").replace("`", "\n")
    calls = list(examples.commands(text, r"python -m (?=experiments\.\w)"))
    assert calls
    for module, *arguments in calls:
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        before = set(sys.modules)
        with flagsaver.flagsaver():
            runpy.run_module(module, run_name="__main__")
        # Their flags have gone, so a script that imports them must define those again.
        for name in sorted(sys.modules.keys() - before, reverse=True):
            if name.startswith("experiments."):
                package, _, own = name.rpartition(".")
                del sys.modules[name], vars(sys.modules[package])[own]
