import json
import string
import sys

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
import transformers

import trust_jax
from experiments.random_checkpoints import randomise
from tests.fakes import squares, write_video
from trust_jax import GRADED, SATURATING, InputError, ScoreScale, load_detector
from trust_jax.models.checkpoint import ModelCheckpoint
from trust_jax.models.torch_detector import load_torch_detector
from trust_jax.types import Origin

LABELS = {"id2label": dict(enumerate(["person", "dog", "car"]))}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 16}
OWL = ScoreScale(0.05, 0.1, 0.5, 0)
SQUARE = {"height": 64, "width": 64}
REAL_TIME = LABELS | {
    "encoder_in_channels": [16, 16, 16],
    "encoder_hidden_dim": 16,
    "encoder_ffn_dim": 16,
    "d_model": 16,
    "decoder_in_channels": [16, 16, 16],
    "decoder_ffn_dim": 16,
    "decoder_layers": 2,
    "num_queries": 20,
    "backbone_config": {
        "model_type": "rt_detr_resnet",
        "embedding_size": 8,
        "hidden_sizes": [16] * 4,
        "depths": [1] * 4,
        "out_indices": [2, 3, 4],
    },
}
CONFIGS = {
    "rt_detr": REAL_TIME,
    "d_fine": REAL_TIME,
    "yolos": LABELS | LAYERS | {"image_size": [64, 64], "num_detection_tokens": 20},
    "owlv2": {
        "text_config": LAYERS | {"vocab_size": 60},
        "vision_config": LAYERS | {"image_size": 64},
        "projection_dim": 16,
    },
}


def processor_for(kind):
    if kind == "yolos":
        return transformers.YolosImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 128})
    if kind != "owlv2":
        return transformers.RTDetrImageProcessorPil(size=SQUARE)
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words = {word: i for i, word in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(words, [], pad_token="!", model_max_length=16)
    return transformers.Owlv2Processor(transformers.Owlv2ImageProcessorPil(size=SQUARE), tokenizer)


def write(folder, kind):
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(CONFIGS[kind])))
    auto = transformers.AutoModelForObjectDetection
    model = transformers.AutoModelForZeroShotObjectDetection if kind == "owlv2" else auto
    model = model.from_config(config).eval()
    randomise(model, torch.Generator().manual_seed(0))
    if kind == "yolos":  # Every query has the same best label, which must be a requested one.
        model.class_labels_classifier.layers[-1].bias.data[2] += 2
    model.save_pretrained(folder)
    processor_for(kind).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "scale"),
    [("rt_detr", GRADED), ("d_fine", GRADED), ("yolos", SATURATING), ("owlv2", OWL)],
)
def test_each_box_is_one_of_the_networks_queries(tmp_path, image, kind, scale):
    model, classes = write(tmp_path, kind), ["Car", "person"]
    detector = load_detector(tmp_path, classes)
    assert (detector.spec.class_names, detector.spec.score_scale) == (tuple(classes), scale)
    found = detector(image, 1.5)

    text = {"text": [classes]} if kind == "owlv2" else {}
    with torch.no_grad():
        raw = model(**processor_for(kind)(PIL.Image.fromarray(image), return_tensors="pt", **text))
    probs = raw.logits[0].softmax(-1) if kind == "yolos" else raw.logits[0].sigmoid()
    probs = probs.numpy()[:, [0, 1] if text else [2, 0]]
    size = [max(image.shape)] * 2 if text else image.shape[1::-1]  # OWLv2 pads to a square.
    centres, sizes = np.split(raw.pred_boxes[0].numpy() * np.tile(size, 2), 2, axis=1)
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
    rows = np.flatnonzero(found.scores)
    assert len(rows) > 3
    for row in rows:
        is_same = abs(probs[:, found.class_probs[row].argmax()] - found.scores[row]) < 1e-4
        assert (abs(boxes[is_same] - found.boxes[row]).max(axis=1) < 0.05).any()


def test_detr_agrees_with_the_flax_port(checkpoint, image):
    folder = checkpoint("small-detr")
    ours = load_detector(folder, size=64)(image)
    theirs = load_torch_detector(ModelCheckpoint(folder), None, Origin(size=64))(image)
    rows = np.flatnonzero(theirs.scores)
    queries = abs(theirs.boxes[rows, None] - np.asarray(ours.boxes)).max(axis=-1).argmin(axis=1)
    assert len(set(queries)) == len(rows) > 3
    np.testing.assert_allclose(theirs.boxes[rows], ours.boxes[queries], atol=0.05)
    np.testing.assert_allclose(theirs.scores[rows], ours.scores[queries], atol=1e-3)
    assert (theirs.class_probs[rows].argmax(1) == ours.class_probs[queries].argmax(1)).all()


def test_a_missing_extra_is_one_line_before_anything_is_written(edited, tmp_path, monkeypatch):
    folder = edited("small-detr", model_type="yolos")
    video = write_video(tmp_path / "video.mp4", squares(1))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"^[^\n]*pip install 'trust-jax\[torch\]'$"):
        trust_jax.detect(video, folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_run_is_refused(tmp_path):
    def refusal(*classes, **options):
        with pytest.raises(InputError) as error:
            load_detector(tmp_path, classes or None, **options)
        assert "\n" not in str(error.value)
        return str(error.value)

    write(tmp_path, "rt_detr")
    assert "Nearest: 'car'" in refusal("cra")
    assert "without tiles" in refusal(tile_size=64)
    assert "cannot run" in refusal(size=50)
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    safetensors.torch.save_file({k: v for k, v in tensors.items() if "enc_score" not in k}, path)
    assert "enc_score_head.bias is missing" in refusal()
    path.unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert "never read" in refusal()
    index = {"weight_map": dict.fromkeys(tensors, "pytorch_model.bin")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "never read" in refusal()


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    write(tmp_path, "yolos")
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    classes = "AutoConfig", "AutoModelForObjectDetection", "AutoImageProcessor"
    for path in tmp_path / "config.json", tmp_path / "preprocessor_config.json":
        own = {"auto_map": dict.fromkeys(classes, "own.Own")}
        path.write_text(json.dumps(json.loads(path.read_text()) | own))
    assert load_detector(tmp_path).spec.class_names == ("person", "dog", "car")
