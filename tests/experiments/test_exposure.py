from types import SimpleNamespace

import pytest

from experiments import exposure
from tests.pipeline.fakes import SPEC
from trust_jax.pipeline.streaming import DetectorChoice


@pytest.mark.parametrize("options", [{}, {"size": 480, "dtype": "bfloat16", "tile_size": 320}])
def test_the_second_recording_is_made_with_the_first_one_s_detector(options):
    choice = DetectorChoice("some/model", SPEC.class_names, **options)
    recording = SimpleNamespace(origin=choice.origin(), spec=SPEC)
    assert exposure._same_detector(SimpleNamespace(load=lambda: recording)) == choice
