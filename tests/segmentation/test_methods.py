# ruff: noqa: F811 (a test's argument names the fixture that is imported)
import functools
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from experiments.segmentation import reference
from tests.segmentation.helpers import labels, model, picture  # noqa: F401
from trust_jax import InputError, load_segmenter, load_state, make_segmentation_adapter, save_state
from trust_jax.models.segmenter import save_segmenter
from trust_jax.segmentation import links, steps
from trust_jax.segmentation.methods import chain
from trust_jax.segmentation.presets import METHODS
from trust_jax.segmentation.state import adapted_segmenter
from trust_jax.segmentation.steps import detailed_step, oracle_step, update


def start(model, method, **settings):
    return make_segmentation_adapter(method, **settings).init(load_segmenter(model))


def run(state, count=2):
    for seed in range(count):
        state, prediction = detailed_step(state, picture(seed))
    return state, prediction


def changed(new, old):
    return {name for name in new if not np.array_equal(new[name], old[name])}


def assert_follows(state, peer):
    for seed in range(4):
        state, prediction = detailed_step(state, picture(seed))
        assert np.mean(prediction.mask == peer(picture(seed))) > 0.999
        assert float(prediction.loss) == pytest.approx(peer.loss, rel=1e-4)
    return state


def test_source_gives_transformers_masks(model):
    assert_follows(start(model, "source"), reference.Inference(model))


def test_tent_follows_torch(model):
    peer = reference.Tent(model, 0.05)
    state = assert_follows(start(model, "tent", learning_rate=0.05), peer)
    weights, norm = state.learned.student.weights, peer.model.decode_head.batch_norm
    assert weights.keys() == {"head.batch_norm.scale", "head.batch_norm.bias"}
    np.testing.assert_allclose(weights["head.batch_norm.scale"], norm.weight.detach(), atol=1e-4)
    saved = adapted_segmenter(state).network.head.moments
    np.testing.assert_allclose(saved.mean, norm.running_mean, atol=1e-5)


def test_ttap_follows_torch(model):
    state = start(model, "ttap", learning_rate=0.01)
    peer = reference.Ttap(model, state.source.prompts, 0.01)
    learned = assert_follows(state, peer).learned
    for ours, theirs in ((learned.student, peer.student), (learned.teacher, peer.teacher)):
        for name, value in ours.prompts.items():
            expected = theirs.prompts[name.replace(".", "/")].detach()
            np.testing.assert_allclose(value, expected, atol=2e-4, err_msg=name)
    assert changed(learned.student.prompts, state.source.prompts) == state.source.prompts.keys()


@pytest.mark.parametrize(("threshold", "takes_average"), [(0.0, False), (1.0, True)])
def test_cottas_gate_chooses_between_the_plain_view_and_the_average(
    model, threshold, takes_average
):
    peer, image, probs = reference.Inference(model), picture(0), []
    for size in ({"width": 40, "height": 24}, {"width": 60, "height": 36}):
        pixels = peer.processor(image, size=size, return_tensors="pt").pixel_values
        for logits in (peer.step(pixels), peer.step(pixels.flip(3)).flip(3)):
            probs.append(
                torch.nn.functional.interpolate(logits, (24, 40), mode="bilinear").softmax(1)
            )
    expected = (sum(probs) / 4 if takes_average else probs[0]).log()
    expected = torch.nn.functional.interpolate(expected, image.shape[:2], mode="bilinear")
    state = start(model, "source", views="four", gate=True, gate_confidence=threshold)
    _, prediction = detailed_step(state, image)
    np.testing.assert_allclose(prediction.confidence, expected.softmax(1).amax(1)[0], atol=1e-5)


@pytest.mark.parametrize("method", ["dept", "dvpt", "univpt"])
def test_prompt_baselines_train_only_their_prompts(model, method):
    state = start(model, method, views="one", learning_rate=0.01)
    after, prediction = run(state, 3)
    chex.assert_trees_all_equal_shapes_and_dtypes(after.learned, state.learned)
    adapted = adapted_segmenter(after)
    assert prediction.loss > 0
    assert not changed(adapted.weights, state.source.weights)
    assert changed(adapted.prompts, state.source.prompts) == adapted.prompts.keys()


def test_svdp_prompts_few_pixels_and_cotta_restores_its_share(model):
    state = start(model, "svdp", views="one", trained="batch_norm", restore_probability=0.5)
    learned = run(state, 1)[0].learned
    assert np.count_nonzero(np.abs(learned.student.prompts["offsets"]).sum(0)) == 1  # Of 960.
    kept = np.concatenate(
        [v != state.source.weights[n] for n, v in learned.student.weights.items()]
    )
    assert 0.2 < kept.mean() < 0.8


def test_augbn_keeps_no_memory(model):
    state = start(model, "augbn")
    after, first = run(state, 1)
    other, _ = detailed_step(after, picture(5))
    _, again = run(other._replace(learned=other.learned._replace(key=state.learned.key)), 1)
    np.testing.assert_array_equal(again.confidence, first.confidence)
    assert not np.allclose(first.confidence, run(start(model, "source"), 1)[1].confidence)


def test_the_oracle_learns_true_labels_and_skips_void(model):
    state = start(model, "tent", learning_rate=0.05)
    truth = np.where(labels(0) == 255, 255, 3)
    for _ in range(30):
        state, prediction = oracle_step(state, picture(0), truth)
    assert np.mean(prediction.mask == 3) > 0.9
    assert oracle_step(state, picture(0), np.full_like(truth, 255))[1].loss == 0
    assert oracle_step(state, picture(0), truth, 0.0)[1].loss == pytest.approx(
        run(state, 1)[1].loss
    )


@pytest.mark.parametrize("method", ["tent", "ttap", "steady"])
def test_a_step_that_is_not_finite_changes_nothing(model, method):
    state, _ = run(start(model, method))
    name = "head.linear_fuse.kernel"
    broken = state.source.weights | {name: state.source.weights[name] * jnp.inf}
    state = state._replace(source=state.source._replace(weights=broken))
    after, prediction = detailed_step(state, picture(7))
    assert np.isnan(prediction.loss)
    chex.assert_trees_all_equal(after.learned, state.learned)


def test_numbers_and_picture_sizes_do_not_recompile_the_network(model):
    state, _ = run(start(model, "tent"))
    compiled = update._cache_size()
    run(start(model, "tent", learning_rate=0.3, source_weight=0.5))
    _, prediction = detailed_step(state, picture(0)[:17, :20])
    assert prediction.mask.shape == (17, 20)
    assert update._cache_size() == compiled


def test_programs_for_picture_sizes_do_not_pile_up(model, monkeypatch):
    monkeypatch.setattr(steps, "_compiled", functools.lru_cache(2)(steps._compiled.__wrapped__))
    state, counts = start(model, "tent"), []
    for side in (9, 10):
        detailed_step(state, picture(0)[:side])
        gc.collect()
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[1] <= counts[0]


def test_a_step_fits_scan(model):
    adapter = make_segmentation_adapter("tent")
    state = adapter.init(load_segmenter(model))
    scanned, masks = jax.lax.scan(adapter.step, state, np.stack([picture(0), picture(1)]))
    stepped, prediction = run(state)
    np.testing.assert_array_equal(masks[-1], prediction.mask)
    chex.assert_trees_all_close(scanned.learned.student, stepped.learned.student, atol=1e-6)


def test_saved_weights_give_transformers_the_adapted_masks(model, tmp_path):
    state, _ = run(start(model, "tent", learning_rate=0.2), 4)
    save_segmenter(adapted_segmenter(state), tmp_path)
    assert_follows(start(tmp_path, "source"), reference.Inference(tmp_path))
    assert (
        np.mean(reference.Inference(tmp_path)(picture(0)) == run(start(model, "source"), 1)[1].mask)
        < 0.99
    )


@pytest.mark.parametrize(
    ("trained", "inside", "outside"),
    [
        ("norms", "encoder.block.0.layer_norm_1.scale", "head.classifier.bias"),
        (
            "stage2_attention",
            "encoder.block.1.attention.key.kernel",
            "encoder.block.0.attention.key.kernel",
        ),
        ("all_but_batch_norm", "head.classifier.bias", "head.batch_norm.bias"),
        ("all", "head.batch_norm.bias", "head.batch_norm.running_mean"),
    ],
)
def test_trained_subsets(model, trained, inside, outside):
    state = start(model, "tent", trained=trained)
    assert inside in state.learned.student.weights
    assert outside in state.source.weights.keys() - state.learned.student.weights.keys()


@pytest.mark.parametrize("method", METHODS)
def test_a_preset_equals_its_chain_and_its_settings_given_back(model, method):
    state = start(model, method)
    assert state.links == METHODS[method].links
    again = start(model, "source", **state.settings.in_effect())
    for other in again, chain(*METHODS[method].links).init(load_segmenter(model)):
        assert (other.settings, other.links) == (state.settings, state.links)


def test_deleted_settings_at_their_old_defaults_are_accepted(model):
    state = start(model, "ttap", min_confidence=0.0, prompt_rate_factor=1.0)
    assert state.settings == start(model, "ttap").settings


def test_switching_a_link_off_leaves_it_out_with_those_that_need_it(model):
    state = start(model, "cotta", views="one", restoration=False)
    assert state.links == (links.learn, links.teacher)


def test_a_link_from_outside_edits_the_loss_and_keeps_state(model, tmp_path):
    def every_other_image(batch):
        count = batch.state.learned.extra
        state = batch.state.with_learned(extra=count + 1)
        return batch._replace(state=state, weights=batch.weights * (count % 2))

    own = links.Link("own", every_other_image, lambda state: state.with_learned(extra=jnp.int32(0)))
    initial = chain(links.normalisation, own, links.learn("batch_norm")).init(load_segmenter(model))
    state, first = run(initial, 1)
    assert first.loss == 0
    assert not changed(state.learned.student.weights, state.source.weights)
    save_state(tmp_path / "state.npz", state)
    state, second = run(load_state(tmp_path / "state.npz", initial), 1)
    assert second.loss == pytest.approx(run(start(model, "tent"), 1)[1].loss)
    assert changed(state.learned.student.weights, state.source.weights)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((links.teacher, links.learn), r"\['learn', 'teacher'\] in that order"),
        ((links.views, links.views("six")), r"need the links \['views'\]"),
        ((links.prompt,), r"need the links \['prompt', 'learn'\]"),
        ((links.teacher,), "teacher would have no effect"),
        ((links.gate,), "gate would have no effect"),
        ((links.learn(rate=1),), "Unknown segmentation setting"),
        (([links.views],), "each Link as an argument, not a list"),
    ],
)
def test_a_chain_that_cannot_work_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        chain(*given)


def test_a_mistake_in_a_user_s_link_is_named(model):
    with pytest.raises(InputError, match="'mine' has no setting"):
        links.Link("mine")(3)
    with pytest.raises(InputError, match="'mine' must return a State"):
        chain(links.Link("mine", init=lambda state: state.learned)).init(load_segmenter(model))
    adapter = chain(links.Link("mine", lambda batch: batch.prediction))
    with pytest.raises(InputError, match="'mine' must return a Batch"):
        adapter.step(adapter.init(load_segmenter(model)), picture(0))


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("tnet", {}, "Nearest: 'tent'"),
        ("tent", {"rate": 1}, "Unknown segmentation setting"),
        ("tent", {"learning_rate": -1}, "from 0 to 1"),
        ("tent", {"views": "3"}, "Unknown views"),
        ("source", {"learning_rate": 0.1}, "no effect"),
    ],
)
def test_bad_settings_are_refused(method, settings, message):
    with pytest.raises(InputError, match=message):
        make_segmentation_adapter(method, **settings)


@pytest.mark.parametrize("image", [picture(0) / 255, picture(0)[..., 0], picture(0)[:0], "a.png"])
def test_bad_images_are_refused(model, image):
    with pytest.raises(InputError, match="uint8"):
        detailed_step(start(model, "source"), image)
