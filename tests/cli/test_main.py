import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.fakes import recording_arrays
from trust_jax.cli.commands import COMMANDS
from trust_jax.detection.methods import METHODS
from trust_jax.runs.manifest import DetectManifest
from trust_jax.segmentation import presets


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "trust_jax", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    return process, {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_flag_errors_do_not_wait_for_jax(command):
    process, modules = imports_of(command, "--help")
    assert process.returncode == 0 and f"trust-jax {command}" in process.stdout
    assert "absl.flags" in modules and "jax" not in modules
    process, modules = imports_of(command, "--no_such_flag")
    assert process.returncode == 2 and "jax" not in modules


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["detect", __file__, "--out=out", "--method=trsut"], "Nearest: 'trust'"),
        (["record", "missing.mp4", "--out=out"], "missing.mp4 does not exist"),
        (["evaluate", "missing", "--labels=labels.json"], "holds no results"),
        (["export", "missing", "--format=mot", "--out=out"], "holds no results"),
    ],
)
def test_what_needs_no_jax_does_not_wait_for_it(arguments, message):
    process, modules = imports_of(*arguments)
    assert message in process.stderr and "jax" not in modules


def test_help_gives_an_example_and_says_what_each_method_is():
    text = imports_of("detect", "--help")[0].stdout
    assert "trust-jax detect drive.mp4" in text and "--detect_every" in text
    assert all(method.description in text for method in METHODS.values())


def test_help_says_what_each_segmentation_method_is_without_jax():
    process, modules = imports_of("segment", "--help")
    assert all(preset.description in process.stdout for preset in presets.METHODS.values())
    assert "four views. The default." in process.stdout and "jax" not in modules


def test_a_replay_imports_no_network_and_fills_the_compilation_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    np.savez("r.npz", **recording_arrays())
    process, modules = imports_of("detect", "r.npz", "--out=out", "--method=vanilla")
    assert process.returncode == 0 and "jax" in modules
    assert not modules & {"flax", "transformers", "torch"}
    assert list(tmp_path.rglob("trust-jax/xla/*scan_chunk*"))


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_CLIENT_MEM_FRACTION": ".4"}, None),
    ],
)
def test_a_command_does_not_reserve_the_gpu_unless_asked(cli, monkeypatch, chosen, expected):
    monkeypatch.setattr(os, "environ", dict(chosen))
    cli("--version")
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected


def test_an_unknown_command_gets_the_nearest(cli):
    status, error = cli("detcet")
    assert status == 1 and "Nearest: 'detect'" in error


def test_flags_take_every_form_that_absl_allows(detect):
    detect("--offline=true", "-max_frames", "3", "--exposure=false", "--nooverwrite")
    run = DetectManifest.read(Path("out"))
    assert (run.offline, run.frames, run.exposure) == (True, 3, False)
