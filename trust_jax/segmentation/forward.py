"""Runs a model under a method's normalisation rule, prompt and test-time augmentation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray

from trust_jax.models.layers import standardise
from trust_jax.models.segformer.network import EPSILON, Features, Moments
from trust_jax.models.segformer.operations import Logits, depthwise, log_softmax, resize, softmax
from trust_jax.models.segmenter import Segmenter
from trust_jax.segmentation.state import BLENDING_RULES, MethodSettings, State, Statistics

NormalisedImages = Float[Array, "batch height width 3"]
"""Normalised images, as the network takes them."""

_MAX_ROTATION = jnp.pi / 12  # Of AugBN's copy.
_GROUPS = 32  # Of GroupNorm.


class Outputs(NamedTuple):
    """A model's results for a batch, and the stream's statistics with that batch in them."""

    logits: Logits
    activations: Features
    statistics: Statistics


class Model:
    """The source, student or teacher during one step. `key` draws AugBN's angles."""

    def __init__(self, state: State, segmenter: Segmenter, key: PRNGKeyArray) -> None:
        self.state, self.network, self.key = state, segmenter.network, key
        self.prompt = state.prompt_layout.build(segmenter.prompts)

    def __call__(self, images: NormalisedImages, context: Any = None) -> Outputs:
        settings, head, count = self.state.settings, self.network.head, len(images)
        if settings.normalisation == "augmented":
            images, context = _doubled(images, _distorted(images, self.key), context)
        features, seen = self._features(images, context), self.state.learned.statistics
        features, statistics = normalise(settings, features, seen, head.moments)
        activations = head.activate(features[:count])
        return Outputs(head.classify(activations), activations, statistics)

    def over_views(
        self, scales: tuple[NormalisedImages, ...], context: Any
    ) -> tuple[Outputs, Logits]:
        """Returns the unaugmented view's outputs, and logits for the average of all views."""
        if self.state.settings.views == "one":
            plain = self(scales[0], context)
            return plain, plain.logits
        passes = [self(*_doubled(images, images[:, :, ::-1], context)) for images in scales]
        count, as_logits = len(scales[0]), self.state.settings.averaged == "logits"
        total = jnp.zeros(())
        for logits, _, _ in passes:
            scores = resize(logits, self.state.source.spec.shape)
            scores = scores if as_logits else softmax(scores)
            total += scores[:count] + scores[count:, ..., ::-1]
        logits, activations, statistics = passes[0]
        plain = Outputs(logits[:count], activations[:count], statistics)
        mean = total / (2 * len(scales))
        return plain, log_softmax(mean) if as_logits else jnp.log(mean + jnp.finfo(mean.dtype).tiny)

    def _features(self, images: NormalisedImages, context: Any) -> Features:
        def one(inputs: tuple[Array, Any]) -> Array:
            return self.network.features(inputs[0], self.prompt, inputs[1])

        if len(images) == 1:
            return one(jax.tree.map(lambda x: x[0], (images, context)))[None]
        # One at a time suits a CPU's cache. For a GPU, XLA can fail to tile a batch's products.
        return jax.lax.map(one, (images, context))


def normalise(
    settings: MethodSettings, features: Features, seen: Statistics, source: Moments
) -> tuple[Features, Statistics]:
    """Stands in for the head's BatchNorm. Returns the statistics with this batch in them."""
    rule, momentum = settings.normalisation, settings.momentum
    if rule == "source":
        return source.normalise(features), seen
    if rule == "layer":
        return standardise(features, -1, EPSILON), seen
    if rule == "group":
        groups = math.gcd(features.shape[-1], _GROUPS)
        grouped = features.reshape(len(features), -1, groups, features.shape[-1] // groups)
        return standardise(grouped, (1, 3), EPSILON).reshape(features.shape), seen

    if rule == "global":  # As in DELTA, the average starts at the first batch, not at the source.
        momentum = jnp.where(seen.started, momentum, 1)
    batch = _moments(features)
    average = jax.lax.stop_gradient(batch).mix(seen.average, momentum)
    seen = Statistics(batch, average, jnp.array(True))
    if rule in BLENDING_RULES:
        stream = average if rule == "moving" else batch
        return source.mix(stream, settings.source_weight).normalise(features), seen
    return _renormalise(features, batch, source if rule == "local" else average), seen


def _moments(features: Features) -> Moments:
    rows = features.reshape(-1, features.shape[-1])
    shares = jnp.full(len(rows), 1 / len(rows))  # A product sums columns quicker than a reduction.
    mean = shares @ rows
    return Moments(mean, shares @ jnp.square(rows - mean))


def _renormalise(features: Features, batch: Moments, reference: Moments) -> Features:
    """Batch renormalisation, unclipped: the reference's values with the batch's gradients."""
    ratio = jnp.sqrt((batch.variance + EPSILON) / (reference.variance + EPSILON))
    ratio, shift = jax.lax.stop_gradient((ratio, reference.normalise(batch.mean)))
    return batch.normalise(features) * ratio + shift


def _doubled(
    images: NormalisedImages, copies: NormalisedImages, context: Any
) -> tuple[NormalisedImages, Any]:
    return jax.tree.map(lambda *x: jnp.concatenate(x), (images, context), (copies, context))


def _distorted(images: NormalisedImages, key: PRNGKeyArray) -> NormalisedImages:
    """Returns a blurred copy of each image, turned by a random angle, for AugBN."""
    _, height, width, _ = images.shape
    binomial = jnp.array([0.25, 0.5, 0.25])
    blur = jnp.outer(binomial, binomial)[..., None]
    centre = jnp.array([height - 1, width - 1])[:, None, None] / 2
    y, x = jnp.indices((height, width)) - centre

    def distort(image: Array, angle: Array) -> Array:
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        where = list(jnp.stack([cos * y - sin * x, sin * y + cos * x]) + centre)
        turn = jax.vmap(lambda plane: map_coordinates(plane, where, 1, "nearest"), 2, 2)
        return turn(depthwise(image, blur, jnp.zeros(3)))

    angles = jax.random.uniform(key, (len(images),), minval=-_MAX_ROTATION, maxval=_MAX_ROTATION)
    return jax.vmap(distort)(images, angles)
