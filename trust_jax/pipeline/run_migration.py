"""Brings the runs that earlier releases wrote up to date."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

# What version 1 of run.json meant by lacking them.
_IMPLIED: dict[str, Any] = {
    "input": "",
    "input_fingerprint": None,
    "max_frames": None,
    "complete": False,
    "settings": {},
}
_IMPLIED_BY_COMMAND: dict[str, dict[str, Any]] = {
    "detect": {"tile_size": 0, "class_thresholds": {}, "given_settings": []},
    "segment": {"frames": 0},
}
_GROWING = "checkpoint.npz", "detections.jsonl", "boxes.npy"
MODEL_FILES = (
    *("model/config.json", "model/preprocessor_config.json"),
    *("model/model.safetensors", "model/model_prompts.safetensors"),
)


def current_run(run: dict[str, Any], command: str) -> dict[str, Any]:
    """Returns the contents of a run.json of any version as this release would write them."""
    if run["version"] > 1:
        return run
    run.pop("revision", None)  # It was the name asked for, not the commit.
    return {"command": command} | _IMPLIED | _IMPLIED_BY_COMMAND[command] | run


def unlisted_files(folder: Path, run: Mapping[str, Any]) -> Iterator[str]:
    """Yields the files that a run must have written, for a run without its list of them."""
    if run["command"] == "detect":
        yield from _GROWING
        if Path(run["input"]).suffix.lower() not in (".npz", ".csv", ".json", ".txt"):
            yield "annotated.mp4"
        if run["versions"]["trust_jax"] != "0.1.0":
            yield "timeline.npy"
            yield from ("summary.json", "tracks.csv", "summary.png") if run["complete"] else ()
    else:
        yield from MODEL_FILES if run["frames"] else ()
        if (folder / "overlay.mp4").exists():
            yield "overlay.mp4"
            yield from (f"masks/{frame:06d}.png" for frame in range(run["frames"]))
        for overlay in (folder / "overlays").rglob("*.jpg"):  # Each mask came with one.
            name = overlay.relative_to(folder / "overlays").with_suffix("").as_posix()
            if (folder / f"masks/{name}.png").exists():
                yield from (f"masks/{name}.png", f"overlays/{name}.jpg")
    if run["version"] > 1:
        yield from ("checkpoint.npz", "frames.jsonl")
