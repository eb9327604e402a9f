"""The parts that a method is composed of, and their numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trust_jax.segmentation.normalisation import AVERAGING_RULES, BLENDING_RULES, RULES
from trust_jax.segmentation.objectives import OBJECTIVES
from trust_jax.segmentation.prompts import PROMPTS
from trust_jax.segmentation.views import VIEWS
from trust_jax.settings import Settings, choice, number, size

TRAINED = {
    "nothing": r"(?!)",
    "batch_norm": r"batch_norm",
    "norms": r"_norm",
    "attention": r"\.attention\.",
    "stage2_attention": r"block\.1\.attention\.",
    "all_but_batch_norm": r"^(?!.*batch_norm)",
    "all": r"",
}
"""A pattern for the names of each subset of the network's parameters."""


class MethodSettings(Settings):
    """docs/segmentation.md explains each. Choices and sizes are static; numbers are leaves."""

    exposure: str = choice("off", "on")
    dark_level: Any = number(0.46)
    normalisation: str = choice(*RULES)
    source_weight: Any = number(0.0)
    momentum: Any = number(0.1)

    trained: str = choice(*TRAINED)
    prompt: str = choice(*PROMPTS)
    objective: str = choice(*OBJECTIVES)
    learning_rate: Any = number(1e-3)
    prompt_rate_factor: Any = number(1.0, within=(0, 1e6))
    weight_decay: Any = number(0.0)
    l2_penalty: Any = number(0.0)
    temperature: Any = number(1.0, within=(0.01, 100))
    min_confidence: Any = number(0.0)
    regions: int = size(0, within=(0, 32))
    memory: int = size(0, within=(0, 4096))
    restoration: str = choice("off", "on")
    restore_probability: Any = number(0.01)

    teacher: str = choice("off", "on")
    teacher_decay: Any = number(0.999)
    views: str = choice(*VIEWS)
    averaged: str = choice("probabilities", "logits")
    gate: str = choice("off", "on")
    gate_confidence: Any = number(0.69)
    seed: Any = number(0, within=(0, 2**24))

    @property
    def learns(self) -> bool:
        return self.trained != "nothing" or self.prompt != "none"

    def in_effect(self) -> dict[str, Any]:
        """Returns the settings that this composition reads, as plain values."""
        return {
            name: _plain(getattr(self, name))
            for name in self.fields()
            if name not in _READ_WHEN or _READ_WHEN[name](self)
        }


_LEARNING = (
    "objective learning_rate weight_decay l2_penalty min_confidence regions memory restoration "
    "teacher"
)
_READ_WHEN: dict[str, Callable[[MethodSettings], bool]] = {
    **dict.fromkeys(_LEARNING.split(), lambda s: s.learns),
    "dark_level": lambda s: s.exposure == "on",
    "source_weight": lambda s: s.normalisation in BLENDING_RULES,
    "momentum": lambda s: s.normalisation in AVERAGING_RULES,
    "prompt_rate_factor": lambda s: s.prompt != "none",
    "temperature": lambda s: s.objective == "soft",
    "restore_probability": lambda s: s.restoration == "on",
    "teacher_decay": lambda s: s.teacher == "on",
    **dict.fromkeys(("averaged", "gate"), lambda s: s.views != "one"),
    "gate_confidence": lambda s: s.gate == "on",
}


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | int) else float(str(np.float32(value)))
