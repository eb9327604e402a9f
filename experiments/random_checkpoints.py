"""Writes detector checkpoints with every parameter random, using transformers and no network.

    python -m experiments.random_checkpoints --shape=tiny --out=/tmp/random-tiny

They prove parity and measure speed where the trained weights cannot be downloaded. transformers'
own initialisation would not do: it zeroes whole layers, which would hide mistakes in them.
"""

import re
import string
from pathlib import Path

import torch
import transformers
from absl import app, flags

_MM = {
    "model_type": "mm-grounding-dino",
    "decoder_bbox_embed_share": False,
    "decoder_cls_embed_share": False,
}
_SWIN = {"model_type": "swin", "out_indices": [2, 3, 4]}
_SMALL_SWIN = _SWIN | {"embed_dim": 8, "depths": [2, 1, 3, 1], "num_heads": [1, 2, 2, 4]}
_SMALL_TRANSFORMER = {
    "d_model": 64,
    "num_queries": 20,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_layers": 3,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 40,
}
_SMALL_GROUNDING_DINO = _SMALL_TRANSFORMER | {
    "model_type": "grounding-dino",
    "backbone_config": _SMALL_SWIN,
    "decoder_n_points": 3,
    "text_config": {
        "model_type": "bert",
        "vocab_size": 1200,
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    },
}
SHAPES = {
    # The published sizes.
    "tiny": {"model_type": "grounding-dino"},
    "base": {
        "model_type": "grounding-dino",
        "backbone_config": _SWIN
        | {
            "embed_dim": 128,
            "depths": [2, 2, 18, 2],
            "num_heads": [4, 8, 16, 32],
            "window_size": 12,
        },
    },
    "mm-tiny": _MM,
    "detr": {"model_type": "detr", "backbone_config": {"model_type": "resnet", "out_indices": [4]}},
    # The same structures in miniature.
    "small": _SMALL_GROUNDING_DINO,
    "small-base": _SMALL_GROUNDING_DINO | {"backbone_config": _SMALL_SWIN | {"window_size": 12}},
    "small-mm": _SMALL_GROUNDING_DINO
    | _MM
    | {"backbone_config": _SMALL_SWIN | {"out_indices": [1, 2, 3, 4]}, "num_feature_levels": 5},
    "small-detr": _SMALL_TRANSFORMER
    | {
        "model_type": "detr",
        "id2label": dict(enumerate(["N/A", "person", "car", "N/A", "traffic light", "truck"])),
        "backbone_config": {
            "model_type": "resnet",
            "embedding_size": 8,
            "hidden_sizes": [16, 32, 48, 64],
            "depths": [2, 1, 3, 2],
            "out_indices": [4],
        },
    },
}
_RESIDUAL_OUTPUT = re.compile(r"\.(o_proj|out_proj|output_proj|fc2|output\.dense)\.")
_WORDS = "a bicycle bus car cat door light motorcycle pedestrian person traffic truck"


def write_random_checkpoint(
    folder: Path, shape: str = "small", *, seed: int = 0, **options: object
) -> Path:
    """Saves a model of one of `SHAPES` with its processor. `options` override its config."""
    config = transformers.AutoConfig.for_model(**(SHAPES[shape] | options))
    model = _architecture(config)(config)
    randomise(model, torch.Generator().manual_seed(seed))
    model.save_pretrained(folder)
    short, long = (96, 160) if shape.startswith("small") else (800, 1333)
    size = {"shortest_edge": short, "longest_edge": long}
    if config.model_type == "detr":
        transformers.DetrImageProcessorPil(size=size).save_pretrained(folder)
    else:
        images = transformers.GroundingDinoImageProcessorPil(size=size)
        transformers.GroundingDinoProcessor(images, _tokenizer()).save_pretrained(folder)
    return folder


def _architecture(config: transformers.PreTrainedConfig) -> type[transformers.PreTrainedModel]:
    return getattr(transformers, type(config).__name__.replace("Config", "ForObjectDetection"))


@torch.no_grad()
def randomise(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Draws each tensor at a scale that keeps activations near 1 and scores unsaturated."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("running_var") or (tensor.ndim == 1 and name.endswith("weight")):
            tensor.uniform_(0.7, 1.3, generator=generator)
        elif tensor.ndim < 2:
            tensor.normal_(0, 0.1, generator=generator)
        elif "embeddings.weight" in name or name.endswith("bias_table"):
            tensor.normal_(0, 1, generator=generator)
        else:
            tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
        if _RESIDUAL_OUTPUT.search(name):  # Or every query would converge on the same features.
            tensor *= 0.3
        if "bbox_embed" in name and len(tensor) == 4:  # Trained layers refine boxes by small steps.
            tensor *= 0.2
        if "decoder.layer_norm" in name:  # Logits are dot products over the model's whole width.
            tensor *= len(tensor) ** -0.5


def _tokenizer() -> transformers.BertTokenizer:
    """Spells any ASCII name, and has BERT's ids for the tokens that delimit phrases."""
    characters = string.ascii_lowercase + string.digits
    fixed = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]"}
    fixed |= {1012: ".", 1029: "?"}
    pieces = [*_WORDS.split(), *characters, *(f"##{c}" for c in characters), *string.punctuation]
    free = iter(piece for piece in dict.fromkeys(pieces) if piece not in fixed.values())
    tokens = [fixed.get(index) or next(free, f"[unused{index}]") for index in range(max(fixed) + 1)]
    return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})


if __name__ == "__main__":
    _SHAPE = flags.DEFINE_enum("shape", "tiny", list(SHAPES), "Which model to write.")
    _OUT = flags.DEFINE_string("out", None, "The folder to write.", required=True)
    app.run(lambda _: print(write_random_checkpoint(Path(_OUT.value), _SHAPE.value)))
