"""The compiled heart of every method: predict, then learn from the prediction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from trust_jax.models.segformer.model import Logits
from trust_jax.models.segformer.operations import resize
from trust_jax.models.segformer.probabilities import CLASS_AXIS, confidence, log_softmax, softmax
from trust_jax.segmentation.forward import Model, Pass
from trust_jax.segmentation.objectives import OBJECTIVES, Labels, cross_entropy, region_weights
from trust_jax.segmentation.settings import MethodSettings
from trust_jax.segmentation.state import Learned, State, Trained, optimiser
from trust_jax.segmentation.views import Images, Pixels


class Truth(NamedTuple):
    """For oracle experiments and training: labels, and the share of pixels that may see them."""

    labels: Labels
    share: Float[Array, ""]


@jax.jit
@jax.default_matmul_precision("highest")  # GPUs and TPUs would round the operands.
def update(
    state: State, scales: tuple[Pixels, ...], truth: Truth | None
) -> tuple[Learned, Logits, Float[Array, ""]]:
    """Returns what was learned, the prediction from before learning, and the loss.

    The loss is NaN, and nothing is learned, if it or a gradient or statistic is not finite.
    """
    settings, source, learned = state.settings, state.source, state.learned
    images = tuple(map(source.spec.preprocessor.normalise, scales))
    key, *keys = jax.random.split(learned.key, 6)
    view_key, cue_key, bank_key, loss_key, restore_key = keys

    guide = Model.of(state, (learned.teacher or learned.student).over(source), view_key)
    cue = guide.prompt.cue(lambda: guide(images[0]).activations, guide.network.head, cue_key)
    bank, target = learned.bank, None
    # Otherwise the student's own pass gives the prediction and the pseudo-labels.
    if learned.teacher or bank or settings.views != "one" or not settings.learns:
        plain, prediction = _predict(guide, images, cue)
        target = resize(prediction, source.spec.shape)
        if bank:
            bank, votes = bank.vote(plain.activations, plain.logits, bank_key)
            target = jnp.log(softmax(target) + resize(votes, source.spec.shape))

    def objective(student: Trained) -> tuple[Array, Pass]:
        answer = Model.of(state, student.over(source), view_key)(images[0], cue)
        logits = resize(answer.logits, source.spec.shape)
        pseudo = jax.lax.stop_gradient(logits if target is None else target)
        return _loss(settings, logits, pseudo, truth, loss_key), answer

    loss = jnp.zeros(())
    if settings.learns:
        (loss, answer), gradients = jax.value_and_grad(objective, has_aux=True)(learned.student)
        if target is None:
            plain, prediction = answer, answer.logits
        prompt_decay = guide.prompt.teacher_decay(settings.teacher_decay, cue)
        learned = _learn(state, gradients, prompt_decay, restore_key)
    learned = learned._replace(statistics=plain.statistics, bank=bank, key=key)

    # The optimiser's moments hold the gradients.
    evidence = jax.tree.leaves((loss, learned.optimiser, plain.logits, plain.statistics.batch))
    sound = jnp.isfinite(sum(jnp.sum(leaf) for leaf in evidence))
    learned = optax.tree.where(sound, learned, state.learned)
    return learned, prediction, jnp.where(sound, loss, jnp.nan)


def _predict(guide: Model, images: tuple[Images, ...], cue: Any) -> tuple[Pass, Logits]:
    """With CoTTA's gate, views count only at the pixels where the source model is unsure."""
    state, shape = guide.state, guide.state.source.spec.shape
    plain, averaged = guide.over_views(images, cue)
    if state.settings.gate == "off":
        return plain, averaged
    anchor = resize(Model.of(state, state.source, guide.key)(images[0], cue).logits, shape)
    is_sure = confidence(anchor)[:, None] > state.settings.gate_confidence
    alone = log_softmax(resize(plain.logits, shape))
    return plain, jnp.where(is_sure, alone, averaged)


def _loss(
    settings: MethodSettings, logits: Logits, target: Logits, truth: Truth | None, key: PRNGKeyArray
) -> Float[Array, ""]:
    region_key, truth_key = jax.random.split(key)
    log_probs = log_softmax(logits)
    losses = OBJECTIVES[settings.objective](log_probs, target / settings.temperature)
    weights = jnp.where(confidence(target) < settings.min_confidence, 0.0, 1.0)
    if settings.regions:
        weights *= region_weights(target, settings.regions, region_key)
    if truth:
        revealed = jax.random.uniform(truth_key, losses.shape) < truth.share
        is_labelled = (truth.labels >= 0) & (truth.labels < logits.shape[CLASS_AXIS])
        losses = jnp.where(revealed, cross_entropy(log_probs, truth.labels), losses)
        weights = jnp.where(revealed, is_labelled, weights)
    return (weights * losses).sum() / jnp.maximum(weights.sum(), 1)


def _learn(state: State, gradients: Trained, prompt_decay: Array, key: PRNGKeyArray) -> Learned:
    """One optimiser step, then the teacher's average, then CoTTA's stochastic restoration."""
    settings, learned = state.settings, state.learned
    updates, moments = optimiser(settings).update(gradients, learned.optimiser, learned.student)
    student, teacher = optax.apply_updates(learned.student, updates), learned.teacher
    if teacher:
        teacher = Trained(
            _towards(teacher.weights, student.weights, 1 - settings.teacher_decay),
            _towards(teacher.prompts, student.prompts, 1 - prompt_decay),
        )
    if settings.restoration == "on":
        student = student._replace(weights=_restored(state, student.weights, key))
    return learned._replace(student=student, teacher=teacher, optimiser=moments)


def _towards(old: Any, new: Any, share: Array) -> Any:
    # Not optax's share * new + (1 - share) * old, whose rounding is as large as TTAP's steps.
    return jax.tree.map(lambda old, new: old + share * (new - old), old, new)


def _restored(state: State, weights: dict[str, Array], key: PRNGKeyArray) -> dict[str, Array]:
    """Draws once for all tensors, since each draw is a loop of its own to compile."""
    total = sum(value.size for value in weights.values())
    resets = jax.random.bernoulli(key, state.settings.restore_probability, (total,))
    restored, start = {}, 0
    for name, value in weights.items():
        reset = resets[start : start + value.size].reshape(value.shape)
        restored[name] = jnp.where(reset, state.source.weights[name], value)
        start += value.size
    return restored
