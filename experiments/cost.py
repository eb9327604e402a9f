"""Measures each method's time and memory, a 64-setting sweep, and growth at ten times the size.

python -m experiments.cost --data=SHIFT_OR_CLIPS
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from absl import flags
from matplotlib.figure import Figure

from experiments import study
from experiments.timing import describe_machine, timed
from trust_jax.data.dataset import LabelledRecording
from trust_jax.data.recording.read import ROW_FIELDS, Recording
from trust_jax.detection import replay
from trust_jax.detection.methods import DEFAULT_METHOD, METHODS, make_adapter
from trust_jax.detection.settings import settings_of
from trust_jax.evaluation.report import markdown, summarise
from trust_jax.jobs.tune import search_ranges

FLAGS = flags.FLAGS

_SWEEP_SETTINGS = 64
_GROWTH = 10
_TARGET_FPS = 1000
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def measure() -> study.Output:
    data = study.load_data()
    methods = {name: _method_cost(name, data) for name in FLAGS.methods}
    first = data._replace(videos=data.videos[:1])
    sweep = _sweep_cost(first)
    growth = {
        "frames": _growth_in_frames(first.videos[0].load()),
        "videos": _growth_in_videos(data),
    }

    columns = {
        "fps": "Frames a second",
        "slowest_fps": "On the slowest video",
        "compile_seconds": "Compilation (s)",
        "state_megabytes": "State (MB)",
        "chunk_megabytes": "Chunk in flight (MB)",
    }
    sections = [
        "# Time and memory",
        f"Replay with `trust_jax.run`, after compilation, on {describe_machine()}. "
        f"{data.describe()}",
        markdown(
            ["Method", *columns.values()],
            [[name, *(cost[key] for key in columns)] for name, cost in methods.items()],
        ),
        f"A sweep of {_SWEEP_SETTINGS} settings of {FLAGS.method} over {sweep['frames']} frames "
        f"took {sweep['seconds']:.1f} s, mAP included. Compilations: {sweep['compilations']}.",
        markdown(
            [f"Growth of {FLAGS.method} in", "Size", "Seconds", "Size", "Seconds", "Ratio"],
            [
                [name, *small, *large, large[1] / small[1]]
                for name, (small, large) in growth.items()
            ],
        ),
    ]
    details = {"data": data.describe(), "methods": methods, "sweep": sweep, "growth": growth}
    return study.Output("\n\n".join(sections), details, _plot(methods))


def _method_cost(name: str, data: study.Data) -> dict[str, Any]:
    adapter = make_adapter(name)
    recording = data.videos[0].load()
    state, length = adapter.init(recording.spec), replay.chunk_length(recording.spec)
    chunk = replay.pad_chunk(next(recording.chunks(length)), length)
    program, compiling = timed(
        lambda: replay.scan_chunk.lower(adapter.step, state, chunk, length).compile()
    )
    memory = program.memory_analysis()
    in_flight = (
        memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    )

    frames, seconds = np.array([_replay_cost(name, video.load()) for video in data.videos]).T
    return {
        "fps": round(frames.sum() / seconds.sum()),
        "slowest_fps": round((frames / seconds).min()),
        "compile_seconds": compiling.seconds,
        "state_megabytes": sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e6,
        "chunk_megabytes": in_flight / 1e6,
        "settings": settings_of(state),
    }


def _replay_cost(name: str, recording: Recording) -> tuple[int, float]:
    run = functools.partial(replay.run, make_adapter(name))
    run(recording[:1])  # Compiles, if this recording's shapes are new.
    return len(recording), timed(lambda: run(recording))[1].seconds


def _sweep_cost(data: study.Data) -> dict[str, Any]:
    benchmark = data.benchmark()
    ranges = search_ranges(make_adapter(FLAGS.method).init(benchmark.specs[0]), ())
    rng = np.random.default_rng(0)
    adapters = [
        make_adapter(
            FLAGS.method, **{name: rng.uniform(*bounds) for name, bounds in ranges.items()}
        )
        for _ in range(_SWEEP_SETTINGS)
    ]
    events = []

    def listen(event: str, *_: Any, **__: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    seconds = timed(lambda: benchmark.sweep(adapters))[1].seconds
    jax.monitoring.unregister_event_duration_listener(listen)
    frames = len(data.videos[0].load())
    return {"frames": frames, "seconds": seconds, "compilations": events.count(_COMPILE_EVENT)}


def _growth_in_frames(recording: Recording) -> list[tuple[int, float]]:
    """Replays one video, and the same played ten times in a row."""
    whole = next(recording.chunks(len(recording)))._asdict()
    costs = []
    for copies in (1, _GROWTH):
        longer = dataclasses.replace(
            recording,
            rows={name: np.concatenate([whole[name]] * copies) for name in ROW_FIELDS},
            span=range(copies * len(recording)),
            times=np.arange(copies * len(recording)) / recording.fps,
            observed=np.tile(recording.observed, copies),
            image_sizes=np.tile(recording.image_sizes, (copies, 1)),
        )
        costs.append(_replay_cost(FLAGS.method, longer))
    return costs


def _growth_in_videos(data: study.Data) -> list[tuple[int, float]]:
    """Loads, replays and scores the videos, and ten copies of each."""

    def score(videos: list[LabelledRecording]) -> None:
        summarise(data._replace(videos=videos).benchmark().score(make_adapter(FLAGS.method)))

    score(data.videos[:1])  # Compiles.
    sets = data.videos, data.videos * _GROWTH
    return [(len(videos), timed(functools.partial(score, videos))[1].seconds) for videos in sets]


def _plot(methods: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(10, 1.5 + 0.35 * len(methods)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    for axes, key, title in (
        (speed, "fps", "Frames a second"),
        (memory, "state_megabytes", "State (MB)"),
    ):
        bars = axes.barh(list(methods), [cost[key] for cost in methods.values()])
        axes.bar_label(bars, fmt="%d" if key == "fps" else "%.2f", padding=2)
        axes.set(xlabel=title, xmargin=0.15)
    speed.axvline(_TARGET_FPS, color="0.3", linestyle=":")
    speed.invert_yaxis()
    figure.suptitle("Cost of replaying each method")
    return figure


if __name__ == "__main__":
    flags.DEFINE_list("methods", list(METHODS), "The methods to time.")
    flags.DEFINE_enum("method", DEFAULT_METHOD, list(METHODS), "The one to sweep and scale up.")
    study.run("cost", measure)
