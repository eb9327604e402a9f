"""Visual prompts. All but TTAP are re-implementations from their papers' descriptions."""

from trust_jax.segmentation.prompts.base import Prompt
from trust_jax.segmentation.prompts.dept import TokenPrompt
from trust_jax.segmentation.prompts.dvpt import PatchPrompt
from trust_jax.segmentation.prompts.svdp import SparsePrompt
from trust_jax.segmentation.prompts.ttap import FrequencyPrompt
from trust_jax.segmentation.prompts.univpt import DeformablePrompt

PROMPTS: dict[str, type[Prompt]] = {
    "none": Prompt,
    "ttap": FrequencyPrompt,
    "dept": TokenPrompt,
    "dvpt": PatchPrompt,
    "univpt": DeformablePrompt,
    "svdp": SparsePrompt,
}
