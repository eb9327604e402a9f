"""The loader takes what `save_pretrained` writes, and refuses anything it cannot account for."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from experiments.reference_detector import ReferenceDetector
from tests.models.helpers import assert_same_parameters, rewrite_tensors
from trust_jax.errors import InputError
from trust_jax.models.checkpoint import ModelCheckpoint
from trust_jax.models.detector import load_detector

BIAS = "model.input_projection.bias"


def refusal(folder, classes=("car",)):
    with pytest.raises(InputError) as raised:
        load_detector(folder, classes)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {name: t[name] for name in t if name != BIAS}, f"{BIAS} is missing"),
        (lambda t: t | {"model.extra.weight": t[BIAS]}, "such as model.extra.weight"),
        (lambda t: t | {BIAS: t[BIAS][:-1]}, "[63], but config.json implies floats of shape [64]"),
        (lambda t: t | {BIAS: t[BIAS].astype(np.int8)}, f"{BIAS} is I8"),
        (lambda t: t | {BIAS: t[BIAS] * np.nan}, f"{BIAS} holds NaN"),
    ],
)
def test_bad_tensors_are_named(edited, change, message):
    assert message in refusal(rewrite_tensors(edited("small-detr"), change))


def test_class_embeddings_that_overflow_are_refused(edited):
    name = "model.text_backbone.embeddings.LayerNorm.weight"
    folder = rewrite_tensors(edited("small"), lambda t: t | {name: t[name] * 1e38})
    assert "embeddings are not finite" in refusal(folder)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("small-detr", {"model_type": "bert"}, "model_type='bert' is not supported"),
        ("small-detr", {"dilation": True}, "dilation=True is not supported"),
        ("small-detr", {"backbone_config": {"layer_type": "basic"}}, "layer_type='basic'"),
        ("small-detr", {"d_model": "64"}, "d_model='64' is not valid"),
        ("small-detr", {"encoder_layers": 0}, "encoder_layers=0 is not valid"),
        ("small-detr", {"encoder_layers": 10**12}, "model.encoder.layers.2.self_attn.q_proj"),
        ("small-detr", {"num_queries": 10**12}, "query_position_embeddings.weight is F32 [20, 64]"),
        ("small-detr", {"encoder_layers": 1}, "such as model.encoder.layers.1."),
        ("small-detr", {"encoder_attention_heads": 5}, "64 among 5 attention heads"),
        ("small-detr", {"id2label": {"0": "car", "2": "bus"}}, "without a gap"),
        ("small", {"layer_norm_eps": np.nan}, "layer_norm_eps=nan is not valid"),
        ("small", {"two_stage": False}, "two_stage=False is not supported"),
        ("small", {"position_embedding_type": "learned"}, "'learned' is not supported"),
        ("small", {"backbone_config": {"model_type": "resnet"}}, "model_type='resnet'"),
        ("small", {"text_config": {"hidden_act": "relu"}}, "text_config: hidden_act='relu'"),
        ("small", {"text_config": {"vocab_size": 500}}, "needs word 1012"),
        ("small", {"decoder_bbox_embed_share": False}, "bbox_embed.1.layers.0.weight is missing"),
    ],
)
def test_unsupported_options_are_named(edited, shape, options, message):
    assert message in refusal(edited(shape, **options))


@pytest.mark.parametrize(
    "name", ["config.json", "processor_config.json", "tokenizer.json", "model.safetensors"]
)
def test_truncated_files_are_named(edited, name):
    path = edited("small") / name
    path.write_bytes(path.read_bytes()[:-20])
    assert name in refusal(path.parent)


def test_a_small_file_that_claims_a_huge_tensor_is_refused(edited):
    path = edited("small-detr") / "model.safetensors"
    header = json.dumps({BIAS: {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode())
    assert f"Cannot read {path}" in refusal(path.parent)


@pytest.mark.parametrize("text", ["", "[]", "[" * 100_000], ids=["empty", "list", "nested"])
def test_a_config_that_is_no_json_object_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert "config.json" in refusal(tmp_path)


def test_pickles_are_refused(edited):
    folder = edited("small-detr")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "Pickled weights" in refusal(folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision_equals_its_float32_copy(edited, dtype):
    folder = edited("small-detr")
    model = transformers.DetrForObjectDetection.from_pretrained(folder).to(dtype).float()
    model.save_pretrained(folder)
    whole = load_detector(folder)
    (folder / "model.safetensors").unlink()
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")

    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_same_parameters(load_detector(folder), whole)


@pytest.mark.parametrize("shape", ["small", "small-detr"])
def test_the_names_of_transformers_5_load_too(checkpoint, edited, shape):
    folder = edited(shape)
    ReferenceDetector(folder, ["car"]).model.save_pretrained(folder, save_original_format=False)
    assert b"o_proj" in (folder / "model.safetensors").read_bytes()
    assert_same_parameters(*(load_detector(path, ["car"]) for path in (folder, checkpoint(shape))))


def test_a_trainer_s_folder_without_image_settings_says_what_to_save(edited):
    (path := edited("small-detr") / "preprocessor_config.json").unlink()
    assert "Save the image processor" in refusal(path.parent)


@pytest.mark.parametrize("shape", ["small", "small-mm"])
@pytest.mark.parametrize("prefix", ["", "model.decoder."])
def test_tied_heads_may_be_stored_under_either_name(checkpoint, edited, shape, prefix):
    def moved(name):
        head = name.removeprefix("model.decoder.")
        return prefix + head if head.startswith(("bbox_embed", "class_embed")) else name

    folder = rewrite_tensors(edited(shape), lambda t: {moved(name): t[name] for name in t})
    detector, original = (load_detector(path, ["car"]) for path in (folder, checkpoint(shape)))
    assert_same_parameters(detector, original)
    assert detector.network.logit_bias == original.network.logit_bias


def test_a_folder_s_revision_follows_its_contents_and_not_its_place(checkpoint, edited):
    folder = edited("small-detr")
    shutil.copy(checkpoint("small-detr") / "config.json", folder)
    (folder / "notes.txt").write_text("Not part of the model.")
    revisions = [load_detector(folder).origin.revision]
    assert revisions == [ModelCheckpoint(checkpoint("small-detr")).revision]

    rewrite_tensors(folder, lambda t: t | {BIAS: t[BIAS] + 1})
    revisions.append(ModelCheckpoint(folder).revision)
    (folder / "preprocessor_config.json").write_text("{}")
    assert len({*revisions, ModelCheckpoint(folder).revision}) == 3
