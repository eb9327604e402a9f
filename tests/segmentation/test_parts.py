import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from trust_jax.models.segformer.network import Moments
from trust_jax.segmentation import links
from trust_jax.segmentation.forward import Outputs, normalise
from trust_jax.segmentation.prompts import PatchPrompt
from trust_jax.segmentation.state import (
    Learned,
    MemoryBank,
    MethodSettings,
    State,
    Statistics,
    Trained,
    optimiser,
)
from trust_jax.segmentation.steps import OBJECTIVES

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.normal(2, 3, (2, 2, 4, 5, 64)).astype(np.float32)
SOURCE = Moments(*RNG.uniform(0.5, 2, (2, 64)).astype(np.float32))


def second_batch(rule, features=SECOND):
    settings = MethodSettings(normalisation=rule, source_weight=0.25, momentum=0.1)
    _, seen = normalise(settings, FIRST, Statistics(SOURCE, SOURCE, False), SOURCE)
    return normalise(settings, features, seen, SOURCE)[0]


def with_only(kind, **fields):
    """A named tuple with the few fields that one link reads."""
    return kind(**dict.fromkeys(kind._fields) | fields)


def moments(features):
    return np.stack([features.mean((0, 1, 2)), features.var((0, 1, 2))])


@pytest.mark.parametrize(
    ("rule", "shares"),
    [
        ("source", (1, 0, 0)),
        ("batch", (0.25, 0, 0.75)),
        ("moving", (0.25 + 0.75 * 0.81, 0.75 * 0.09, 0.75 * 0.1)),
        ("local", (1, 0, 0)),
        ("global", (0, 0.9, 0.1)),
    ],
)
def test_rules_weigh_the_source_and_two_batches(rule, shares):
    mean, variance = np.tensordot(shares, [np.stack(SOURCE), moments(FIRST), moments(SECOND)], 1)
    expected = (SECOND - mean) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(jax.jit(second_batch, static_argnums=0)(rule), expected, atol=1e-4)


def test_renormalisation_has_the_batchs_gradient():
    # A batch's own normalisation ignores a common shift; the source's does not.
    gradient = jax.jit(jax.grad(lambda x, rule: second_batch(rule, x).sum()), static_argnums=1)
    assert np.abs(gradient(SECOND, "local")).max() < 1e-4 < gradient(SECOND, "source").min()


def test_layer_and_group_norm_match_torch():
    x = torch.tensor(SECOND)
    np.testing.assert_allclose(second_batch("layer"), functional.layer_norm(x, [64]), atol=1e-5)
    expected = functional.group_norm(x.permute(0, 3, 1, 2), 32).permute(0, 2, 3, 1)
    np.testing.assert_allclose(second_batch("group"), expected, atol=1e-5)


def test_the_hard_objective_is_torchs_cross_entropy():
    logits, target = torch.tensor(FIRST), torch.tensor(SECOND)
    expected = functional.cross_entropy(logits, target.argmax(1), reduction="none")
    actual = jax.jit(OBJECTIVES["hard"])(logits.log_softmax(1).numpy(), SECOND)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_resampling_gives_a_rare_class_as_much_weight_as_a_common_one():
    is_rare = np.zeros((16, 16), bool)
    is_rare[:4, :4] = True
    logits = np.stack([~is_rare, is_rare])[None].astype(np.float32)
    state = with_only(State, settings=MethodSettings(regions=4))
    batch = with_only(links.Batch, state=state, target=logits, weights=1)

    @jax.jit
    @jax.vmap
    def draw(key):
        return links.regions.update(batch._replace(keys={"regions": key})).weights[0]

    weights = np.array(draw(jax.random.split(jax.random.key(0), 300))).mean(0)
    assert weights[is_rare].sum() == pytest.approx(weights[~is_rare].sum(), rel=0.1)


def test_the_bank_votes_with_the_classes_of_similar_pixels():
    features = np.eye(2, dtype=np.float32)[None, None]
    logits = 20 * np.moveaxis(features, -1, 1)
    empty = MemoryBank(jnp.zeros((128, 2)), jnp.zeros((128, 2)))
    state = with_only(State, learned=with_only(Learned, bank=empty))

    @jax.jit
    def vote(state, logits):
        plain, keys = Outputs(logits, features, None), {"memory": jax.random.key(0)}
        batch = with_only(links.Batch, state=state, plain=plain, keys=keys, target=0 * logits)
        batch = links.memory.update(batch)
        return batch.state, jnp.exp(batch.target) - 0.5

    state, first = vote(state, logits)
    np.testing.assert_allclose(first, 0, atol=1e-6)
    np.testing.assert_allclose(vote(state, -logits)[1], logits / 20, atol=1e-4)


def test_the_optimiser_is_torchs_adamw_on_small_and_large_tensors():
    values = {"small": FIRST, "large": RNG.normal(size=2**19 + 1).astype(np.float32)}
    ours = optimiser(MethodSettings(trained="all", learning_rate=0.1, weight_decay=0.5))
    student, gradients = Trained(values, {}), Trained({n: v + 9 for n, v in values.items()}, {})
    updates, _ = jax.jit(lambda g, v: ours.update(g, ours.init(v), v))(gradients, student)
    for name, value in values.items():
        theirs = torch.tensor(value)
        theirs.grad = theirs + 9
        torch.optim.AdamW([theirs], 0.1, weight_decay=0.5).step()
        np.testing.assert_allclose(value + updates.weights[name], theirs, atol=1e-5)


def test_dvpt_holds_back_only_its_agnostic_patch():
    zero, one = ({"specific": jnp.full(1, v), "agnostic": jnp.full(1, v)} for v in (0.0, 1.0))
    regulariser = PatchPrompt.regulariser()
    _, state = regulariser.update(one, regulariser.init(zero), zero)
    gradients, _ = regulariser.update(zero, state, one)
    assert gradients["specific"] == 0 < gradients["agnostic"]


def test_a_prompt_that_is_one_large_tensor_learns():
    """SVDP's has three values for each pixel that the network sees."""
    adam = optimiser(MethodSettings(prompt="svdp", learning_rate=0.5))
    values = Trained({}, {"offsets": np.zeros((3, 512, 512), np.float32)})
    gradients = jax.tree.map(np.ones_like, values)
    updates, _ = jax.jit(lambda v: adam.update(gradients, adam.init(v), v))(values)
    np.testing.assert_allclose(updates.prompts["offsets"], -0.5, rtol=1e-4)
