"""Which adapter a run of `detect` steps with, and from which first state."""

import dataclasses
from typing import Any

from trust_jax.data.score_scale import SCALES
from trust_jax.detection.methods import METHODS, make_adapter
from trust_jax.detection.score_scale import with_stream_scale
from trust_jax.detection.settings import settings_of, with_settings
from trust_jax.devices import on_host
from trust_jax.errors import InputError
from trust_jax.options import DetectOptions
from trust_jax.runs.folder import RunFolder
from trust_jax.runs.manifest import DetectManifest
from trust_jax.settings import upgraded_settings
from trust_jax.types import Adapter, DetectorSpec, Origin, ScoreScale


@on_host()
def start_adapter(
    options: DetectOptions, spec: DetectorSpec, folder: RunFolder, follows_scores: bool
) -> tuple[Adapter, Any]:
    """Returns the method and its first state. A resumed run keeps the defaults that it began with.

    With `follows_scores`, the score scale comes from the stream, and not from `spec`.
    """
    earlier = folder.resumed()
    if not follows_scores:
        adapter = _adapter(options, spec, earlier)
        return adapter, adapter.init(spec)

    # A checkpoint holds the settings for every scale, so this state need only match run.json.
    if earlier and earlier.score_scale and ScoreScale(*earlier.score_scale) in SCALES.values():
        spec = dataclasses.replace(spec, score_scale=ScoreScale(*earlier.score_scale))
    kept = earlier if folder.last_checkpoint() else None
    step = _adapter(options, spec, kept).step
    adapter = with_stream_scale(Adapter(lambda x: _adapter(options, x, kept).init(x), step))
    return adapter, adapter.init(spec)


def check_views(method: str | Adapter, origin: Origin, recording: object) -> None:
    """Refuses a recording with views to a method that would take them for plain frames."""
    if origin.views and isinstance(method, str) and not METHODS[method].follows_pixels:
        raise InputError(
            f"{recording} was recorded with --views, and {method} needs plain frames. "
            "Record the video again without."
        )


def _adapter(options: DetectOptions, spec: DetectorSpec, earlier: DetectManifest | None) -> Adapter:
    if not isinstance(options.method, str):
        return with_settings(options.method, **options.settings)
    known = settings_of(make_adapter(options.method, **options.settings).init(spec))
    defaults = {}
    if "id_score" in known and (options.threshold is not None or options.class_thresholds):
        # Every track that is shown gets an id, and no other.
        threshold = known["confident_score"] if options.threshold is None else options.threshold
        defaults["id_score"] = max(min([threshold, *options.class_thresholds.values()]), 1e-6)
    if earlier and earlier.method == options.method:
        taken = {k: v for k, v in earlier.settings.items() if k not in earlier.given_settings}
        defaults |= {k: v for k, v in upgraded_settings(taken, known).items() if k in known}
    return make_adapter(options.method, **defaults | options.settings)
