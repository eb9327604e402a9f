"""The named segmentation methods. It imports no JAX, so that `--help` can list them at once.

`link("views", "six")` stands for `links.views("six")`. Sections are those of Yi et al. (2024).
"""

import importlib
from functools import partial
from operator import methodcaller as link
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trust_jax.segmentation.links import Link


class Preset:
    """A chain of links, and one sentence about it for `--help`."""

    def __init__(self, description: str, *parts: link) -> None:
        self.description, self._parts = description, parts

    @property
    def links(self) -> tuple[Link, ...]:
        module = importlib.import_module("trust_jax.segmentation.links")
        return tuple(part(module) for part in self._parts)


_norm = partial(link, "normalisation")
_lower_entropy = partial(link, "learn", objective="entropy")
_self_train = partial(link, "learn", objective="hard", learning_rate=7.5e-6)
_ttap = partial(_self_train, learning_rate=1e-6, weight_decay=1e-5)
_TENT, _SIX_VIEWS = _lower_entropy("batch_norm"), link("views", "six")
_TEACHER, _FAST_TEACHER = link("teacher"), link("teacher", teacher_decay=0.99)

METHODS = {
    # Not in the paper. It trains nothing, so errors cannot accumulate in its weights.
    "steady": Preset(
        "Corrects exposure, follows the stream's statistics and averages four views.",
        link("exposure"),
        _norm("moving", source_weight=0.2, momentum=0.2),
        link("views", "four", averaged="logits"),
    ),
    "source": Preset("The model's own masks, without adaptation."),
    "source_aug": Preset("The model's own masks, averaged over six views.", _SIX_VIEWS),
    # Section 4: normalisation.
    "bn_adapt": Preset("BatchNorm uses each batch's statistics.", _norm("batch")),
    "augbn": Preset(
        "BatchNorm mixes in the statistics of the image and a distorted copy.",
        _norm("augmented", source_weight=0.8),
    ),
    "tent": Preset("bn_adapt, and BatchNorm learns to lower the entropy.", _norm("batch"), _TENT),
    "tent_bn_fixed": Preset("tent with the training data's statistics.", _TENT),
    "tent_bn_initialised": Preset("tent with moving statistics.", _norm("moving"), _TENT),
    "tent_layer_norm": Preset("tent with LayerNorm for BatchNorm.", _norm("layer"), _TENT),
    "tent_group_norm": Preset("tent with GroupNorm for BatchNorm.", _norm("group"), _TENT),
    "local_renorm": Preset("tent, renormalised to the training data.", _norm("local"), _TENT),
    "global_renorm": Preset(
        "tent, renormalised to the stream's average.", _norm("global", momentum=0.05), _TENT
    ),
    "tent_attention": Preset(
        "Attention learns to lower the entropy.", _lower_entropy("attention", learning_rate=1e-5)
    ),
    "tent_all": Preset(
        "tent on all weights.", _norm("batch"), _lower_entropy("all", learning_rate=1e-5)
    ),
    "tent_all_but_bn": Preset(
        "tent on all weights but BatchNorm's.",
        _norm("batch"),
        _lower_entropy("all_but_batch_norm", learning_rate=1e-5),
    ),
    "tent_continual": Preset("Every norm learns from pseudo-labels.", _self_train("norms")),
    # Sections 5 and 6: self-training.
    "single": Preset("All weights learn from their own pseudo-labels.", _self_train("all")),
    "single_aug": Preset("single with six views.", _SIX_VIEWS, _self_train("all")),
    "teacher_student": Preset(
        "All weights learn from their moving average's pseudo-labels.", _self_train("all"), _TEACHER
    ),
    "teacher_student_aug": Preset(
        "teacher_student with six views.", _SIX_VIEWS, _self_train("all"), _TEACHER
    ),
    "region_resampling": Preset(
        "teacher_student, in which tiles with rare classes count more.",
        link("regions", 8),
        _self_train("all"),
        _TEACHER,
    ),
    "cotta": Preset(
        "teacher_student with 14 views where unsure, and random weights reset.",
        link("views", "fourteen"),
        link("gate"),
        _self_train("all"),
        _TEACHER,
        link("restoration"),
    ),
    # Section 7: prompts. At temperature 1, a student that equals its teacher has no gradient.
    "ttap": Preset(
        "Frequency prompts and attention learn from a teacher's soft labels.",
        link("prompt", "ttap"),
        _ttap("attention", objective="soft", temperature=0.5),
        _FAST_TEACHER,
    ),
    "ttap_released": Preset(
        "ttap as its authors released it, for a warmed-up model.",
        link("prompt", "ttap"),
        _ttap("stage2_attention"),
        _FAST_TEACHER,
    ),
    "dept": Preset(
        "Extra tokens learn from pseudo-labels that earlier pixels vote on.",
        link("prompt", "dept"),
        link("memory", 512),
        _self_train("nothing", learning_rate=1e-3),
        _FAST_TEACHER,
    ),
    "dvpt": Preset(
        "Two patches that are added to the image learn from a teacher.",
        link("prompt", "dvpt"),
        _self_train("nothing", learning_rate=1e-2),
        _FAST_TEACHER,
    ),
    "univpt": Preset(
        "Convolutional prompts learn from four views and earlier pixels' votes.",
        link("prompt", "univpt"),
        link("views", "four"),
        link("memory", 512),
        _self_train("nothing", learning_rate=1e-5),
        _FAST_TEACHER,
    ),
    "svdp": Preset(
        "cotta with learned colour offsets at the most uncertain pixels.",
        link("prompt", "svdp"),
        link("views", "fourteen"),
        link("gate"),
        _self_train("all", learning_rate=1e-4),
        _TEACHER,
        link("restoration"),
    ),
}
"""The built-in methods, by name."""

DEFAULT_METHOD = "steady"
