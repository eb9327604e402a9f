"""Brings what earlier releases stored up to date: run folders, and saved states.

The names and tables here describe those files, so they never change with the code.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trust_jax.data import npz

_RENAMED = {
    "['evidence'].votes": "['plus_tracker'].votes",
    "['following'].bank.motion": "['following'].bank.models",
    "['following'].bank": "['following'].motion",
    "['following']": "['plus_tracker']",
    "['evidence']": "['plus_rescoring']",
    "['tracks']": "['tracker']",
    "['rescoring']": "['paper_rescoring']",
    "['last_seen']": "['fill_skipped']",
    ".slots.ids": ".slots.keys",
    ".slots.next_id": ".slots.next_key",
}
_ADDED = {"/plus_tracker/colour/": 4, "/clock/lapse": 4, "/plus_rescoring/named": 6}
_DETECTION_STATIC = {
    "CacheSettings": "cache_size",
    "FusionSettings": "fusion",
    "GaussianSettings": "smoothing_lag",
    "SampleSettings": "max_samples",
    "SceneSettings": "scoring max_candidates",
    "SlotSettings": "max_tracks",
    "VmfSettings": "window em_iterations",
}
_SEGMENTATION_STATIC = (
    "exposure normalisation trained prompt objective regions memory restoration teacher views "
    "averaged gate"
)
_ADAM_LEAF = re.compile(
    r"(?P<part>(?P<learned>.*)\.optimiser\[(?P<index>[01])\](?:\[1\])?)"
    r"\.inner_states\['(?:small|large)'\]\.inner_state"
    r"(?P<field>\[1\]\[0\]\.(?:count|mu|nu))(?P<tensor>\[.*\])?"
)


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Updates the contents of run.json. A key that version 1 lacks has its field's default."""
    if stored["version"] > 1:
        return stored
    return {"command": "detect", **stored, "revision": ""}  # It was a name, not a commit.


def can_resume(run: Mapping[str, Any]) -> bool:
    """0.1.0 did not save the frames that an offline run had yet to smooth."""
    return not (run.get("offline") and run["versions"]["trust_jax"] == "0.1.0")


def unlisted_files(folder: Path, command: str, run: Mapping[str, Any]) -> Iterator[str]:
    """Yields the files that a run must have written, if it has no list of them."""
    release = run["versions"]["trust_jax"]
    is_recent = release not in ("0.1.0", "0.2.0")  # Its list was lost in a copy.
    if command == "detect":
        yield from ("checkpoint.npz", "detections.jsonl", "boxes.npy")
        if Path(run["input"]).suffix.lower() not in (".npz", ".csv", ".json", ".txt"):
            yield "annotated.mp4"
        if release != "0.1.0":
            yield "timeline.npy"
            yield from ("summary.json", "tracks.csv", "summary.png") if run["complete"] else ()
        yield from ["frames.jsonl"] * is_recent
        yield from ["detector_boxes.npy"] * bool(
            run.get("working_directory")
        )  # They came together.
        return
    yield from ["checkpoint.npz", "legend.png"] * is_recent
    for name in ("config.json", "preprocessor_config.json", "model.safetensors") * bool(
        run["frames"]
    ):
        yield from (f"model/{name}", "model/model_prompts.safetensors")
    if (folder / "overlay.mp4").exists():
        yield from ("overlay.mp4", *(f"masks/{frame:06d}.png" for frame in range(run["frames"])))
    for overlay in (folder / "overlays").rglob("*.jpg"):  # Each mask came with one.
        name = overlay.relative_to(folder / "overlays").with_suffix("").as_posix()
        if (folder / f"masks/{name}.png").exists():
            yield from (f"masks/{name}.png", f"overlays/{name}.jpg")


def add_missing_files(claim: Callable[[str], Path], frames: int) -> None:
    """Gives a run of `detect` that is resumed the files that its release did not write."""
    if not (path := claim("frames.jsonl")).exists():
        path.write_bytes(b"{}\n" * frames)
    if not (path := claim("timeline.npy")).exists():  # The detector's scores are not known.
        with path.with_name("detections.jsonl").open("rb") as lines:
            times = [json.loads(line)["time"] for line in itertools.islice(lines, frames)]
        columns = [("time", "<f8"), ("score", "<f4"), ("detector_score", "<f4")]
        np.save(path, np.array([(time, np.nan, np.nan) for time in times], columns))


def state(stored: Mapping[str, Any], version: int, expected: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an old file's arrays, and its settings as a dictionary for each group.

    Versions 1 and 2 named each array, numeric settings too, by its path in Python's notation, and
    listed the static settings without their names.

    Args:
        stored: The file's arrays.
        version: 1 or 2.
        expected: The arrays and `Settings` of a state of the same method, by their paths.
    """
    parts = dict(stored)
    static = iter(parts.pop("static_values").read().tolist())
    if version == 1:
        parts = _with_split_moments(parts, expected)
    for place in (place for place, part in expected.items() if hasattr(part, "plain")):
        names = [name for name in parts if name.startswith((f"{place}.", f"{place}["))]
        values = {name.rpartition(".")[2]: parts.pop(name).read().tolist() for name in names}
        if "nms_iou" in values:
            values |= _detection_static(static)
            if "miss_doubt" in values:  # trust_plus has gained a setting since.
                values["match_bias"] = np.zeros(np.shape(values["nms_iou"]))
            parts = _with_detection_layout(parts, place.removesuffix(".settings"), expected)
        elif "teacher_decay" in values:
            choices = itertools.dropwhile(lambda value: value not in ("off", "on"), static)
            values |= _named(_SEGMENTATION_STATIC, choices)
        elif "fog_level" in values and version == 1:
            values["dark_range"] = np.full(np.shape(values["fog_level"]), 0.05)  # It was fixed.
        parts[place] = values
    return parts


def with_added_arrays(
    stored: dict[str, Any], version: int, expected: Mapping[str, Any]
) -> dict[str, Any]:
    """Version 4 added colours and a lapse, 5 peaks and 6 named classes. 0 stands for unknown."""
    added = {}
    for name in expected:
        if any(version < since and part in name for part, since in _ADDED.items()):
            added[name] = np.zeros(expected[name].shape, expected[name].dtype)
        latest = name.replace("/plus_rescoring/peak_logit", "/plus_rescoring/latest_logit")
        if version < 5 and latest != name and latest in stored:
            added[name] = stored[latest]
    return stored | added


def _detection_static(static: Iterator[str]) -> dict[str, Any]:
    """The list has the names of a method's groups of settings, and then each group's values."""
    groups = []
    for value in static:
        if value.endswith("Settings"):
            groups.append(value)
        elif groups:
            static = itertools.chain([value], static)
            break
    return _named(" ".join(_DETECTION_STATIC.get(group, "") for group in groups), static)


def _named(names: str, values: Iterator[str]) -> dict[str, Any]:
    pairs = zip(names.split(), values, strict=False)
    return {name: int(value) if value.isdigit() else value for name, value in pairs}


def _with_detection_layout(
    parts: Mapping[str, Any], method: str, expected: Mapping[str, Any]
) -> dict[str, Any]:
    """Updates the arrays of the detection method whose state has the path `method`."""
    migrated = {}
    for name, array in parts.items():
        if name.startswith(f"{method}.layers"):
            own = name.removeprefix(method)
            for old, new in _RENAMED.items():
                own = own.replace(old, new)
            name = method + own
        migrated[name] = array
    if f"{method}.layers['plus_tracker'].votes" in migrated:
        migrated = _with_new_tracker(migrated, f"{method}.layers", expected)

    # Version 1 kept the class embeddings in every method, whether it read them or not.
    name = f"{method}.class_embeddings"
    if not expected[name].size and expected[name].shape[1:] == migrated[name].shape:
        migrated[name] = expected[name]

    # The clock had only a float32 time. Once that is coarse, the next interval cannot be measured.
    clock = f"{method}.clock"
    time = migrated[f"{clock}.time"].read()
    migrated[f"{clock}.timed"] = migrated[f"{clock}.timed"].read() & (np.spacing(abs(time)) < 0.01)
    migrated[f"{clock}.time_remainder"] = np.zeros_like(time)
    migrated[f"{clock}.pace"] = np.minimum(migrated[f"{clock}.interval"].read(), np.float32(0.5))
    return migrated


def _with_new_tracker(
    parts: Mapping[str, Any], layers: str, expected: Mapping[str, Any]
) -> dict[str, Any]:
    """trust_plus keeps its tracks, their filters and their ids. What it lacked starts afresh."""
    tracker, rescoring = f"{layers}['plus_tracker']", f"{layers}['plus_rescoring']"
    added = {
        f"{tracker}.logit": parts[f"{rescoring}.latest_logit"],
        f"{tracker}.motion.weight": parts[f"{tracker}.strength.total"],
    }
    fresh = {
        f"{tracker}.continuity": 1,
        f"{tracker}.image_size": 0,
        f"{tracker}.stride": 0,
        f"{rescoring}.extent": [0, 0, 1, 1],
        f"{rescoring}.moments": 0,
    }
    for name in fresh.keys() & expected.keys():
        added[name] = np.full(expected[name].shape, fresh[name], np.float32)
    gone = f"{tracker}.appearance", f"{rescoring}.moments."
    return {name: x for name, x in parts.items() if not name.startswith(gone)} | added


def backlog(
    stored: Mapping[str, Any], settings: Mapping[str, Any], layers: Mapping[str, Any]
) -> dict[str, Any]:
    """Updates the frames that an offline run of 0.2.0 had yet to smooth, given its state."""
    plus = layers.get("plus_rescoring")
    next_id = plus.next_id if plus else layers["tracker"].slots.next_key
    shifts = stored[".trace.camera_shift"]
    return {
        **stored,
        **{f".trace.settings[{k!r}]": np.full(len(shifts), v, "f4") for k, v in settings.items()},
        ".trace.camera_zoom": np.zeros_like(shifts),
        "next_id": np.array(next_id if len(shifts) > len(stored["times"]) else 0),
    }


def _with_split_moments(
    stored: Mapping[str, npz.AnyArray], expected: Mapping[str, np.ndarray]
) -> dict[str, npz.AnyArray]:
    """In version 1, Adam kept each moment of all tensors in one vector, the large ones too."""
    migrated = dict(stored)
    for name in expected:
        if not (leaf := _ADAM_LEAF.fullmatch(name)) or leaf["tensor"]:
            continue
        if (old := leaf["part"] + leaf["field"]) not in stored:
            continue
        migrated.pop(old, None)
        migrated[name] = values = npz.whole(stored[old])
        trained = f"{leaf['learned']}.student.{('weights', 'prompts')[int(leaf['index'])]}"
        tensors = {k.removeprefix(trained): v for k, v in expected.items() if k.startswith(trained)}
        sizes = [tensor.size for tensor in tensors.values()]
        if values.shape != (sum(sizes),):  # The count of steps, or another method's moments.
            continue
        small = [values[:0]]
        for key, piece in zip(tensors, np.split(values, np.cumsum(sizes)[:-1]), strict=True):
            if (large := name.replace("['small']", "['large']") + key) in expected:
                migrated[large] = piece.reshape(tensors[key].shape)
            else:
                small.append(piece)
        migrated[name] = np.concatenate(small)
    return migrated
