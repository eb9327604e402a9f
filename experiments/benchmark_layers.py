"""Times each part of the networks, as a share of this machine's peak for matrix products.

    python -m experiments.benchmark_layers [--models=facebook/detr-resnet-50,tiny]

The peak is that of one large product in XLA. A part's work is the products that it really makes,
so Winograd's convolutions count for less than direct ones would.
"""

import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax.extend import core
from tabulate import tabulate

from experiments import timing
from experiments.benchmark_detectors import CLASSES, prepare
from trust_jax import load_detector
from trust_jax.models.detr import Detr

Part = tuple[str, Callable[[Any, Any], Any]]
"""A name, and a function of the network and of the last part's result."""

_PEAK_SIDE = 2048


def count_operations(jaxpr: core.Jaxpr) -> int:
    """Two for each multiplication in a product or a convolution. XLA's count omits loops."""
    total = 0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right, result = (x.aval for x in (*equation.invars, *equation.outvars))
            if name == "dot_general":
                terms = math.prod(left.shape[axis] for axis in settings["dimension_numbers"][0][0])
            else:
                terms = right.size // right.shape[settings["dimension_numbers"].rhs_spec[0]]
            total += 2 * terms * result.size
        inner = sum(map(count_operations, core.jaxprs_in_params(settings)))
        total += settings.get("length", 1) * inner
    return total


def _detr_parts(network: Any) -> Iterator[Part]:
    def stage(start: int, end: int) -> Callable[[Any, Any], Any]:
        def run(network: Any, x: Any) -> Any:
            for block in network.backbone.blocks[start:end]:
                x = block(x)
            return x

        return run

    yield "Stem", lambda network, x: network.backbone.embed(x)
    blocks = network.backbone.blocks
    starts = [index for index, block in enumerate(blocks) if block.projects]
    for number, ends in enumerate(zip(starts, [*starts[1:], len(blocks)], strict=True), 1):
        yield f"ResNet stage {number}", stage(*ends)
    yield "Transformer", lambda network, x: network.query_features(network.projection(x))


def _grounding_dino_parts() -> Iterator[Part]:
    pyramid = None

    def tokenise(network: Any, image: Any) -> Any:
        nonlocal pyramid  # It is static, so it cannot pass between compiled parts.
        *_, pyramid = tokens = network.tokenise(image)
        return tokens._replace(pyramid=None)

    def encode(network: Any, tokens: Any) -> Any:
        return network.encode(tokens._replace(pyramid=pyramid), 0)._replace(pyramid=None)

    def decode(network: Any, memory: Any) -> Any:
        return network.answer(memory._replace(pyramid=pyramid), 0)

    yield from (("Swin and neck", tokenise), ("Encoder", encode), ("Decoder", decode))


def measure(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """Returns the result, the operations in billions, and the seconds."""
    traced = jax.jit(function).trace(*arguments)
    compiled = traced.lower().compile()
    result = jax.block_until_ready(compiled(*arguments))
    timed = timing.median_timing(
        lambda: jax.block_until_ready(compiled(*arguments)), flags.FLAGS.repeats
    )
    return result, count_operations(traced.jaxpr.jaxpr) / 1e9, timed.seconds


def product_speed(given: Any, summed: Any) -> float:
    """Billions of operations a second."""
    matrix = jnp.ones((_PEAK_SIDE, _PEAK_SIDE), given)
    _, work, seconds = measure(
        lambda a, b: jnp.dot(a, b, preferred_element_type=summed), matrix, matrix
    )
    return work / seconds


def main(_: list[str]) -> None:
    kinds = {"float32": jnp.float32, "bfloat16": jnp.float32, "int8": jnp.int32}
    peaks = {name: product_speed(name, summed) for name, summed in kinds.items()}
    speeds = ", ".join(f"{peak:.0f} in {name}" for name, peak in peaks.items())
    print(f"{timing.describe_machine()}. Billions of operations a second: {speeds}.")
    for model in flags.FLAGS.models:
        with tempfile.TemporaryDirectory() as folder:
            image = timing.in_fresh_process(prepare, model, Path(folder, "model"), (1280, 800))
            detector = load_detector(Path(folder, "model"), CLASSES)
        network, rows = detector.network, []
        x = detector.preprocessor.normalise(jnp.asarray(detector.prepare(image).pixels))
        is_detr = isinstance(network, Detr)
        for name, part in _detr_parts(network) if is_detr else _grounding_dino_parts():
            x, *cost = measure(part, network, x)
            rows.append([name, *cost])
        rows.append(["All", *np.sum([row[1:] for row in rows], axis=0)])
        rows = [[*row, f"{row[1] / row[2] / peaks['float32']:.0%}"] for row in rows]
        header = [model, "GFLOP", "Seconds", "Share of the peak"]
        print(f"\n{tabulate(rows, header, 'pipe', ('', '.0f', '.2f'))}", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("models", ["facebook/detr-resnet-50", "tiny"], "What to time.")
    flags.DEFINE_integer("repeats", 5, "Timed calls, after the first.", lower_bound=1)
    app.run(main)
