"""The registry of named methods. It imports no JAX, so that `--help` can list them at once."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from trust_jax.errors import InputError, unknown_name

if TYPE_CHECKING:
    from trust_jax.detection.layer import Layer
    from trust_jax.types import Adapter, DetectorSpec


class Method(NamedTuple):
    """A named chain of layers.

    Attributes:
        description: One sentence, for `--help`.
        parts: Its layers in order, each as "module:NAME" within `trust_jax.detection`.
        settings: Where it departs from the layers' defaults.
        paper_thresholds: Where `scoring="paper"` departs from `PAPER_THRESHOLDS`.
    """

    description: str
    parts: tuple[str, ...]
    settings: Mapping[str, float] = {}
    paper_thresholds: Mapping[str, float] = {}

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(pkgutil.resolve_name(f"trust_jax.detection.{part}") for part in self.parts)

    @property
    def has_tracks(self) -> bool:
        return any("max_tracks" in layer.settings.fields() for layer in self.layers)

    @property
    def follows_pixels(self) -> bool:
        return _PLUS_RESCORING in self.parts

    @property
    def needs_features(self) -> bool:
        return any(layer.needs_features for layer in self.layers)


_NMS, _CACHE = "nms:NMS", "trust.cache:ENHANCED_BCA_PLUS"
_TRACKER, _FILL_SKIPPED = "trust.tracker:TRACKER", "trust.rescoring:FILL_SKIPPED"
_PLUS_RESCORING = "plus.rescoring:PLUS_RESCORING"

METHODS = {
    "trust_plus": Method(
        "Tracks every box, then rescores, relabels and steadies it from its track's history.",
        ("nms:LENIENT_NMS", "nms:MERGE_DUPLICATES", "plus.tracker:PLUS_TRACKER", _PLUS_RESCORING),
    ),
    # The paper's Table 1.
    "vanilla": Method("The detector's own boxes, without adaptation.", (_NMS,)),
    "bca_plus": Method(
        "Corrects classes from a cache of earlier confident boxes.",
        ("trust.cache:BCA_PLUS",),
        {"hybrid_weight": 0.3},
    ),
    "stad_vmf": Method(
        "Corrects classes from a drifting von Mises-Fisher prototype of each.",
        ("trust.stad:STAD_VMF",),
        {
            "hybrid_weight": 0.5,
            "min_count": 2,
            "prior_count": 30,
            "class_prior_weight": 0,
            "detector_weight": 0.2,
            "emission_concentration": 20,
            "max_class_share": 0.5,
        },
        {"min_count": 10},  # Under the authors' score, far more boxes count as confident.
    ),
    "stad_gaussian": Method(
        "Corrects classes from a drifting Gaussian prototype of each.",
        ("trust.stad:STAD_GAUSSIAN",),
        {"min_count": 2, "prior_count": 0.06, "class_prior_weight": 0, "emission_variance": 0.5},
        {"update_score": 0.6},
    ),
    "trust": Method(
        "The TRUST paper's method: a cache, a tracker, and class prototypes for each track.",
        (_CACHE, _TRACKER, "trust.stad:TRACK_STAD_VMF", _FILL_SKIPPED),
        # Vaguer beliefs than these dilute a sure detector's, which reorders its best boxes.
        {"hybrid_weight": 0.3, "cache_sharpness": 40, "prior_count": 0.01},
        {"update_score": 0.6},
    ),
    # The other rows of its Table 4.
    "trust_gaussian": Method(
        "trust with Gaussian prototypes.",
        (_CACHE, _TRACKER, "trust.stad:TRACK_STAD_GAUSSIAN", _FILL_SKIPPED),
        {"match_similarity": 0.6, "cache_sharpness": 5},
        {"cache_score": 0.5},
    ),
    "tracking": Method(
        "The paper's tracker alone, which gives ids and changes no box.",
        (_NMS, _TRACKER, _FILL_SKIPPED),
        {"appearance_weight": 0, "track_seconds": 2},
    ),
    "enhanced_bca_plus": Method(
        "bca_plus with cache entries that expire.", (_CACHE,), {"hybrid_weight": 0.3}
    ),
    "trackstad_gaussian_global": Method(
        "stad_gaussian with the settings of the per-track form.", ("trust.stad:STAD_GAUSSIAN",)
    ),
    "trackstad_vmf_global": Method(
        "stad_vmf with the settings of the per-track form.", ("trust.stad:STAD_VMF",)
    ),
    "tracking_gaussian": Method(
        "trust_gaussian without the cache.",
        (_NMS, _TRACKER, "trust.stad:UNSEEDED_TRACK_STAD_GAUSSIAN", _FILL_SKIPPED),
    ),
    "tracking_vmf": Method(
        "trust without the cache.",
        (_NMS, _TRACKER, "trust.stad:UNSEEDED_TRACK_STAD_VMF", _FILL_SKIPPED),
    ),
}
"""The built-in methods, by name."""

DEFAULT_METHOD = "trust_plus"

PAPER_THRESHOLDS = {
    "min_score": 0.1,
    "duplicate_weight": 0,
    "confident_score": 0.9,
    "weak_score": 0.8,
    "birth_score": 0.7,
    "cache_score": 0.6,
    "update_score": 0.5,
}
"""The authors' thresholds, which suit only their score, max(class_probs)."""


def make_adapter(name: str = DEFAULT_METHOD, **settings: Any) -> "Adapter":
    """Returns a built-in method.

    Args:
        name: A key of `METHODS`. docs/methods.md describes the methods and their settings.
        **settings: Values in place of the method's defaults.

    Raises:
        InputError: For an unknown method or setting, or a value out of range. `init` raises it
            when the method does not suit the detector, or its state would be too large.
    """
    from trust_jax.detection.chain import chain, settings_class
    from trust_jax.settings import checked_settings

    if name not in METHODS:
        raise unknown_name("method", name, METHODS)
    method = METHODS[name]
    fields = settings_class(method.layers).fields()
    chosen = {**method.settings, **checked_settings(f"setting of {name}", fields, settings)}
    if chosen.get("scoring") == "paper":
        if _PLUS_RESCORING in method.parts:
            raise InputError(f"{name} filters objectness, which the paper's scoring discards.")
        thresholds = {**PAPER_THRESHOLDS, **method.paper_thresholds}
        chosen = {key: value for key, value in thresholds.items() if key in fields} | chosen
        if _FILL_SKIPPED in method.parts:
            parts = (*method.parts[:-1], "trust.rescoring:PAPER_RESCORING", _FILL_SKIPPED)
            method = method._replace(parts=parts)
    adapter = chain(*method.layers, **chosen)

    def init(spec: DetectorSpec) -> Any:
        if method.needs_features and not spec.feature_dim:
            others = [other for other in METHODS if not METHODS[other].needs_features]
            raise InputError(
                f"{name} needs query features, and this detector or recording has none. "
                f"These methods work without: {', '.join(others)}."
            )
        return adapter.init(spec)

    return adapter._replace(init=init)
