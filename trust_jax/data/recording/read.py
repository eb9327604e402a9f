"""A detector's outputs on one video, to be replayed without the detector."""

import contextlib
import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from trust_jax.data import npz
from trust_jax.data.class_names import check_encodable, spelled_as
from trust_jax.data.formats.detections import Hints, padded
from trust_jax.data.formats.registry import DETECTION_SUFFIXES, read_detections
from trust_jax.data.recording import schema
from trust_jax.data.score_scale import SCALES, count_scores, guess_scale
from trust_jax.data.storage import check_version
from trust_jax.errors import InputError
from trust_jax.types import (
    DetectorSpec,
    FrameOutputs,
    Origin,
    PixelMotion,
    ScoreScale,
    split_time,
)

ROW_FIELDS = ("boxes", "scores", "class_probs", "features")
"""The fields of `FrameOutputs` that have a row per query."""
PIXEL_FIELDS = (*schema.MOTION, schema.VIEW)
"""Those that only a recording made from images has."""

_IN_MEMORY_BYTES = 2**25  # Smaller recordings are decompressed once, not at every replay.
_CHECK_BLOCK_VALUES = 2**22
_DAY = 86_400.0

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """`FrameOutputs` for every frame of a video. A long one stays on disk and moves in chunks.

    It is a sequence of frames: `recording[t]` is one frame's `FrameOutputs`, `recording[10:20]` is
    a shorter recording, and `len` and `for` work.

    Attributes:
        spec: What `Adapter.init` takes.
        fps: Frames a second.
        origin: How it was made.
        times: Seconds, in float64.
        observed: False where the detector skipped the frame.
        image_sizes: Width and height.
        class_embeddings: The first frame's.
        rows: The arrays named in `ROW_FIELDS`, and any in `PIXEL_FIELDS`, as stored.
        span: Which of their frames this recording has.
        epoch: Subtracted from wall-clock times, so that a method sees them start at 0.
        frame_names: Each frame's file name, if the frames were image files.
        has_image_size: False if `image_sizes` were guessed from the boxes.
        first_image_id: The id that was taken for frame 0 of COCO results without their labels.
        source, source_fingerprint: The name and a hash of the video; empty when unknown.
        complete: False if `record` was stopped before the video ended.
        kept_classes: Which of the stored classes `spec` has, if not all of them.
    """

    spec: DetectorSpec
    fps: float
    origin: Origin
    times: Float[np.ndarray, " frames"]
    observed: Bool[np.ndarray, " frames"]
    image_sizes: Float[np.ndarray, "frames 2"]
    class_embeddings: Float[np.ndarray, "classes dim"]
    rows: Mapping[str, npz.AnyArray]
    span: range
    epoch: float = 0.0
    frame_names: tuple[str, ...] | None = None
    has_image_size: bool = True
    first_image_id: int | None = None
    source: str = ""
    source_fingerprint: str = ""
    complete: bool = True
    kept_classes: tuple[int, ...] | None = None

    @classmethod
    def from_arrays(
        cls, *, score_scale: ScoreScale | None = None, **arrays: ArrayLike | None
    ) -> Recording:
        """Builds a recording from the arrays of the `.npz` format. None counts as absent."""
        given = {name: np.asarray(array) for name, array in arrays.items() if array is not None}
        return _build(given, score_scale, "The recording")

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, frames: int | slice) -> Any:
        if not isinstance(frames, slice):
            index = range(len(self))[frames]
            return next(iter(self[index : index + 1]))
        if (frames.step or 1) < 0:
            raise InputError("A recording cannot be played backwards.")
        # Flow leads from one stored frame to the next, so it is of no use once some are left out.
        return dataclasses.replace(
            self.without_motion() if (frames.step or 1) > 1 else self,
            fps=self.fps / (frames.step or 1),
            span=self.span[frames],
            times=self.times[frames],
            observed=self.observed[frames],
            image_sizes=self.image_sizes[frames],
            frame_names=self.frame_names and self.frame_names[frames],
        )

    def __iter__(self) -> Iterator[FrameOutputs]:
        return (jax.tree.map(itemgetter(0), chunk) for chunk in self.chunks(1))

    def chunks(self, length: int, *, keep_half: bool = False) -> Iterator[FrameOutputs]:
        """Yields the frames `length` at a time; the last chunk may be shorter.

        Each field is a NumPy array with a leading time axis, in float32. `keep_half` leaves
        float16 features as they are, for `scan_chunk`: XLA widens them far faster than NumPy.
        """
        start, step = self.span.start, self.span.step
        stop = self.span[-1] + 1 if self.span else start
        readers = [npz.blocks(array, length * step, start, stop) for array in self.rows.values()]
        for first, *blocks in zip(range(0, len(self), length), *readers, strict=True):
            rows: dict[str, Any] = {k: v[::step] for k, v in zip(self.rows, blocks, strict=True)}
            own, features = slice(first, first + length), rows["features"]
            boxes, scores, probs = (rows[x].astype(np.float32, copy=False) for x in ROW_FIELDS[:3])
            if self.kept_classes:
                scores, probs = _among(self.kept_classes, scores, probs)
            if not (keep_half and features.dtype == np.float16):
                features = features.astype(np.float32, copy=False)
            embeddings = np.repeat(self.class_embeddings[None], len(boxes), axis=0)
            time, remainder = split_time(self.times[own] - self.epoch)
            motion = PixelMotion._make(map(rows.get, schema.MOTION))
            fields: list[Any] = [boxes, scores, probs, features, embeddings, self.image_sizes[own]]
            fields += [time, self.observed[own], remainder, motion if self.has_motion else None]
            yield FrameOutputs._make([*fields, rows.get(schema.VIEW)])

    @property
    def has_motion(self) -> bool:
        return schema.MOTION[0] in self.rows

    def without_motion(self) -> Recording:
        """Returns the recording as if its pixels had not been measured."""
        rows = {name: array for name, array in self.rows.items() if name not in schema.MOTION}
        return dataclasses.replace(self, rows=rows)

    def detect_every(self, stride: int) -> Recording:
        """Returns the recording as if the detector had run on frames 0, `stride`, ... only."""
        detected = np.arange(len(self)) % stride == 0
        return dataclasses.replace(self, observed=self.observed & detected)


def _among(
    classes: Sequence[int],
    scores: Float[np.ndarray, "frames queries"],
    probs: Float[np.ndarray, "frames queries classes"],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what a softmax detector would have said if it had been asked for `classes` only."""
    kept, tiny = probs[..., classes], np.finfo(np.float32).tiny
    share = kept.max(axis=-1) / np.maximum(probs.max(axis=-1), tiny)
    return scores * share, kept / np.maximum(kept.sum(axis=-1, keepdims=True), tiny)


def is_recording(path: Path) -> bool:
    """Returns whether `path` is named like something that `load_recording` reads."""
    return path.suffix.lower() in (".npz", *DETECTION_SUFFIXES) and not path.is_dir()


def load_recording(
    path: str | os.PathLike,
    *,
    score_scale: ScoreScale | None = None,
    fps: float | None = None,
    classes: Sequence[str] | None = None,
    image_size: tuple[float, float] | None = None,
    labels: str | os.PathLike | None = None,
    first_frame: int | None = None,
) -> Recording:
    """Opens an `.npz` recording, a MOTChallenge det.txt or a COCO results file.

    Args:
        path: An `.npz` may come from `trust-jax record`, or from any detector by `numpy.savez`.
        score_scale: How to read the scores. By default it is what the file says or, failing
            that, what its scores suggest.
        fps: Spaces the frames evenly at this rate. By default it is the file's, or that of its
            seqinfo.ini or `labels`, else 30.
        classes: For an `.npz`, the classes to keep. Otherwise their names: a det.txt has one,
            "pedestrian". COCO results take them in the order of their category ids, or from
            `labels`, or else use the ids.
        image_size: Width and height. By default they are found like `fps`, else from the boxes.
        labels: The COCO file whose image and category ids the results use. Without it, image
            ids are frame numbers.
        first_frame: The number that the file, or `labels`, gives the video's first frame. By
            default it is 1 in a det.txt and 0 in `labels`. For image ids it is 1 unless one is 0.
    """
    if (path := Path(path)).suffix.lower() in DETECTION_SUFFIXES:
        file = read_detections(path, Hints(classes, Path(labels) if labels else None, first_frame))
        file = file._replace(image_size=image_size or file.image_size, fps=fps or file.fps)
        return dataclasses.replace(
            _build(padded(file, path), score_scale, str(path)),
            has_image_size=file.image_size is not None,
            first_image_id=file.first_image_id,
        )

    arrays = _stored_arrays(path, prefer_spool=False)
    if fps is not None:
        arrays["fps"] = np.asarray(fps)
        arrays.pop("time", None)
    if image_size is not None:
        arrays["image_size"] = np.asarray(image_size)
    loaded = _build(arrays, score_scale, str(path))
    if not loaded.complete:
        logger.warning("%s was interrupted: it has the first %d frames only.", path, len(loaded))
    return loaded if classes is None else _with_classes(loaded, classes, str(path))


def own_recording(path: Path) -> Recording | None:
    """Returns what `record` last wrote for `path`, and refuses any other file there."""
    if not path.exists():
        return None
    with contextlib.suppress(InputError):
        if {"version", "detector", "edits", "score_scale"} <= npz.open_npz(path).keys():
            return _build(_stored_arrays(path, prefer_spool=True), None, str(path))
    raise InputError(
        f"{path} was not written by record, so it is never replaced. "
        "Move it, or choose another --out."
    )


def _stored_arrays(path: Path, prefer_spool: bool) -> dict[str, npz.AnyArray]:
    arrays: dict[str, npz.AnyArray] = dict(npz.open_npz(path))
    spool = schema.spool_of(path)
    if (prefer_spool or not schema.is_complete(arrays)) and (spool / schema.SPOOL_HEADER).exists():
        arrays = dict(schema.read_spool(spool))
    if "version" in arrays:
        check_version(path, npz.whole(arrays["version"]).squeeze().tolist(), schema.VERSION)
    return arrays


def _with_classes(recording: Recording, classes: Sequence[str], source: str) -> Recording:
    names = recording.spec.class_names
    try:
        typed = spelled_as(names, {name: name for name in classes})
    except InputError as error:
        raise InputError(f"{source} can give only the classes that it recorded. {error}") from None
    kept = [place for place, name in enumerate(names) if name in typed]
    kept_names = tuple(typed[names[place]] for place in kept)
    return dataclasses.replace(
        recording,
        spec=dataclasses.replace(recording.spec, class_names=kept_names),
        class_embeddings=recording.class_embeddings[kept],
        kept_classes=tuple(kept) if len(kept) < len(names) else None,
    )


def _build(arrays: Mapping[str, npz.AnyArray], scale: ScoreScale | None, source: str) -> Recording:
    schema.check_layout(arrays, source)
    rows = _rows(arrays)
    frames, queries, dim = rows["features"].shape
    names = _class_names(arrays["class_names"], source)

    def read(name: str, default: ArrayLike = ()) -> np.ndarray:
        return np.asarray(npz.whole(arrays[name]) if name in arrays else default, np.float64)

    fps, image_size = read("fps"), read("image_size")
    schema.check_positive("fps", fps, source)
    schema.check_positive("image_size", image_size, source)
    times = read("time", np.arange(frames) / fps.item())
    if (wrong := ~np.isfinite(times) | (np.diff(times, prepend=times[:1]) < 0)).any():
        frame = wrong.argmax()
        raise InputError(
            f"{source}: time must be finite and never go back, but is {times[frame]} "
            f"at frame {frame}."
        )
    embeddings = read("class_embeddings", np.zeros((len(names), dim)))
    if (wrong := ~np.isfinite(embeddings).all(axis=1)).any():
        raise InputError(f"{source}: the embedding of {names[wrong.argmax()]!r} is not finite.")

    guessed = _guess_scale(rows["scores"], source)
    # A sample is enough to tell logits from probabilities, and this array can be huge.
    sample = min(frames, _CHECK_BLOCK_VALUES // (queries * len(names)) + 1)
    for block in npz.blocks(rows["class_probs"], max(sample, 1), 0, sample):
        schema.check_range("class_probs", block, source)
    if scale is None and "score_scale" in arrays:
        schema.check_range("score_scale", read("score_scale"), source)
        scale = ScoreScale(*read("score_scale").tolist())

    def noted(names: Sequence[str]) -> dict[str, Any]:
        return {name: _plain(arrays[name])[0] for name in names if name in arrays}

    return Recording(
        spec=DetectorSpec(names, queries, dim, scale or guessed),
        fps=fps.item(),
        origin=Origin(**noted(Origin._fields)),
        times=times,
        observed=read("observed", np.ones(frames)) != 0,
        image_sizes=np.broadcast_to(image_size.astype(np.float32), (frames, 2)),
        class_embeddings=embeddings[:, :dim].astype(np.float32),
        rows=rows,
        span=range(frames),
        epoch=times[0] if frames and abs(times[0]) > _DAY else 0.0,
        complete=schema.is_complete(arrays),
        **noted(["source", "source_fingerprint"]),
        frame_names=tuple(_plain(arrays["file_name"])) if "file_name" in arrays else None,
    )


def _rows(arrays: Mapping[str, npz.AnyArray]) -> dict[str, npz.AnyArray]:
    rows = {name: arrays[name] for name in ROW_FIELDS if name in arrays}
    frames, queries = rows["scores"].shape
    rows.setdefault("features", np.zeros((frames, queries, 0), np.float32))
    if queries == 0:  # Methods need a row to work on, so give them one of padding.
        rows = {
            name: np.broadcast_to(np.float32(0), (frames, 1, *array.shape[2:]))
            for name, array in rows.items()
        }
    rows |= {name: arrays[name] for name in PIXEL_FIELDS if name in arrays}
    if sum(array.nbytes for array in rows.values()) <= _IN_MEMORY_BYTES:
        return {name: npz.whole(array) for name, array in rows.items()}
    return rows


def _plain(array: npz.AnyArray) -> list[Any]:
    values = npz.whole(array).ravel().tolist()
    return [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values]


def _class_names(array: npz.AnyArray, source: str) -> tuple[str, ...]:
    names = tuple(_plain(array))
    if not names:
        raise InputError(f"{source}: class_names is empty.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source}: class_names has {repeated[0]!r} more than once.")
    check_encodable(names, source)
    return names


def _guess_scale(scores: npz.AnyArray, source: str) -> ScoreScale:
    """Checks the scores, and tells their kind from the frames' best and from how the rest lie."""
    frames, queries = scores.shape
    counts = np.zeros(6, int)
    for block in npz.blocks(scores, _CHECK_BLOCK_VALUES // queries, 0, frames):
        schema.check_range("scores", block, source)
        counts += count_scores(np.nan_to_num(block, posinf=0))
    return list(SCALES.values())[np.asarray(guess_scale(counts)).item()]
