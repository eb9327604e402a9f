"""Times the networks alone beside the fastest CPU runtimes, on the same weights and pixels.

    pip install onnx && pip install --no-deps openvino    # --no-deps leaves out its telemetry
    python -m experiments.benchmark_runtimes [--models=facebook/detr-resnet-50,tiny]

OpenVINO and ONNX Runtime run transformers' ONNX export. Everything is in float32, and each runtime
has a fresh process. One that is not installed, or refuses the model, gets a line that says so.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from absl import app, flags
from tabulate import tabulate

from experiments import timing
from experiments.benchmark_detectors import CLASSES, prepare

Network = Callable[[], np.ndarray]
"""Runs on the prepared pixels, and returns each query's centre and size in image sizes."""


def torch_network(folder: Path, image: np.ndarray) -> tuple[Any, Any]:
    """Returns a module from pixels to boxes and logits, with any prompt built in, and its input."""
    import torch
    from transformers.models.grounding_dino import modeling_grounding_dino as modeling

    from experiments.reference_detector import ReferenceDetector

    peer = ReferenceDetector(folder, CLASSES)
    text = {} if peer.is_detr else dict(peer.text)
    if text:  # ONNX has no operators for the prompt's masks, which are constants anyway.
        name = "generate_masks_with_special_tokens_and_transfer_map"
        with mock.patch.object(modeling, name, wraps=getattr(modeling, name)) as spy:
            peer(image[:64, :512])
        masks = getattr(modeling, name)(*spy.call_args.args, **spy.call_args.kwargs)
        mock.patch.object(modeling, name, return_value=masks).start()

    class Module(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = peer.model

        def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            outputs = self.model(pixel_values=pixels, **text)
            return outputs.pred_boxes, outputs.logits

    torch.set_grad_enabled(False)
    return Module().eval(), peer.images(image, return_tensors="pt")["pixel_values"]


def write_onnx(module: Any, pixels: Any, folder: Path) -> None:
    import torch

    path = str(folder / "model.onnx")
    torch.onnx.export(
        module, (pixels,), path, input_names=["pixels"], dynamo=False, opset_version=17
    )


def export(folder: Path, image: np.ndarray) -> None:
    module, pixels = torch_network(folder, image)
    np.save(folder / "pixels.npy", pixels.numpy())
    write_onnx(module, pixels, folder)


def ours(folder: Path, image: np.ndarray) -> Network:
    from trust_jax import load_detector

    detector = load_detector(folder, CLASSES)
    frame = detector.prepare(image)

    def run() -> np.ndarray:
        low, high = np.split(detector.infer(frame).boxes / np.tile(frame.image_size, 2), 2, axis=1)
        return np.hstack([(low + high) / 2, high - low])

    return run


def openvino(folder: Path, image: np.ndarray) -> Network:
    import openvino

    exact = {"INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(folder / "model.onnx", "CPU", exact)
    pixels = np.load(folder / "pixels.npy")
    return lambda: model(pixels)[0][0]


def onnx_runtime(folder: Path, image: np.ndarray) -> Network:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    pixels = np.load(folder / "pixels.npy")
    return lambda: session.run(None, {"pixels": pixels})[0][0]


def torch_compile(folder: Path, image: np.ndarray) -> Network:
    import torch

    module, pixels = torch_network(folder, image)
    compiled = torch.compile(module, options={"freezing": True})
    return lambda: compiled(pixels)[0][0].numpy()


RUNTIMES = {
    "OpenVINO": openvino,
    "ONNX Runtime": onnx_runtime,
    "torch.compile": torch_compile,
}


def measure(load: Callable[..., Network], folder: Path, image: np.ndarray, repeats: int) -> Any:
    """Returns the boxes and the seconds, or else why there are none."""
    try:
        boxes = (network := load(folder, image))()
    except Exception as error:  # Each runtime has its own errors, and some cannot be pickled.
        return f"{type(error).__name__}: {str(error).splitlines()[0][:80]}"
    return boxes, timing.median_timing(network, repeats).seconds


def main(_: list[str]) -> None:
    options = flags.FLAGS
    for model in options.models:
        print(f"\n## {model}\n{timing.describe_machine()}\n", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            image = timing.in_fresh_process(prepare, model, folder, (1280, 800))
            timing.in_fresh_process(export, folder, image)
            arguments = folder, image, options.repeats
            own_boxes, own_seconds = timing.in_fresh_process(measure, ours, *arguments)
            rows: list[list[Any]] = [["trust-jax", own_seconds]]
            for name in options.runtimes:
                result = timing.in_fresh_process(measure, RUNTIMES[name], *arguments)
                if isinstance(result, str):
                    print(f"{name} did not run. {result}\n")
                    continue
                boxes, seconds = result
                error = np.median(np.abs(boxes - own_boxes).max(axis=1))
                rows.append([name, seconds, seconds / own_seconds, error])
        header = ["Runtime", "Seconds", "trust-jax's speed-up", "Median box error, in image sizes"]
        print(tabulate(rows, header, "pipe", floatfmt=".3g"), flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("models", ["facebook/detr-resnet-50", "tiny"], "What to compare.")
    flags.DEFINE_list("runtimes", list(RUNTIMES), "The peers to run.")
    flags.DEFINE_integer("repeats", 3, "Timed frames, after the first.", lower_bound=1)
    app.run(main)
