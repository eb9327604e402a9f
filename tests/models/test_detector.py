import subprocess
import sys
import textwrap

import chex
import jax
import numpy as np
import pytest

from experiments.accelerators.programs import as_on_an_accelerator
from experiments.random_checkpoints import write_random_checkpoint
from trust_jax.errors import InputError
from trust_jax.filters.arrays import stack
from trust_jax.models.detector import load_detector


@pytest.fixture(scope="module")
def detr(checkpoint):
    return load_detector(checkpoint("small-detr"))


def test_detr_reports_its_real_labels_by_default(detr):
    assert detr.spec.class_names == ("person", "car", "traffic light", "truck")


def test_a_cpu_takes_one_frame_at_a_time(detr):
    assert (detr.batch_size == 1) == (jax.default_backend() == "cpu")


def test_detr_labels_match_in_any_case_and_come_back_as_typed(checkpoint):
    detector = load_detector(checkpoint("small-detr"), ["Traffic Light", "person"])
    assert detector.spec.class_names == ("Traffic Light", "person")
    assert detector.network.class_rows[...].tolist() == [4, 1]


def test_outputs_carry_the_frames_size_and_time(detr, image):
    timed, untimed, late = detr(image, 1.5), detr(image), detr(image, 1e7 + 1 / 30)
    assert float(late.time) + float(late.time_remainder) == pytest.approx(1e7 + 1 / 30, abs=1e-6)
    assert timed.image_size.tolist() == [117, 77]
    assert timed.time == 1.5 and np.isnan(untimed.time) and timed.observed


@pytest.mark.parametrize(("shape", "tile_size"), [("small-detr", 77), ("small", None)])
def test_a_batch_equals_its_frames_one_at_a_time(checkpoint, image, shape, tile_size):
    with as_on_an_accelerator():
        detector = load_detector(checkpoint(shape), ["car", "truck"], size=58, tile_size=tile_size)
        frames = [detector.prepare(image, 0.0), detector.prepare(255 - image, 0.5)]
        batch, alone = detector.infer_batch(frames), stack(map(detector.infer, frames))
    assert detector.batch_size > 1 and np.abs(np.diff(alone.scores, axis=0)).max() > 1e-3
    chex.assert_trees_all_close(batch, alone, rtol=1e-4, atol=1e-4)


def test_a_call_under_jit_does_not_spoil_later_calls(checkpoint, image):
    detector = load_detector(checkpoint("small-detr"))
    for _ in range(2):
        shapes = jax.eval_shape(lambda: detector(image))
    assert shapes.boxes.shape == (20, 4)


def test_float32_asks_accelerators_for_full_precision(detr, image):
    program = jax.jit(detr.infer).lower(detr.prepare(image)).as_text().splitlines()
    products = [line for line in program if "dot_general" in line or ".convolution" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ("small-detr", {"classes": ["trafic light"]}, "Nearest: 'traffic light'"),
        ("small-detr", {"classes": ["N/A"]}, "Unknown class 'N/A'"),
        ("small", {}, "needs the classes"),
        ("small", {"classes": []}, "must be a list of names"),
        ("small", {"classes": "car"}, "must be a list of names"),
        ("small", {"classes": 80}, "must be a list of names"),
        ("small", {"classes": ["caf\udce9"]}, "not valid Unicode. Give it in UTF-8"),
        ("small", {"classes": ["car", " "]}, "not blank"),
        ("small", {"classes": ["car", 3]}, "must be text"),
        ("small", {"classes": ["car", "bus", "Car "]}, "'car' and 'Car ' are the same"),
        ("small", {"classes": ["car " * 254]}, "'car car .* takes 255 tokens, .* room for 254"),
        ("small", {"classes": [f"{'car ' * 130}{i}" for i in range(513)]}, "limit is 512 prompts"),
        ("small", {"classes": list(map(str, range(16_385)))}, "the limit is 16,384"),
        ("small", {"classes": ["car"], "tile_size": 0}, "tile_size must be a whole number from 32"),
        ("small", {"classes": ["car"], "dtype": "float16"}, "dtype must be one of"),
        ("small", {"classes": ["car"], "size": 0}, "size must be a whole number from 32"),
        ("small", {"classes": ["car"], "size": 480.0}, "size must be a whole number"),
    ],
)
def test_bad_arguments(checkpoint, shape, arguments, message):
    with pytest.raises(InputError, match=message):
        load_detector(checkpoint(shape), **arguments)


def test_an_image_with_fewer_cells_than_queries(tmp_path):
    detector = load_detector(write_random_checkpoint(tmp_path, num_queries=100), ["car"])
    with pytest.raises(InputError, match=r"^At 160x3 .* fewer than the model's 100 queries"):
        detector(np.zeros((3, 160, 3), np.uint8))


def test_runs_on_the_frames_device_without_torch_or_transformers(checkpoint):
    script = f"""
        import sys, jax, numpy as np, trust_jax
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_platforms", "cpu")
        trust_jax.load_detector({str(checkpoint("small"))!r}, ["car"])
        detector = trust_jax.load_detector({str(checkpoint("small-detr"))!r})
        frame = jax.device_put(detector.prepare(np.zeros((40, 50, 3), np.uint8)), jax.devices()[1])
        assert detector.infer(frame).boxes.device == jax.devices()[1]
        assert not {{"torch", "transformers"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
