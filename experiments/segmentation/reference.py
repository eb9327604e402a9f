"""Inference, TENT and TTAP on transformers' SegFormer: the tests' oracle and benchmark's peer."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from experiments.random_checkpoints import randomise

transformers.logging.disable_progress_bar()

SHAPES: dict[str, dict[str, Any]] = {
    "b0": {},
    "b5": {
        "hidden_sizes": [64, 128, 320, 512],
        "depths": [3, 6, 40, 3],
        "decoder_hidden_size": 768,
    },
    # For tests.
    "small": {"hidden_sizes": [8, 16, 20, 24], "depths": [2, 1, 3, 1], "decoder_hidden_size": 12},
    "two-stage": {
        "num_encoder_blocks": 2,
        "hidden_sizes": [16, 24],
        "depths": [1, 2],
        "num_attention_heads": [1, 2],
        "sr_ratios": [2, 1],
        "patch_sizes": [7, 3],
        "strides": [4, 2],
        "mlp_ratios": [2, 2],
        "decoder_hidden_size": 16,
    },
}


def write_random_segformer(
    folder: Path, shape: str, size: tuple[int, int], classes: int = 19
) -> Path:
    """Saves a model of one of `SHAPES`, with every tensor random, that runs at (width, height)."""
    options: dict[str, Any] = {**SHAPES[shape], "num_labels": classes}
    config = transformers.SegformerConfig(**options)
    model = transformers.SegformerForSemanticSegmentation(config)
    randomise(model, torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    sides = {"width": size[0], "height": size[1]}
    transformers.SegformerImageProcessorPil(size=sides).save_pretrained(folder)
    return folder


class Inference:
    """Call it on an image to get the mask. Subclasses learn as they do."""

    def __init__(self, folder: Path, *, device: str = "cpu") -> None:
        self.model = transformers.SegformerForSemanticSegmentation.from_pretrained(folder)
        self.model.to(device).eval().requires_grad_(False)
        self.processor = transformers.SegformerImageProcessorPil.from_pretrained(folder)
        self.loss = 0.0

    def __call__(self, image: np.ndarray) -> np.ndarray:
        logits = self.step(self.pixels(image)).detach()
        mask = _resized(logits, image.shape[:2]).max(1).indices[0]  # Quicker than argmax.
        return mask.byte().cpu().numpy()

    def pixels(self, image: np.ndarray) -> Tensor:
        return self.processor(image, return_tensors="pt").pixel_values.to(self.model.device)

    @torch.inference_mode()
    def step(self, pixels: Tensor) -> Tensor:
        return self.model(pixels).logits


class Tent(Inference):
    def __init__(self, folder: Path, learning_rate: float = 1e-3, *, device: str = "cpu") -> None:
        super().__init__(folder, device=device)
        norm = self.model.decode_head.batch_norm.train().requires_grad_()
        self.optimiser = torch.optim.Adam(norm.parameters(), learning_rate, fused=True)

    def step(self, pixels: Tensor) -> Tensor:
        logits = self.model(pixels).logits
        log_probs = _resized(logits, pixels.shape[2:]).log_softmax(1)
        self.loss = _descend(self.optimiser, -(log_probs.exp() * log_probs).sum(1).mean())
        return logits


class Ttap(Inference):
    """`prompts` are the first values, named and laid out as in a prompt file."""

    def __init__(
        self,
        folder: Path,
        prompts: Mapping[str, np.ndarray],
        learning_rate: float = 1e-6,
        *,
        device: str = "cpu",
    ) -> None:
        super().__init__(folder, device=device)
        self.student = _Prompted(self.model, prompts).to(device)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(".attention." in name)
        pairs = zip(self.student.parameters(), self.teacher.parameters(), strict=True)
        self.trained, self.averaged = zip(*(p for p in pairs if p[0].requires_grad), strict=True)
        self.optimiser = torch.optim.AdamW(
            self.trained, learning_rate, weight_decay=1e-5, fused=True
        )

    def step(self, pixels: Tensor) -> Tensor:
        frequencies, size = _high_frequencies(pixels), pixels.shape[2:]
        logits = self.teacher(pixels, frequencies)
        target = (_resized(logits, size) / 0.5).softmax(1)
        log_probs = _resized(self.student(pixels, frequencies), size).log_softmax(1)
        self.loss = _descend(self.optimiser, -(target * log_probs).mean())
        with torch.no_grad():
            torch._foreach_lerp_(self.averaged, self.trained, 0.01)
        return logits


class _Prompted(nn.Module):
    def __init__(self, model: Any, prompts: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.model = model
        self.prompts = nn.ParameterDict(
            {name.replace(".", "/"): torch.tensor(np.array(v)) for name, v in prompts.items()}
        )

    def forward(self, x: Tensor, frequencies: Tensor) -> Tensor:
        p, outputs = self.prompts, []
        for i, stage in enumerate(self.model.segformer.stages):
            like = stage.patch_embeddings.proj
            kernel, bias = p[f"stem/{i}/proj/kernel"].permute(3, 2, 0, 1), p[f"stem/{i}/proj/bias"]
            maps = functional.conv2d(frequencies, kernel, bias, like.stride, like.padding)
            norm = p[f"stem/{i}/layer_norm/scale"], p[f"stem/{i}/layer_norm/bias"]
            maps = functional.layer_norm(maps.permute(0, 2, 3, 1), bias.shape, *norm)
            frequencies = maps.permute(0, 3, 1, 2)

            x, height, width = stage.patch_embeddings(x)
            prior = maps.flatten(1, 2) + x @ p[f"down/{i}/kernel"] + p[f"down/{i}/bias"]
            layers = stage.blocks, p[f"per_block/{i}/kernel"], p[f"per_block/{i}/bias"]
            for block, kernel, bias in zip(*layers, strict=True):
                prompt = functional.gelu(prior @ kernel + bias) @ p[f"up/{i}/kernel"]
                x = block(x + prompt + p[f"up/{i}/bias"], height, width)
            x = stage.layer_norm(x).unflatten(1, (height, width)).permute(0, 3, 1, 2).contiguous()
            outputs.append(x)
        return self.model.decode_head(outputs)


def _high_frequencies(pixels: Tensor) -> Tensor:
    height, width = pixels.shape[2:]
    half, y, x = int(math.sqrt(0.25 * height * width) // 2), height // 2, width // 2
    spectrum = torch.fft.fftshift(torch.fft.fft2(pixels), (2, 3))
    spectrum[..., max(y - half, 0) : y + half, max(x - half, 0) : x + half] = 0
    return torch.fft.ifft2(torch.fft.ifftshift(spectrum, (2, 3))).real.abs()


def _resized(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return functional.interpolate(logits, size, mode="bilinear", align_corners=False)


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> float:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()
