import functools
import json
import shutil

import numpy as np
import pytest

from experiments.random_checkpoints import write_random_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Returns the folder of a random model of the named shape, written once. Do not change it."""
    return functools.cache(
        lambda shape: write_random_checkpoint(tmp_path_factory.mktemp(shape), shape)
    )


@pytest.fixture
def edited(checkpoint, tmp_path):
    """Returns a private copy of a random model, with these options changed in its config."""

    def copy(shape, **options):
        folder = shutil.copytree(checkpoint(shape), tmp_path / shape)
        config = json.loads((folder / "config.json").read_text())
        for name, value in options.items():
            config[name] = config[name] | value if name.endswith("_config") else value
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return copy


@pytest.fixture(scope="session")
def image():
    """Blocks of colour with noise. No level of any backbone divides its sides evenly."""
    rng = np.random.default_rng(0)
    blocks = np.kron(rng.integers(0, 200, (7, 9, 3)), np.ones((11, 13, 1)))
    return (blocks + rng.integers(0, 56, blocks.shape)).astype(np.uint8)
