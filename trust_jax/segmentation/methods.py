"""The named methods: normalisation rule x trained subset x objective x teacher x views x prompt."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Int

from trust_jax.errors import InputError, unknown_name
from trust_jax.models.segmenter import Segmenter
from trust_jax.segmentation.settings import MethodSettings
from trust_jax.segmentation.state import State, initial_state
from trust_jax.segmentation.steps import Pictures, step
from trust_jax.settings import checked

logger = logging.getLogger(__name__)

_Preset = dict[str, Any]

_TENT: _Preset = {"normalisation": "batch", "trained": "batch_norm", "objective": "entropy"}
_SELF_TRAINING: _Preset = {"trained": "all", "objective": "hard", "learning_rate": 7.5e-6}
_TEACHER_STUDENT = _SELF_TRAINING | {"teacher": "on"}
_COTTA = _TEACHER_STUDENT | {"views": "fourteen", "gate": "on", "restoration": "on"}
_PROMPT_TUNING: _Preset = {"objective": "hard", "teacher": "on", "teacher_decay": 0.99}
_TTAP = _PROMPT_TUNING | {"prompt": "ttap", "learning_rate": 1e-6, "weight_decay": 1e-5}

METHODS: dict[str, _Preset] = {
    "source": {},
    "source_aug": {"views": "six"},
    # Section 4: normalisation.
    "bn_adapt": {"normalisation": "batch"},
    "augbn": {"normalisation": "augmented", "source_weight": 0.8},
    "tent": _TENT,
    "tent_bn_fixed": _TENT | {"normalisation": "source"},
    "tent_bn_initialised": _TENT | {"normalisation": "moving"},
    "tent_layer_norm": _TENT | {"normalisation": "layer"},
    "tent_group_norm": _TENT | {"normalisation": "group"},
    "local_renorm": _TENT | {"normalisation": "local"},
    "global_renorm": _TENT | {"normalisation": "global", "momentum": 0.05},
    "tent_attention": {"trained": "attention", "learning_rate": 1e-5},
    "tent_all": _TENT | {"trained": "all", "learning_rate": 1e-5},
    "tent_all_but_bn": _TENT | {"trained": "all_but_batch_norm", "learning_rate": 1e-5},
    "tent_continual": _SELF_TRAINING | {"trained": "norms"},
    # Sections 5 and 6: self-training.
    "single": _SELF_TRAINING,
    "single_aug": _SELF_TRAINING | {"views": "six"},
    "teacher_student": _TEACHER_STUDENT,
    "teacher_student_aug": _TEACHER_STUDENT | {"views": "six"},
    "region_resampling": _TEACHER_STUDENT | {"regions": 8},
    "cotta": _COTTA,
    # Section 7: prompts. At temperature 1, a student that equals its teacher has no gradient.
    "ttap": _TTAP | {"trained": "attention", "objective": "soft", "temperature": 0.5},
    "ttap_released": _TTAP | {"trained": "stage2_attention"},
    "dept": _PROMPT_TUNING | {"prompt": "dept", "memory": 512},
    "dvpt": _PROMPT_TUNING | {"prompt": "dvpt", "learning_rate": 1e-2},
    "univpt": _PROMPT_TUNING
    | {"prompt": "univpt", "memory": 512, "views": "four", "learning_rate": 1e-5},
    "svdp": _COTTA | {"prompt": "svdp", "learning_rate": 1e-4},
    # Beyond the paper. It trains nothing, so it has no way to drift from the source model.
    "steady": {
        "exposure": "on",
        "views": "four",
        "averaged": "logits",
        "normalisation": "moving",
        "source_weight": 0.2,
        "momentum": 0.2,
    },
}
DEFAULT_METHOD = "steady"


class SegmentationAdapter(NamedTuple):
    """A method: a pair of pure functions. `step` fits `jax.jit` and `lax.scan`."""

    init: Callable[[Segmenter], State]
    step: Callable[[State, Pictures], tuple[State, Int[Array, "*batch height width"]]]


def make_segmentation_adapter(name: str = DEFAULT_METHOD, **settings: Any) -> SegmentationAdapter:
    """Returns the method called `name`. docs/segmentation.md lists methods and settings.

    Raises:
        InputError: For an unknown method or setting, a value out of range, or a setting that
            the method would not read.
    """
    if name not in METHODS:
        raise unknown_name("segmentation method", name, METHODS)
    fields = MethodSettings.fields()
    for key in settings.keys() - fields.keys():
        raise unknown_name(f"setting of {name}", key, fields)
    values = {
        key: checked(fields[key], ("off", "on")[value] if _is_switch(key, value) else value)
        for key, value in (METHODS[name] | settings).items()
    }
    in_effect = MethodSettings(**values).in_effect()
    # Dropping a part drops the preset's numbers for it too.
    chosen = MethodSettings(**{key: values[key] for key in values if key in in_effect})
    for key in settings.keys() - chosen.in_effect().keys():
        raise InputError(f"{key} would have no effect on {name}: the part that reads it is off.")

    def init(segmenter: Segmenter) -> State:
        if name == "ttap_released" and segmenter.spec.prompt == "none":
            logger.warning("This model has had no warm-up, so TTAP starts from neutral prompts.")
        return initial_state(chosen, segmenter)

    return SegmentationAdapter(init, step)


def _is_switch(key: str, value: Any) -> bool:
    options = MethodSettings.fields()[key].metadata.get("options")
    return isinstance(value, bool) and options == ("off", "on")
