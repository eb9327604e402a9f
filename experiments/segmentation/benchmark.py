"""Times a step, from image to mask, beside the same computation on transformers and torch.

    python -m experiments.segmentation.benchmark --shape=b5 --method=tent --method=ttap

Weights are random, which changes no timing. Each side runs in a process of its own.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from absl import app, flags

from experiments import timing

SIZES = {"b0": ((256, 192), (480, 360)), "b5": ((960, 540), (1920, 1080))}
"""The width and height that the network sees, and the image's: CamVid's and ACDC's."""
PEERS = ("source", "tent", "ttap")
"""The methods that `reference` implements."""
_FIRST_PROMPTS = "first_prompts.safetensors"  # For the peer to start from.

FLAGS = flags.FLAGS


class Measurement(NamedTuple):
    """The first step includes compiling. `mask` is the last step's."""

    first: timing.Timing
    step: timing.Timing
    megabytes: float
    mask: np.ndarray


def write_model(folder: Path, shape: str) -> None:
    from experiments.segmentation.reference import write_random_segformer

    write_random_segformer(folder, shape, SIZES[shape][0])


def measure_ours(folder: Path, shape: str, method: str, repeats: int) -> Measurement:
    import trust_jax

    adapter = trust_jax.make_segmentation_adapter(method)
    state = adapter.init(trust_jax.load_segmenter(folder))
    prompts = {name: np.array(value) for name, value in state.source.prompts.items()}
    safetensors.numpy.save_file(prompts, folder / _FIRST_PROMPTS)

    def step(image: np.ndarray) -> np.ndarray:
        nonlocal state
        state, mask = adapter.step(state, image)
        return np.asarray(mask)

    return _measure(step, shape, repeats)


def measure_peer(folder: Path, shape: str, method: str, repeats: int) -> Measurement:
    import torch

    from experiments.segmentation import reference

    torch.set_flush_denormal(True)  # As XLA does. B5's tiny gradients would slow torch severalfold.
    torch.backends.cudnn.allow_tf32 = False  # Or its float32 convolutions keep only 11 bits.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if method == "ttap":
        prompts = safetensors.numpy.load_file(folder / _FIRST_PROMPTS)
        return _measure(reference.Ttap(folder, prompts, device=device), shape, repeats)
    peer = reference.Tent if method == "tent" else reference.Inference
    return _measure(peer(folder, device=device), shape, repeats)


def _measure(step: Callable[[np.ndarray], np.ndarray], shape: str, repeats: int) -> Measurement:
    width, height = SIZES[shape][1]
    blocks = np.random.default_rng(0).integers(0, 256, (height // 12, width // 12, 3), np.uint8)
    image, masks = blocks.repeat(12, 0).repeat(12, 1), []
    _, first = timing.timed(lambda: step(image))
    later = timing.median_timing(lambda: masks.append(step(image)), repeats)
    return Measurement(first, later, timing.peak_megabytes(), masks[-1])


def _describe(side: str, result: Measurement) -> str:
    return (
        f"  {side:12} {1000 * result.step.seconds:7.0f} ms "
        f"({1000 * result.step.cpu_seconds:.0f} ms of CPU), "
        f"first step {result.first.seconds:.1f} s, peak {result.megabytes:.0f} MB"
    )


def main(_: list[str]) -> None:
    for shape in FLAGS.shape:
        with tempfile.TemporaryDirectory() as folder:
            timing.in_fresh_process(write_model, Path(folder), shape)
            for method in FLAGS.method:
                job = Path(folder), shape, method, FLAGS.repeats or (2 if shape == "b5" else 15)
                ours = timing.in_fresh_process(measure_ours, *job)
                print(f"{shape} {method}", _describe("trust-jax", ours), sep="\n", flush=True)
                if method in PEERS:
                    peer = timing.in_fresh_process(measure_peer, *job)
                    clock, cpu = np.divide(peer.step, ours.step)
                    same = np.mean(ours.mask == peer.mask)
                    print(_describe("transformers", peer))
                    print(f"  {clock:.2f}x ({cpu:.2f}x in CPU); {same:.3%} of the mask is equal")
    print(timing.describe_machine())


if __name__ == "__main__":
    flags.DEFINE_multi_enum("shape", list(SIZES), list(SIZES), "Which SegFormer.")
    flags.DEFINE_multi_string("method", PEERS, "Any method, such as cotta. Three have a peer.")
    flags.DEFINE_integer("repeats", None, "Timed steps. Default: 15 for B0 and 2 for B5.", 1)
    app.run(main)
