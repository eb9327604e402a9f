"""Compiles every network and method for a GPU, without one, and reports what XLA made of each.

python -m experiments.accelerators.compile --card=h100 --only='B0.*steady'

It needs JAX's CUDA plug-in, which docs/accelerators.md installs. Nothing is run.
"""

import functools
import importlib.util
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import flags
from jax.experimental import topologies

from experiments.accelerators import programs
from experiments.accelerators.programs import Program
from experiments.harness import Output, run_program
from experiments.random_checkpoints import write_random_checkpoint
from experiments.segmentation.reference import write_random_segformer
from trust_jax import MODERATE, DetectorSpec, InputError, load_detector, load_segmenter
from trust_jax.detection import methods
from trust_jax.evaluation.report import markdown
from trust_jax.segmentation import presets


class Card(NamedTuple):
    """What XLA must know of a GPU, from NVIDIA's data sheets."""

    name: str
    capability: str
    cores: int
    gigahertz: float
    gibibytes: int
    gigabytes_a_second: int
    l2_mebibytes: int
    shared_kibibytes: int
    threads_per_core: int

    @property
    def description(self) -> str:
        """A `GpuTargetConfigProto`, as text."""
        return f"""
            platform_name: "CUDA"  device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 10 }}
            gpu_device_info {{
                cuda_compute_capability {{ {self.capability} }}
                core_count: {self.cores}  fpus_per_core: 128  clock_rate_ghz: {self.gigahertz}
                device_memory_size: {self.gibibytes << 30}
                memory_bandwidth: {self.gigabytes_a_second * 10**9}
                l2_cache_size: {self.l2_mebibytes << 20}
                shared_memory_per_core: {self.shared_kibibytes << 10}
                shared_memory_per_block_optin: {self.shared_kibibytes - 1 << 10}
                shared_memory_per_block: {48 << 10}
                threads_per_core_limit: {self.threads_per_core}
                threads_per_block_limit: 1024  threads_per_warp: 32
                registers_per_core_limit: 65536  registers_per_block_limit: 65536
                block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
            }}"""


CARDS = {
    "h100": Card(
        "NVIDIA H100 80GB HBM3", "major: 9 feature_extension: ACCELERATED_FEATURES",
        132, 1.98, 80, 3350, 50, 228, 2048,
    ),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", "major: 8 minor: 6", 82, 1.7, 24, 936, 6, 100, 1536),
}  # fmt: skip

_CLASSES = ("person", "car", "truck", "bus", "motorcycle", "bicycle")
_SEGFORMERS = {"b0": (2048, 1024), "b5": (960, 540)}
_COLUMNS = ["Program", "Card", "GiB", "Kernels", "Loops", "Open loops", "Scatters"]


def every_program(scratch: Path) -> Iterator[tuple[str, Callable[[], Program]]]:
    """The networks have their published sizes and random weights."""

    @functools.cache
    def checkpoint(shape: str) -> Path:
        if shape in _SEGFORMERS:
            return write_random_segformer(scratch / shape, shape, _SEGFORMERS[shape])
        names = {"id2label": dict(enumerate(_CLASSES))} if shape == "detr" else {}
        return write_random_checkpoint(scratch / shape, shape, **names)

    def detector(shape: str, dtype: str, batched: bool, tile_size: int | None = None) -> Program:
        loaded = load_detector(checkpoint(shape), _CLASSES, dtype=dtype, tile_size=tile_size)
        return programs.detector_pass(loaded, (1280, 720), batched)

    def segmenter(shape: str, method: str) -> Program:
        return programs.segmentation_step(method, load_segmenter(checkpoint(shape)))

    networks = {"DETR": "detr", "Grounding DINO tiny": "tiny", "Grounding DINO base": "base"}
    for name, shape in (networks | {"MM-Grounding-DINO tiny": "mm-tiny"}).items():
        for dtype in "float32", "bfloat16":
            yield f"{name}, {dtype}", functools.partial(detector, shape, dtype, False)
            yield f"{name}, {dtype}, batch", functools.partial(detector, shape, dtype, True)
    yield "DETR, float32, tiles", functools.partial(detector, "detr", "float32", False, 640)
    spec = DetectorSpec(_CLASSES, 900, 256, MODERATE)
    for method in methods.METHODS:
        yield f"Step, {method}", functools.partial(programs.detection_step, method, spec)
    for shape in _SEGFORMERS:
        for method in presets.METHODS:
            yield f"{shape.upper()}, {method}", functools.partial(segmenter, shape, method)


def compiled_for(card: Card, program: Program) -> Any:
    topology = topologies.get_topology_desc(
        card.name, "cuda", target_config=card.description, topology="1x1x1"
    )
    shapes = program.shapes(jax.sharding.make_single_device_sharding(topology.devices[0]))
    return program.function.lower(*shapes).compile()


def gibibytes(compiled: Any) -> float:
    """All that is on the card during a call: the arguments, the results and the scratch space."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return (held + memory.temp_size_in_bytes) / 2**30


def counts(hlo: str) -> list[int]:
    """Returns the kernels, loops, loops of unknown length and scatters in a compiled program.

    A kernel inside a loop counts once. So does a call of cuBLAS or cuDNN.
    """
    loops = re.findall(r" while\(.*", hlo)
    return [
        len(re.findall(r" (?:fusion|custom-call|sort|fft)\(", hlo)),
        len(loops),
        sum("known_trip_count" not in loop for loop in loops),
        len(re.findall(r" scatter\(", hlo)),
    ]


def measure() -> Output:
    rows = []
    with tempfile.TemporaryDirectory() as scratch, programs.as_on_an_accelerator():
        for name, make in every_program(Path(scratch)):
            if re.search(flags.FLAGS.only, name):
                program = make()
                for card in flags.FLAGS.card:
                    try:
                        compiled = compiled_for(CARDS[card], program)
                        rows.append([name, card, gibibytes(compiled), *counts(compiled.as_text())])
                    except jax.errors.JaxRuntimeError as error:
                        rows.append([name, card, f"Fails: {str(error)[:300]}"])
                    print(*rows[-1], flush=True)
                jax.clear_caches()
    return Output(f"# Compiled, not run\n\n{markdown(_COLUMNS, rows)}", {"rows": rows}, None)


def main() -> None:
    """Sets XLA up before it starts. Autotuning would need the device."""
    if not importlib.util.find_spec("jax_cuda12_plugin"):
        raise InputError("JAX's CUDA plug-in is missing. docs/accelerators.md installs it.")
    (cuda,) = importlib.import_module("nvidia.cuda_nvcc").__path__
    os.environ["XLA_FLAGS"] = (
        f"--xla_gpu_cuda_data_dir={cuda} --xla_gpu_autotune_level=0 {os.getenv('XLA_FLAGS', '')}"
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    measure().write(Path(flags.FLAGS.out, "accelerators"))


if __name__ == "__main__":
    flags.DEFINE_multi_enum("card", list(CARDS), list(CARDS), "What to compile for.")
    flags.DEFINE_string("only", "", "Compile just the programs whose name matches this pattern.")
    flags.DEFINE_string("out", "out/experiments", "The folder for the table and its JSON.")
    run_program("accelerators", main)
