"""The interface of one part of a method."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trust_jax.detection.frames import Clock
from trust_jax.errors import InputError
from trust_jax.settings import Settings, choice, number, size
from trust_jax.types import Detections, DetectorSpec, FrameOutputs


class CommonSettings(Settings):
    """The settings that every chain has. docs/methods.md explains each."""

    scoring: str = choice("objectness", "paper")
    confident_score: float = number("confident", search=(0.2, 0.95))  # tau_hi
    min_score: float = number(0.0)
    nms_iou: float = number(0.7, search=(0.4, 1))
    duplicate_weight: float = number("duplicate_weight", search=(0, 1))
    max_candidates: int = size(100, within=(1, 4096))


@dataclasses.dataclass(frozen=True)
class Context[OwnSettings]:
    """What a layer may read in one frame. `context[Tracks]` is the info of that type.

    Attributes:
        settings: Those of the whole chain, as attributes.
        frame: The detector's outputs, with malformed rows zeroed.
        raw: The same as `Detections`, before any layer.
        clock: The time since the frame before.
        infos: The infos that the layer `needs`, by type.
    """

    settings: OwnSettings
    frame: FrameOutputs
    raw: Detections
    clock: Clock
    infos: Mapping[type, Any]

    def __getitem__[Info](self, kind: type[Info]) -> Info:
        if kind not in self.infos:
            raise InputError(f"A layer that reads {kind.__name__} must list it in `needs`.")
        return self.infos[kind]


class Layer(NamedTuple):
    """One part of a method, for `chain`. docs/writing-a-method.md has examples.

    A layer's state is what it remembers for the next frame. An info is what it tells the layers
    after it about this frame, such as the `Candidates` of NMS or a tracker's `Tracks`.

    Attributes:
        name: The key of its state in `ChainState.layers`, and so in saved files.
        step: `(state, detections, context) -> (state, detections, *infos)`.
        init: `(spec, settings) -> state`. By default a layer has no state.
        settings: A `Settings` class that declares what it reads from `context.settings`.
        needs: The types of the infos that it reads, which earlier layers must provide.
        provides: The types of the infos that `step` returns, in order.
        before: The types of infos that no earlier layer may have provided.
        needs_features: Whether it reads the detector's features and class embeddings.
    """

    name: str
    step: Callable[[Any, Detections, Context], tuple[Any, ...]]
    init: Callable[[DetectorSpec, Any], Any] = lambda spec, settings: ()
    settings: type[Settings] = CommonSettings
    needs: tuple[type, ...] = ()
    provides: tuple[type, ...] = ()
    before: tuple[type, ...] = ()
    needs_features: bool = False
