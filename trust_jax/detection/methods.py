"""The named methods: each is a chain of layers and the settings in which it differs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trust_jax.detection import compose
from trust_jax.detection.cache import BCA_PLUS, ENHANCED_BCA_PLUS
from trust_jax.detection.compose import Layer, MethodState
from trust_jax.detection.duplicates import MERGE_DUPLICATES, NMS
from trust_jax.detection.evidence import EVIDENCE
from trust_jax.detection.following import FOLLOWING
from trust_jax.detection.scene import SceneSettings
from trust_jax.detection.slots import SlotSettings
from trust_jax.detection.stad import global_stad, track_stad
from trust_jax.detection.track_outputs import AUTHORS_RESCORING, FILL_SKIPPED
from trust_jax.detection.tracks import TRACKS
from trust_jax.errors import InputError, unknown_name
from trust_jax.filters.gaussian import GaussianMixture, GaussianSettings
from trust_jax.filters.vmf import VmfMixture, VmfSettings
from trust_jax.settings import checked, checked_settings
from trust_jax.types import Adapter, DetectorSpec, ScoreScale

STAD_VMF = global_stad(VmfMixture, VmfSettings)
STAD_GAUSSIAN = global_stad(GaussianMixture, GaussianSettings)
TRACK_STAD_VMF = track_stad(VmfMixture, VmfSettings)
TRACK_STAD_GAUSSIAN = track_stad(GaussianMixture, GaussianSettings)


class Method(NamedTuple):
    """A preset.

    Attributes:
        layers: In the order that they run.
        settings: Where it departs from the layers' defaults.
        paper_thresholds: Where `scoring="paper"` departs from `PAPER_THRESHOLDS`.
        exposure: Whether `detect` runs the exposure stage for it by default.
    """

    layers: tuple[Layer, ...]
    settings: Mapping[str, float] = {}
    paper_thresholds: Mapping[str, float] = {}
    exposure: bool = False

    @property
    def has_tracks(self) -> bool:
        return any(SlotSettings in layer.settings for layer in self.layers)

    @property
    def needs_features(self) -> bool:
        return any(layer.needs_features for layer in self.layers)


METHODS = {
    "trust_plus": Method(
        (NMS, MERGE_DUPLICATES, FOLLOWING, EVIDENCE),
        {"nms_iou": 0.583, "track_seconds": 1.2},
        exposure=True,
    ),
    # Table 1.
    "vanilla": Method((NMS,)),
    "bca_plus": Method((BCA_PLUS,), {"hybrid_weight": 0.3}),
    "stad_vmf": Method(
        (STAD_VMF,),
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
        (STAD_GAUSSIAN,),
        {"min_count": 2, "prior_count": 0.06, "class_prior_weight": 0, "emission_variance": 0.5},
        {"update_score": 0.6},
    ),
    "trust": Method(
        (ENHANCED_BCA_PLUS, TRACKS, TRACK_STAD_VMF, FILL_SKIPPED),
        # Vaguer beliefs than these dilute a sure detector, which reshuffles its best boxes.
        {"hybrid_weight": 0.3, "cache_sharpness": 40, "prior_count": 0.01},
        {"update_score": 0.6},
    ),
    # The other rows of Table 4.
    "trust_gaussian": Method(
        (ENHANCED_BCA_PLUS, TRACKS, TRACK_STAD_GAUSSIAN, FILL_SKIPPED),
        {"match_similarity": 0.6, "cache_sharpness": 5},
        {"cache_score": 0.5},
    ),
    "tracking": Method((NMS, TRACKS, FILL_SKIPPED), {"appearance_weight": 0, "track_seconds": 2}),
    "enhanced_bca_plus": Method((ENHANCED_BCA_PLUS,), {"hybrid_weight": 0.3}),
    "trackstad_gaussian_global": Method((STAD_GAUSSIAN,)),
    "trackstad_vmf_global": Method((STAD_VMF,)),
    "tracking_gaussian": Method((NMS, TRACKS, TRACK_STAD_GAUSSIAN, FILL_SKIPPED)),
    "tracking_vmf": Method((NMS, TRACKS, TRACK_STAD_VMF, FILL_SKIPPED)),
}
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

_TRACKED_DUPLICATE_WEIGHT = 0.1


def make_adapter(name: str = DEFAULT_METHOD, **settings: Any) -> Adapter:
    """Returns the method called `name`. docs/methods.md lists the methods and their settings.

    Raises:
        InputError: For an unknown method or setting, or a value out of range. `init` raises it
            when the method needs features that the detector does not give, when a threshold from
            the score scale is out of range, or when the state would be too large.
    """
    if name not in METHODS:
        raise unknown_name("method", name, METHODS)
    method = METHODS[name]
    layers = method.layers
    fields = compose.settings_class(layers).fields()
    chosen = checked_settings(f"setting of {name}", fields, settings)
    if "max_tracks" in chosen:
        chosen.setdefault("max_candidates", max(chosen["max_tracks"], SceneSettings.max_candidates))

    as_in_paper = chosen.get("scoring") == "paper"
    if as_in_paper and EVIDENCE in layers:
        raise InputError(f"{name} filters objectness, which the paper's scoring discards.")
    if as_in_paper and TRACKS in layers:
        layers = (*layers[:-1], AUTHORS_RESCORING, FILL_SKIPPED)

    def init(spec: DetectorSpec) -> MethodState:
        if method.needs_features and not spec.feature_dim:
            others = [other for other, preset in METHODS.items() if not preset.needs_features]
            raise InputError(
                f"{name} needs query features, and this detector or recording has none. "
                f"These methods work without: {', '.join(others)}."
            )
        if as_in_paper:
            thresholds = {**PAPER_THRESHOLDS, **method.paper_thresholds}
        else:
            thresholds = _thresholds(spec.score_scale, tracked=method.has_tracks)
        values = {**thresholds, **method.settings, **chosen}
        try:
            for key in filter(fields.__contains__, thresholds):
                checked(fields[key], values[key])
        except InputError as error:
            raise InputError(f"{spec.score_scale} does not suit {name}: {error}") from error
        return compose.init(layers, spec, values)

    return Adapter(init, compose.chain(layers))  # type: ignore[arg-type]  # Layers are hashable.


def _thresholds(scale: ScoreScale, *, tracked: bool) -> dict[str, float]:
    # A tracker shows each object once, so its duplicates must fall below any usual threshold.
    most = _TRACKED_DUPLICATE_WEIGHT if tracked else 1
    confident = ("confident_score", "birth_score", "cache_score", "update_score")
    return {
        **dict.fromkeys(confident, scale.confident),
        "weak_score": scale.weak,
        "score_ceiling": scale.ceiling,
        "duplicate_weight": min(scale.duplicate_weight, most),
    }
