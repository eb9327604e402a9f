"""Running a model under a method's normalisation rule, prompt and views."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from trust_jax.models.segformer.model import Features, Logits, Segformer
from trust_jax.models.segformer.operations import resize
from trust_jax.models.segformer.probabilities import log_softmax, softmax
from trust_jax.models.segmenter import Segmenter
from trust_jax.segmentation.normalisation import Statistics, normalise
from trust_jax.segmentation.prompts import Prompt
from trust_jax.segmentation.state import State
from trust_jax.segmentation.views import VIEWS, Images, distorted


class Pass(NamedTuple):
    """A model's answer for a batch, with the statistics after it."""

    logits: Logits
    activations: Features
    statistics: Statistics


@dataclasses.dataclass(frozen=True)
class Model:
    """The source, student or teacher, for the length of one step."""

    state: State
    network: Segformer
    prompt: Prompt
    key: PRNGKeyArray

    @classmethod
    def of(cls, state: State, segmenter: Segmenter, key: PRNGKeyArray) -> "Model":
        return cls(state, segmenter.network, state.prompt_layout.build(segmenter.prompts), key)

    def __call__(self, images: Images, cue: Any = None) -> Pass:
        settings, head, count = self.state.settings, self.network.head, len(images)
        if settings.normalisation == "augmented":
            images, cue = _doubled(images, distorted(images, self.key), cue)
        features, statistics = normalise(
            settings.normalisation,
            self._features(images, cue),
            self.state.learned.statistics,
            head.moments,
            settings.source_weight,
            settings.momentum,
        )
        activations = head.activate(features[:count])
        return Pass(head.classify(activations), activations, statistics)

    def over_views(self, scales: tuple[Images, ...], cue: Any) -> tuple[Pass, Logits]:
        """Returns the plain view's answer, and the log-probabilities of all views together."""
        views, count = VIEWS[self.state.settings.views], len(scales[0])
        if not views.mirrored:
            plain = self(scales[0], cue)
            return plain, plain.logits
        passes = [self(*_doubled(images, images[:, :, ::-1], cue)) for images in scales]
        total, as_logits = jnp.zeros(()), self.state.settings.averaged == "logits"
        for logits, _, _ in passes:
            scores = resize(logits, self.state.source.spec.shape)
            scores = scores if as_logits else softmax(scores)
            total += scores[:count] + scores[count:, ..., ::-1]
        logits, activations, statistics = passes[0]
        plain = Pass(logits[:count], activations[:count], statistics)
        if as_logits:
            return plain, log_softmax(total / views.total)
        return plain, jnp.log(total / views.total + jnp.finfo(jnp.float32).tiny)

    def _features(self, images: Images, cue: Any) -> Features:
        def one(inputs: tuple[Array, Any]) -> Array:
            image, context = inputs
            return self.network.features(image, self.prompt, context)

        if len(images) == 1:
            return one(jax.tree.map(lambda x: x[0], (images, cue)))[None]
        # A CPU is quickest with one picture's activations in its cache.
        at_once = None if jax.default_backend() == "cpu" else len(images)
        return jax.lax.map(one, (images, cue), batch_size=at_once)


def _doubled(images: Images, copies: Images, cue: Any) -> tuple[Images, Any]:
    return jnp.concatenate([images, copies]), jax.tree.map(lambda x: jnp.concatenate([x, x]), cue)
