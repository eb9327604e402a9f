# ruff: noqa: F811 (a test's argument names the fixture that is imported)
import json
import shutil

import jax
import numpy as np
import PIL.Image
import pytest
import safetensors.numpy
import torch
import transformers

from experiments.segmentation.reference import Inference, write_random_segformer
from tests.models.helpers import from_hub, rewrite_tensors
from tests.segmentation.helpers import model, picture  # noqa: F401
from trust_jax import InputError, load_segmenter, make_segmentation_adapter
from trust_jax.data.images import read_image
from trust_jax.models.checkpoint import ModelCheckpoint
from trust_jax.models.segformer import operations
from trust_jax.models.segformer.operations import attend, best_classes, resize_pixels
from trust_jax.models.segmenter import (
    DEFAULT_MODEL,
    PROMPTS_FILE,
    checkpoint_tensors,
    save_segmenter,
)
from trust_jax.segmentation.state import adapted_segmenter
from trust_jax.segmentation.steps import detailed_step


def assert_matches_transformers(folder, image, scratch):
    segmenter, reference = load_segmenter(folder), Inference(folder)
    pixels = reference.pixels(image)
    expected = reference.model.requires_grad_()(pixels).logits[0]
    cotangent = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    expected.backward(cotangent)

    @jax.jit
    @jax.default_matmul_precision("highest")
    def forward_and_back(weights):
        x = pixels[0].permute(1, 2, 0).numpy()
        logits, back = jax.vjp(lambda w: segmenter.spec.layout.build(w)(x), weights)
        return logits, *back(cotangent.numpy())

    logits, gradients = forward_and_back(segmenter.weights)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)
    for parameter in reference.model.parameters():  # Saving gives them the file's names.
        parameter.data = parameter.grad
    reference.model.save_pretrained(scratch)
    desired = safetensors.numpy.load_file(scratch / "model.safetensors")
    actual = checkpoint_tensors(gradients)
    assert actual.keys() == desired.keys()
    for name in desired:
        # A key's bias cancels in the softmax, so its gradient is rounding noise.
        if not name.endswith(("running_mean", "running_var", "tracked", "key.bias")):
            tolerance = 2e-3 * np.abs(desired[name]).max()  # One flipped ReLU costs this much.
            np.testing.assert_allclose(actual[name], desired[name], atol=tolerance, err_msg=name)


def test_logits_and_gradients_match_on_random_weights(tmp_path):
    folder = write_random_segformer(tmp_path / "model", "small", (101, 70))
    assert_matches_transformers(folder, picture(0), tmp_path / "gradients")


def test_the_form_for_accelerators_matches_too(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(operations, "_WEIGHTS_ON_AN_ACCELERATOR", 1000)  # 99 x 20 in two chunks.
    folder = write_random_segformer(tmp_path / "model", "two-stage", (43, 35))
    assert_matches_transformers(folder, picture(0), tmp_path / "gradients")


def test_logits_and_gradients_match_on_trained_weights(shared, tmp_path):
    image = read_image(min((shared / "camvid/dusk/images").iterdir()))
    assert_matches_transformers(shared / "models/segformer-b0-camvid", image, tmp_path)


@pytest.mark.parametrize(
    ("name", "top_row", "tolerance"),
    [
        ("nvidia/segformer-b0-finetuned-ade-512-512", [-4.6310, -5.5232, -6.2356], 1e-3),
        ("nvidia/segformer-b1-finetuned-cityscapes-1024-1024", [-13.5748, -13.9111, -12.65], 0.1),
    ],
)
def test_published_logits(shared, name, top_row, tolerance):
    try:
        segmenter = from_hub(lambda name: load_segmenter(name, size=(512, 512)), name)
    except InputError as error:
        if "Pickled weights" not in str(error):
            raise
        pytest.skip(f"the hub serves {name} only as a pickle")
    preprocessor = segmenter.spec.preprocessor
    pixels = preprocessor.resize(read_image(shared / "formats/000000039769.png"))
    logits = segmenter.network(preprocessor.normalise(pixels))
    np.testing.assert_allclose(logits[0, 0, :3], top_row, atol=tolerance)


def test_the_default_model_matches_transformers(tmp_path):
    segmenter = from_hub(load_segmenter, DEFAULT_MODEL)
    assert segmenter.spec.class_names[:2] == ("road", "sidewalk")
    save_segmenter(segmenter, tmp_path / "model")
    assert_matches_transformers(tmp_path / "model", picture(0), tmp_path / "gradients")


def test_attention_in_chunks_and_its_gradients_match_torch():
    generator = torch.Generator().manual_seed(0)
    query, key, value, cotangent = (
        torch.randn(rows, 2, 4, generator=generator) for rows in (2051, 300, 300, 2051)
    )
    inputs = query, key, value
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.requires_grad_().swapaxes(0, 1) for x in inputs)
    ).swapaxes(0, 1)
    expected.backward(cotangent)
    actual, back = jax.vjp(jax.jit(attend), *(x.detach().numpy() for x in inputs))
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
    for gradient, x in zip(back(cotangent.numpy()), inputs, strict=True):
        np.testing.assert_allclose(gradient, x.grad, atol=1e-5)


@pytest.mark.parametrize("resample", [PIL.Image.BILINEAR, PIL.Image.BICUBIC])
@pytest.mark.parametrize("shape", [(11, 17), (47, 20), (30, 131)])
def test_pixels_are_resized_exactly_as_pillow_does(shape, resample):
    expected = PIL.Image.fromarray(picture(0)).resize(shape[::-1], resample)
    resized = jax.jit(resize_pixels, static_argnums=(1, 2))(picture(0), shape, resample)
    np.testing.assert_array_equal(resized, expected)


@pytest.mark.parametrize("shape", [(53, 31), (4, 5)])
def test_masks_come_from_torchs_bilinear_logits(shape):
    logits = torch.randn(2, 6, 7, 9, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(logits, shape, mode="bilinear").softmax(1).max(1)
    mask, confidence = jax.jit(best_classes, static_argnums=1)(logits.numpy(), shape)
    np.testing.assert_array_equal(mask, expected.indices)
    np.testing.assert_allclose(confidence, expected.values, atol=1e-5)


def test_saving_returns_every_tensor_unchanged(model, tmp_path):
    save_segmenter(load_segmenter(model), tmp_path)
    saved, original = (
        safetensors.numpy.load_file(folder / "model.safetensors") for folder in (tmp_path, model)
    )
    np.testing.assert_equal(saved, original)


def test_the_default_is_fetched_at_its_safetensors_commit(model, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "trust_jax.models.segmenter.ModelCheckpoint",
        lambda _, revision, types: asked.append(revision) or ModelCheckpoint(model, None, types),
    )
    load_segmenter()
    assert len(asked[0]) == 40


def edited(model, tmp_path, file, **options):
    folder = shutil.copytree(model, tmp_path / "copy")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | options))
    return folder


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_fine_tuned_checkpoint_in_half_precision_shards_matches(model, tmp_path, dtype):
    names = {index + 1: name for index, name in enumerate("abcde")}
    tuned = transformers.AutoModelForSemanticSegmentation.from_pretrained(
        model, id2label=names, label2id={name: str(n) for n, name in names.items()}, dtype=dtype
    )
    tuned.save_pretrained(tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    processor = transformers.AutoImageProcessor.from_pretrained(model, do_reduce_labels=True)
    processor.save_pretrained(tmp_path)
    segmenter, reference = load_segmenter(tmp_path), Inference(tmp_path)
    assert (segmenter.spec.class_names, segmenter.spec.zero_is_void) == (tuple("abcde"), True)
    reference.model.float()
    adapter = make_segmentation_adapter("source")
    _, mask = adapter.step(adapter.init(segmenter), picture(0))
    np.testing.assert_array_equal(mask, reference(picture(0)))


def test_one_sigmoid_output_is_two_classes_and_is_saved_as_one(tmp_path):
    folder = write_random_segformer(tmp_path / "model", "two-stage", (40, 24), classes=1)

    def assert_matches(folder, state):
        reference = Inference(folder)
        logits = reference.step(reference.pixels(picture(0)))
        expected = torch.nn.functional.interpolate(logits, (30, 54), mode="bilinear").sigmoid()
        state, (mask, confidence, _) = detailed_step(state, picture(0))
        np.testing.assert_allclose(
            np.where(mask, confidence, 1 - confidence), expected[0, 0], atol=1e-5
        )
        return state, confidence

    adapter = make_segmentation_adapter("tent_bn_fixed", learning_rate=0.1)
    state, before = assert_matches(folder, adapter.init(load_segmenter(folder)))
    save_segmenter(adapted_segmenter(state), tmp_path / "adapted")
    again = load_segmenter(tmp_path / "adapted")
    assert again.spec.class_names == ("background", "LABEL_0")
    assert assert_matches(tmp_path / "adapted", adapter.init(again))[1].mean() > before.mean()


def test_a_model_that_is_never_resized_needs_a_size(model, tmp_path):
    folder = edited(model, tmp_path, "preprocessor_config.json", do_resize=False)
    with pytest.raises(InputError, match="--size"):
        load_segmenter(folder)
    assert load_segmenter(folder, size=(64, 32)).spec.shape == (32, 64)


@pytest.mark.parametrize(
    ("size", "shape"), [(48, (48, 48)), ({"shortest_edge": 48}, (48, 48)), ([24, 40], (24, 40))]
)
def test_each_way_of_saving_the_size_is_read(model, tmp_path, size, shape):
    folder = edited(model, tmp_path, "preprocessor_config.json", size=size)
    assert load_segmenter(folder).spec.shape == shape
    assert load_segmenter(folder, size=(64, 32)).spec.shape == (32, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "detr"}, "model_type"),
        ({"depths": [1, 1]}, "have no place"),
        ({"depths": [1, 3]}, "is missing"),
        ({"strides": [4]}, "each of 2 stages"),
        ({"num_attention_heads": [3, 2]}, "must divide"),
        ({"id2label": {"0": "a", "2": "b"}}, "id2label"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(model, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load_segmenter(edited(model, tmp_path, "config.json", **options))


def test_a_backbone_without_a_head_is_refused(model, tmp_path):
    folder = rewrite_tensors(
        edited(model, tmp_path, "config.json"),
        lambda tensors: {name: t for name, t in tensors.items() if "decode_head" not in name},
    )
    with pytest.raises(InputError, match=r"decode_head.* is missing"):
        load_segmenter(folder)


@pytest.mark.parametrize("size", [(4, 40), (4000, 40), 40, (40.5, 40)])
def test_a_bad_size_is_refused(model, size):
    with pytest.raises(InputError, match="size must be"):
        load_segmenter(model, size=size)


def test_prompts_travel_with_the_model(model, tmp_path):
    prompted = make_segmentation_adapter("svdp").init(load_segmenter(model)).source
    save_segmenter(prompted, tmp_path)
    assert load_segmenter(tmp_path).prompts.keys() == {"offsets"}
    with pytest.raises(InputError, match="trained with svdp prompts"):
        make_segmentation_adapter("ttap").init(load_segmenter(tmp_path))
    with pytest.raises(InputError, match="another network or size"):
        make_segmentation_adapter("source").init(load_segmenter(tmp_path, size=(32, 32)))
    safetensors.numpy.save_file({}, tmp_path / PROMPTS_FILE, {"version": "2", "prompt": "svdp"})
    with pytest.raises(InputError, match="upgrade"):
        load_segmenter(tmp_path)
