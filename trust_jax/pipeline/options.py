"""What `detect` can be asked for."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trust_jax.detection.methods import DEFAULT_METHOD
from trust_jax.pipeline.streaming import DetectorChoice
from trust_jax.types import ScoreScale


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of `trust-jax detect`, which docs/cli.md describes."""

    detector: DetectorChoice = dataclasses.field(default_factory=DetectorChoice)
    method: str = DEFAULT_METHOD
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    threshold: float | None = None
    class_thresholds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    exposure: bool | None = None  # None leaves it to the method.
    offline: bool = False
    detect_every: int = 1
    max_frames: int | None = None
    fps: float | None = None
    score_scale: ScoreScale | None = None
    image_size: tuple[int, int] | None = None
    coco_labels: Path | None = None
    first_frame: int | None = None
    resume: bool = False
    overwrite: bool = False
