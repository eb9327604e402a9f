"""What a detection network offers to `Detector`."""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Float

from trust_jax.types import DetectorSpec


class Predictions(NamedTuple):
    """One row per query. Boxes are x0, y0, x1, y1, as shares of the image."""

    boxes: Float[Array, "queries 4"]
    scores: Float[Array, " queries"]
    class_logits: Float[Array, "queries classes"]
    features: Float[Array, "queries dim"]
    class_embeddings: Float[Array, "classes dim"]


class Network(Protocol):
    """A pytree of parameters, already specialised to the requested classes."""

    spec: DetectorSpec

    def __call__(
        self, image: Float[Array, "height width 3"], pad_size: tuple[int, int] = (0, 0)
    ) -> Predictions:
        """The backbone sees the image padded to `pad_size`, and the transformer only the image."""
        ...
