"""transformers' detectors behind trust-jax's output format: the oracle in tests, and the peer."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import transformers

_TIMM_TO_TRANSFORMERS = [
    (r"conv_encoder\.model", "model"),
    (r"model\.conv1", "model.embedder.embedder.convolution"),
    (r"model\.bn1", "model.embedder.embedder.normalization"),
    (r"layer(\d)\.(\d+)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers.{match[2]}"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"out_proj", "o_proj"),
    (r"\.fc(\d)", r".mlp.fc\1"),
]


class Answer(NamedTuple):
    """The computed fields of `FrameOutputs`, and Grounding DINO's proposal scores."""

    boxes: np.ndarray
    scores: np.ndarray
    class_probs: np.ndarray
    features: np.ndarray
    class_embeddings: np.ndarray
    proposal_scores: np.ndarray


class ReferenceDetector:
    """Runs a checkpoint folder with transformers' processor and model, in float32."""

    def __init__(self, folder: Path, classes: list[str], device: str = "cpu") -> None:
        self.classes, self.device = classes, device
        config = json.loads((folder / "config.json").read_bytes())
        self.is_detr = config["model_type"] == "detr"
        if self.is_detr:
            self.images = transformers.DetrImageProcessorPil.from_pretrained(folder)
            model = _load_detr(folder, config)
        else:
            self.images = transformers.GroundingDinoImageProcessorPil.from_pretrained(folder)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            self.text, self.spans = _tokenise(self.tokenizer, classes)
            model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
        self.model = model.to(device, torch.float32).eval()

    def save(self, folder: Path) -> None:
        """Writes the model and its processor as `from_pretrained` reads them without timm."""
        self.model.save_pretrained(folder)
        self.images.save_pretrained(folder)
        if not self.is_detr:
            self.tokenizer.save_pretrained(folder)

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> Answer:
        inputs = self.images(image, return_tensors="pt", input_data_format="channels_last")
        if self.is_detr:
            outputs = self.model(**inputs.to(self.device))
            labels = {label: row for row, label in self.model.config.id2label.items()}
            rows = [labels[name] for name in self.classes]
            logits, scores = outputs.logits[0, :, rows], outputs.logits[0].softmax(-1)[:, rows]
            embeddings = self.model.class_labels_classifier.weight[rows]
            proposal_scores = torch.zeros(0)
        else:
            outputs = self.model(**inputs.to(self.device), **self.text.to(self.device))
            logits = torch.stack([outputs.logits[0, :, span].amax(-1) for span in self.spans], -1)
            scores, text = logits.sigmoid(), outputs.encoder_last_hidden_state_text[0]
            embeddings = torch.stack([text[span].mean(0) for span in self.spans])
            proposal_scores = outputs.enc_outputs_class[0].amax(-1)
        height, width, _ = image.shape
        boxes = transformers.image_transforms.center_to_corners_format(outputs.pred_boxes[0])
        fields = (
            boxes * boxes.new_tensor([width, height, width, height]),
            scores.amax(-1),
            logits.softmax(-1),
            outputs.last_hidden_state[0],
            embeddings,
            proposal_scores,
        )
        return Answer(*(field.float().cpu().numpy() for field in fields))


def _tokenise(
    tokenizer: transformers.PreTrainedTokenizerBase, classes: list[str]
) -> tuple[transformers.BatchEncoding, list[slice]]:
    spans, start = [], 1
    for name in classes:
        length = len(tokenizer.tokenize(name.lower()))
        spans.append(slice(start, start + length))
        start += length + 1
    return tokenizer(". ".join(classes).lower() + ".", return_tensors="pt"), spans


def _load_detr(folder: Path, config: dict) -> transformers.DetrForObjectDetection:
    if config.get("backbone_config"):
        return transformers.DetrForObjectDetection.from_pretrained(folder)
    # The published checkpoint asks for timm. The same tensors fit transformers' own ResNet.
    backbone = {"backbone": None, "backbone_config": {"model_type": "resnet", "out_indices": [4]}}
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(**config | backbone))
    tensors = {}
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        for pattern, replacement in _TIMM_TO_TRANSFORMERS:
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    model.load_state_dict(tensors)
    return model
