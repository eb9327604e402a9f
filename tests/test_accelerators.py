"""Every network and method lowers for CUDA and TPU, in the form that it takes on them.

Methods share their parts, so a few that have them all stand for the rest, unless EVERY_METHOD=1.
"""

import os
import re

import jax
import numpy as np
import pytest

from experiments.accelerators import programs
from experiments.random_checkpoints import write_random_checkpoint
from tests.segmentation.helpers import model  # noqa: F401
from trust_jax import MODERATE, DetectorSpec, load_detector, load_segmenter
from trust_jax.detection import methods
from trust_jax.detection.replay import skipped_frame
from trust_jax.segmentation import presets
from trust_jax.segmentation.methods import method_settings
from trust_jax.types import PixelMotion

# JAX keeps traces by their shapes, so these are ones that no test uses for the CPU's form.
SIZE = 52, 28
SPEC = DetectorSpec(("a", "b", "c"), 11, 5, MODERATE)

EVERY_METHOD = os.environ.get("EVERY_METHOD") == "1"
DETECTION = "trust_plus", "trust", "tracking_gaussian", "bca_plus", "stad_vmf", "stad_gaussian"
SEGMENTATION = {
    "steady": {"views": "two"},
    "svdp": {"views": "two", "normalisation": "global"},
    "univpt": {"views": "one", "normalisation": "local"},
    "dvpt": {"normalisation": "layer", "regions": 2, "objective": "entropy"},
    "dept": {"normalisation": "group"},
    "ttap": {"normalisation": "augmented"},
    "source": {},
    "bn_adapt": {},
}


@pytest.fixture(autouse=True)
def accelerator():
    with programs.as_on_an_accelerator():
        yield


def assert_lowers(program):
    """Exporting refuses a callback to the host, and a kernel that only one platform has."""
    exported = jax.export.export(program.function, platforms=("cuda", "tpu"))
    text = exported(*program.shapes()).mlir_module()
    assert "f64" not in text and "inlineable" not in text


@pytest.mark.parametrize(
    ("shape", "dtype", "tile_size"),
    [
        ("small-detr", "float32", 64),
        ("small-mm", "bfloat16", None),
        *[("small", "float32", None)] * EVERY_METHOD,
    ],
)
def test_detectors(tmp_path, shape, dtype, tile_size):
    folder = write_random_checkpoint(tmp_path, shape)
    detector = load_detector(folder, ["car"], size=44, dtype=dtype, tile_size=tile_size)
    assert_lowers(programs.detector_pass(detector, (100, 70), batched=True))


@pytest.mark.parametrize("method", methods.METHODS if EVERY_METHOD else DETECTION)
def test_detection_methods(method):
    assert_lowers(programs.detection_step(method, SPEC))


@pytest.mark.parametrize("method", presets.METHODS if EVERY_METHOD else SEGMENTATION)
def test_segmentation_methods(model, method):  # noqa: F811
    settings = {} if EVERY_METHOD else SEGMENTATION[method]
    assert_lowers(programs.segmentation_step(method, load_segmenter(model, size=SIZE), **settings))


def test_the_chosen_methods_have_every_part():
    def layers(names):
        """An unseeded layer differs only in where its prototypes start."""
        parts = (part for name in names for part in methods.METHODS[name].parts)
        return {part.replace("UNSEEDED_", "") for part in parts}

    def choices(changed):
        """The weights that are trained and the number of views change no operation."""
        made = (method_settings(presets.METHODS[n].links, each) for n, each in changed.items())
        return {
            (key, value if isinstance(value, str) else bool(value))
            for settings in made
            for key, value in settings.plain().items()
            if key not in ("trained", "views")
        }

    assert layers(DETECTION) == layers(methods.METHODS)
    assert choices(SEGMENTATION) >= choices({name: {} for name in presets.METHODS})


def test_the_default_step_lowers_with_pixels_and_adds_nothing_by_scatter():
    adapter = methods.make_adapter()
    frame = skipped_frame(SPEC)._replace(motion=PixelMotion.unknown(), view=np.int8(0))
    state = jax.eval_shape(lambda: adapter.init(SPEC))
    jax.export.export(adapter.step, platforms=("cuda", "tpu"))(state, frame)
    program = str(jax.make_jaxpr(adapter.step)(state, frame))
    assert "scatter-max" in program and not re.search(r":f32\S* = scatter-add", program)
