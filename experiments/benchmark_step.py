"""Times the steps of trust and trust_plus under scan, side by side with `trackers`' ByteTrack.

python -m experiments.benchmark_step --data=CLIPS --videos='*.clear'
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import supervision
import trackers
from absl import flags
from matplotlib.figure import Figure

from experiments import study
from experiments.mimic import mimic_grounding_dino
from experiments.timing import describe_machine, timed
from trust_jax.data.recording.read import Recording
from trust_jax.detection import replay
from trust_jax.detection.methods import make_adapter
from trust_jax.evaluation.report import markdown

FLAGS = flags.FLAGS

_SAME, _FEWER = "ByteTrack, same boxes", "ByteTrack, strong boxes"


def measure() -> study.Output:
    data = study.load_data()
    times = {"900 queries, 256 features, 20 objects": _milliseconds(crowd(FLAGS.frames))}
    times |= {video.name: _milliseconds(video.load()[: FLAGS.frames]) for video in data.videos}
    table = markdown(
        ["Milliseconds a frame", *FLAGS.methods, _SAME, _FEWER, f"{FLAGS.methods[-1]} / same"],
        [[name, *row.values(), row[FLAGS.methods[-1]] / row[_SAME]] for name, row in times.items()],
    )
    intro = (
        f"The median of {FLAGS.repeats} rounds after compilation, on {describe_machine()}. The "
        "strong boxes are those that survive NMS and reach the detector's weak score; choosing "
        "them is not timed."
    )
    return study.Output(f"# Time of a step\n\n{intro}\n\n{table}", {"ms": times}, _plot(times))


def crowd(frames: int, objects: int = 20, dim: int = 256, classes: int = 6) -> Recording:
    """Objects that drift across an image, as Grounding DINO might report them."""
    rng = np.random.default_rng(0)
    start, speed = rng.uniform((100, 100), (1100, 600), (objects, 2)), rng.normal(size=(objects, 2))
    corners = start + 0.5 * np.arange(frames)[:, None, None] * speed
    boxes = np.concatenate([corners, corners + rng.uniform(40, 120, (objects, 2))], axis=-1)
    labels, embeddings = np.arange(objects) % classes, rng.normal(size=(classes, dim))
    looks = embeddings[labels] + rng.normal(size=(objects, dim))
    probs = 0.8 * np.eye(classes)[labels] + 0.2 / classes
    recording = Recording.from_arrays(
        boxes=boxes + rng.normal(size=boxes.shape),
        scores=rng.uniform(0.6, 1, (frames, objects)),
        class_probs=np.broadcast_to(probs, (frames, objects, classes)),
        features=looks + 0.2 * rng.normal(size=(frames, objects, dim)),
        class_embeddings=embeddings,
        class_names=[f"class {index}" for index in range(classes)],
        image_size=(1280, 800),
        fps=30,
    )
    return mimic_grounding_dino(recording, "linear")


def _milliseconds(recording: Recording) -> dict[str, float]:
    """The contenders take turns, so that a busy spell of the machine slows them alike."""
    contenders = {name: _ours(name, recording) for name in FLAGS.methods}
    contenders[_SAME] = _bytetrack(recording, duplicate_weight=1, floor=0)
    contenders[_FEWER] = _bytetrack(recording, 0, recording.spec.score_scale.weak)
    rounds = [
        {name: timed(work)[1].seconds for name, work in contenders.items()}
        for _ in range(FLAGS.repeats)
    ]
    return {
        name: 1000 * statistics.median(seconds[name] for seconds in rounds) / len(recording)
        for name in contenders
    }


def _ours(method: str, recording: Recording) -> Callable[[], Any]:
    adapter = make_adapter(method)
    # One length for all recordings, to compile once. The padding is skipped.
    frames = replay.pad_chunk(next(recording.chunks(len(recording))), FLAGS.frames)
    inputs = adapter.init(recording.spec), jax.device_put(frames), len(recording)
    scan = functools.partial(replay.scan_chunk, adapter.step, *inputs)
    jax.block_until_ready(scan())
    return lambda: jax.block_until_ready(scan())


def _bytetrack(recording: Recording, duplicate_weight: float, floor: float) -> Callable[[], Any]:
    _, found = replay.run(make_adapter("vanilla", duplicate_weight=duplicate_weight), recording)
    frames = [
        supervision.Detections(each.boxes[kept], confidence=each.scores[kept])
        for each in found
        for kept in [each.valid & (each.scores >= floor)]
    ]
    # Its default thresholds are above the scores of a detector such as Grounding DINO.
    confident = recording.spec.score_scale.confident
    make = functools.partial(
        trackers.ByteTrackTracker,
        frame_rate=recording.fps,
        track_activation_threshold=confident,
        high_conf_det_threshold=confident,
    )
    return lambda: list(map(make().update, frames))


def _plot(times: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(9, 1.5 + 0.35 * len(times)), layout="constrained")
    axes = figure.subplots()
    for contender in next(iter(times.values())):
        axes.plot([row[contender] for row in times.values()], list(times), "o", label=contender)
    axes.set(xlabel="Milliseconds a frame", xlim=(0, None))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4)
    return figure


if __name__ == "__main__":
    flags.DEFINE_list("methods", ["trust", "trust_plus"], "The last is divided by ByteTrack.")
    flags.DEFINE_integer("frames", 150, "The most frames of each recording to time.", 1)
    flags.DEFINE_integer("repeats", 5, "How many rounds to time.", 1)
    study.run("benchmark_step", measure)
