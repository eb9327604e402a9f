"""Lines a run's boxes up with a video's labels, in frames, classes and pixels."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int

from trust_jax.data.class_names import abridged, plain_name
from trust_jax.data.labels.fitting import VideoInfo, fit_labels
from trust_jax.data.labels.table import Labels
from trust_jax.errors import InputError, unknown_name
from trust_jax.runs.results import BoxTable


class Alignment:
    """Which frames and classes of a video can be scored: those both labelled and run.

    Attributes:
        labels: The labels of the frames that ran.
        label_of: Each requested class's index into `labels.class_names`, or -1.
        requested: Whether the run looked for each of `labels.class_names`.
    """

    def __init__(
        self,
        labels: Labels,
        class_names: Sequence[str],
        video: VideoInfo | int,
        class_map: Mapping[str, str] | None = None,
    ) -> None:
        """Matches classes by name, whatever their case, after `class_map` renames the run's.

        `video` may be just the number of frames that ran.
        """
        self.labels = fit_labels(
            labels, video if isinstance(video, VideoInfo) else VideoInfo(video)
        )
        self.label_of = _match_classes(class_names, labels.class_names, class_map or {})
        self.requested = np.isin(np.arange(len(labels.class_names)), self.label_of)
        if not self.requested.any() and "".join(labels.class_names).isdecimal():
            raise InputError(
                f"The labels have no class names, only numbers ({abridged(labels.class_names)}). "
                "For YOLO, put its classes.txt or data.yaml beside them; or pair them as in "
                f"--class_map={class_names[0]}:0."
            )
        if not self.requested.any():
            raise InputError(
                f"No requested class ({abridged(class_names)}) is labelled "
                f"({abridged(labels.class_names)}). Pair them with --class_map=REQUESTED:LABELLED."
            )

    def __call__(self, predictions: BoxTable) -> BoxTable:
        """Returns the boxes that can be scored, in the labels' classes and pixels."""
        label = self.label_of[predictions.label]
        renamed = dataclasses.replace(predictions, class_names=self.labels.class_names, label=label)
        found = renamed.select((label >= 0) & np.isin(predictions.frame, self.labels.frames))
        return dataclasses.replace(found, box=self.in_label_pixels(found.box, found.frame))

    def in_label_pixels(
        self, box: Float[np.ndarray, "boxes 4"], frame: Int[np.ndarray, " boxes"]
    ) -> Float[np.ndarray, "boxes 4"]:
        if (scale := self.labels.tags.get("scale")) is None:
            return box
        return box * np.tile(scale[np.searchsorted(self.labels.frames, frame)], 2)


def _match_classes(
    requested: Sequence[str], labelled: Sequence[str], class_map: Mapping[str, str]
) -> Int[np.ndarray, " requested"]:
    """Returns each requested class's index among the labelled ones, or -1."""
    index = {plain_name(name): position for position, name in enumerate(labelled)}
    names = list(map(plain_name, requested))
    renames = {plain_name(source): plain_name(target) for source, target in class_map.items()}
    label_of = np.array([index.get(renames.get(name, name), -1) for name in names])
    for source, target in class_map.items():
        if plain_name(target) not in index:
            if plain_name(source) not in index or plain_name(target) not in names:
                raise unknown_name("labelled class", target, labelled)
            raise InputError(
                f"--class_map takes REQUESTED:LABELLED, so write {target}:{source}, "
                f"not {source}:{target}."
            )
        # One map may serve many runs, so an unused pair is a mistake only if a class needed it.
        is_needed = index[plain_name(target)] not in label_of and -1 in label_of
        if plain_name(source) not in names and is_needed:
            raise unknown_name("requested class", source, requested)
    return label_of
