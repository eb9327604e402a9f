"""The segmentation job: pictures in; masks, overlays and the adapted model out."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import trust_jax
from trust_jax.data.masks import Mask
from trust_jax.models.segmenter import DEFAULT_MODEL, SegmenterFiles, save_segmenter
from trust_jax.pipeline import segment_results as results
from trust_jax.pipeline.destination import Destination
from trust_jax.pipeline.interruption import until_interrupted
from trust_jax.pipeline.prefetch import prefetch
from trust_jax.pipeline.progress import progress
from trust_jax.pipeline.segment_inputs import Picture, label_scheme, open_pictures
from trust_jax.segmentation.methods import DEFAULT_METHOD, make_segmentation_adapter
from trust_jax.segmentation.state import State, adapted_segmenter
from trust_jax.segmentation.steps import Prediction, detailed_step

logger = logging.getLogger(__name__)

_Step = tuple[Picture, State, Prediction]


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of `trust-jax segment`, which docs/segmentation.md describes."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    size: tuple[int, int] | None = None
    method: str = DEFAULT_METHOD
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    labels: Path | None = None
    max_frames: int | None = None
    overwrite: bool = False


def segment(
    images: Path, out: Path, options: Options, score: Callable[[Prediction, Mask], None]
) -> dict[str, Any]:
    """Adapts to the pictures in order, and returns what it wrote in `run.json`.

    `score` is called for each picture that has labels. The method never sees them. Ctrl-C ends the
    run between two pictures, with the model saved and "complete" false.
    """
    adapter = make_segmentation_adapter(options.method, **options.settings)
    source = open_pictures(images, options.labels, options.max_frames)
    inputs = [images, Path(options.model).expanduser(), *filter(None, [options.labels])]
    results.check_folder(out, inputs, overwrite=options.overwrite)
    files = SegmenterFiles(options.model, options.size, options.revision)
    scheme = label_scheme(files.spec)
    source.check(scheme)
    state = adapter.init(files.load())
    run: dict[str, Any] = {
        "versions": {module.__name__: module.__version__ for module in (trust_jax, jax)},
        "input": str(images),
        "model": options.model,
        "revision": files.revision,
        "size": files.spec.shape[::-1],
        "classes": files.spec.class_names,
        "method": options.method,
        "settings": state.settings.in_effect(),
        "complete": False,
    }

    # Reading, the network and writing overlap.
    ahead = prefetch(_steps(state, prefetch(source.read(scheme))), depth=1)
    steps = progress(ahead, source.total, str(images))
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(steps))
        first = next(steps)  # Nothing is touched until a picture has worked.
        stack.enter_context(Destination(out).lock())
        results.check_folder(out, inputs, overwrite=options.overwrite)  # Time has passed.

        def to_the_end() -> Iterator[_Step]:
            yield from itertools.chain([first], steps)
            run["complete"] = True

        taken = stack.enter_context(until_interrupted(to_the_end()))
        results.clear_folder(out)
        results.write_run(out, run)
        writer = stack.enter_context(contextlib.closing(results.MaskWriter(out, source.fps)))
        frames = skipped = 0
        for picture, state, prediction in taken:  # noqa: B007
            writer.write(picture, np.asarray(prediction.mask, np.uint8))
            if picture.labels is not None:
                score(prediction, picture.labels)
            frames, skipped = frames + 1, skipped + int(np.isnan(prediction.loss))
        if skipped:
            logger.warning("%d of %d steps were not finite and taught nothing.", skipped, frames)
        save_segmenter(adapted_segmenter(state), out / results.MODEL)
        run |= {"frames": frames, "skipped_updates": skipped}
        results.write_run(out, run)
    return run


def _steps(state: State, pictures: Iterable[Picture]) -> Iterator[_Step]:
    for picture in pictures:
        state, prediction = detailed_step(state, picture.image)
        yield picture, state, prediction
