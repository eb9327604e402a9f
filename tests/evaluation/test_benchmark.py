"""Batched, sharded and distributed replay. `python -m` on this file is one process of a job."""

import dataclasses
import json
import socket
import sys

import chex
import jax
import numpy as np
import pytest

from experiments.clips import clip_videos
from tests.evaluation.scenes import (
    CLASSES,
    detector_arrays,
    finish,
    noisy,
    scene_labels,
    start_python,
    stock_pycocotools,
    write_clips,
)
from trust_jax import Adapter, Detections, Recording, make_adapter, run
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Scorer
from trust_jax.evaluation.batched import replay_many
from trust_jax.evaluation.benchmark import Benchmark
from trust_jax.evaluation.report import summarise
from trust_jax.runs.results import BoxTable

LENGTHS = (70, 5, 64, 130, 20)  # Around the chunk length, 64.


def tracker(**settings):
    # The paper's scoring makes every score depend on the tracks, and so on the carried state.
    return make_adapter("tracking", scoring="paper", max_tracks=8, max_candidates=8, **settings)


def one_by_one(adapter, recording):
    return BoxTable.from_detections(run(adapter, recording)[1], recording.spec.class_names)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("data"), LENGTHS)


def test_videos_of_unequal_length_under_several_settings_equal_single_runs():
    recordings = [Recording.from_arrays(**detector_arrays(n, i)) for i, n in enumerate(LENGTHS)]
    adapters = [tracker(), tracker(min_iou=0.8)]
    batched = dict(replay_many(adapters, iter(recordings), lanes_per_device=2))
    assert sorted(batched) == list(range(len(LENGTHS)))
    assert batched[0][0].track_id.max() < batched[0][1].track_id.max()
    for index, runs in batched.items():
        for adapter, found in zip(adapters, runs, strict=True):
            expected = one_by_one(adapter, recordings[index])
            assert (found.class_names, found.num_frames) == (CLASSES, LENGTHS[index])
            columns = dataclasses.astuple(found)[2:], dataclasses.astuple(expected)[2:]
            chex.assert_trees_all_close(*columns, atol=1e-5)


def test_recordings_of_different_detectors_can_be_mixed():
    arrays = detector_arrays(3)
    fewer = arrays | {name: arrays[name][:, :2] for name in ("boxes", "scores", "class_probs")}
    recordings = [Recording.from_arrays(**given) for given in (arrays, fewer, arrays)]
    runs = dict(replay_many([make_adapter("vanilla")], recordings))
    assert [len(runs[index][0].score) for index in range(3)] == [24, 6, 24]


@pytest.mark.parametrize("count", [64, 17])
def test_a_sweep_traces_once_and_keeps_its_order(folder, count):
    videos = clip_videos(folder)[:2]
    adapters = [make_adapter("vanilla", min_score=score) for score in np.linspace(0, 1, count)]
    traces = []

    @jax.jit
    def step(state, frame):
        traces.append(frame)
        return adapters[0].step(state, frame)

    compiled = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration") and "advance" in fun_name:
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    scores = Benchmark(videos).sweep([adapter._replace(step=step) for adapter in adapters])
    jax.monitoring.unregister_event_duration_listener(listen)
    assert (len(traces), len(compiled), scores.shape) == (1, 1, (count, 2, 2))
    recording = videos[1].load()
    scorer = Scorer(Alignment(videos[1].labels, CLASSES, len(recording)))
    expected = [scorer.precision(one_by_one(adapter, recording))[:2] for adapter in adapters]
    np.testing.assert_allclose(scores[:, 1], expected)
    assert len(np.unique(scores[:, 1, 0])) > 3


@pytest.mark.parametrize("state", [None, "keyed"])
def test_an_adapter_of_ones_own_is_scored_and_swept_beside_other_methods(folder, state):
    def step(state, frame):
        rows = dict.fromkeys(("scores", "class_probs", "source_query"), frame.scores)
        rows |= {"boxes": frame.boxes, "labels": frame.class_probs.argmax(-1)}
        return state, Detections(
            **rows | {"track_ids": rows["labels"] * 0 - 1, "valid": frame.scores > 0}
        )

    videos, own = (
        clip_videos(folder)[1:2],
        Adapter(lambda spec: state and {"key": jax.random.key(0), "frames": 0}, step),
    )
    benchmark, vanilla = Benchmark(videos), make_adapter("vanilla", min_score=0.9)
    report = summarise(benchmark.score(own, threshold=0.0))
    assert report["map50"] == pytest.approx(stock_pycocotools((scene_labels(5, 1), noisy(5, 1)))[0])
    assert (report["counts"]["boxes"], report["counts"]["true_boxes"]) == (40, 20)
    first, second, third = benchmark.sweep([own, vanilla, own])[:, 0, 0]
    assert first == third == pytest.approx(report["map50"])
    assert second == benchmark.sweep([vanilla])[0, 0, 0] < first


def figures(folder):
    benchmark = Benchmark(clip_videos(folder))
    report = summarise(benchmark.score(tracker()))
    per_video = [video["map"] for video in report["per_video"].values()]
    return [report["map"], report["f1"], *per_video, *benchmark.sweep([tracker()]).ravel().tolist()]


def test_two_hosts_of_two_devices_equal_one_device(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        start_python("-m", __name__, folder, address, host, JAX_NUM_CPU_DEVICES="2")
        for host in (0, 1)
    ]
    for printed in finish(*hosts):
        devices, found = json.loads(printed.splitlines()[-1])
        assert devices == 4
        assert found == pytest.approx(figures(folder), abs=1e-9)


if __name__ == "__main__":
    address = sys.argv[2]
    jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)
    print(json.dumps([jax.device_count(), figures(sys.argv[1])]))
