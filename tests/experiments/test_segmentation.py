# ruff: noqa: F811 (a test's argument names the fixture that is imported)
import dataclasses
import importlib
import json

import numpy as np
import pytest

from experiments.segmentation import default_method, run_cache, train
from experiments.segmentation.streams import DriftedSample, LabelledStream
from experiments.segmentation.study import Result, Variant, miou_table
from tests.segmentation.helpers import model, picture, save, write_folders  # noqa: F401
from trust_jax import make_segmentation_adapter
from trust_jax.data.masks import LabelScheme, list_samples
from trust_jax.evaluation.mask_protocols import run_stream
from trust_jax.models.segmenter import SegmenterFiles


@pytest.fixture
def runs(model, tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.segmentation.streams._REPORTED_DAY_FRAMES", 4)
    write_folders(tmp_path / "day_test", 8)
    write_folders(tmp_path / "dusk", 3)
    return run_cache.RunCache(str(model), tmp_path, tmp_path / "runs", frames=2)


def test_settings_are_chosen_on_images_that_are_not_reported(runs):
    streams = [*runs.suite.weather.values(), *runs.suite.others.values()]
    reported = {frame.sample for stream in streams for frame in stream.frames}
    assert not reported & {frame.sample for frame in runs.suite.tuning.frames}
    assert [frame.drift for frame in runs.suite.tuning.frames] == ["fog", "night", "rain", "snow"]


def test_a_table_runs_nothing_twice(runs, tmp_path, monkeypatch):
    rows = {"Source": Variant("source"), "TENT": Variant("tent")}
    table = miou_table(runs, rows, runs.shifts)
    assert len(list(runs.folder.iterdir())) == 2 * 5 + len(run_cache.RATE_TRIALS)
    monkeypatch.setattr(run_cache, "run_continual", None)
    assert miou_table(runs, rows, runs.shifts) == table
    with pytest.raises(TypeError):  # Other frames are another run.
        miou_table(runs, rows, dataclasses.replace(runs, frames=1).shifts)
    Result([table]).write(tmp_path / "table")
    assert json.loads((tmp_path / "table.json").read_text())["tables"][0]["rows"] == table.rows


def test_the_default_methods_study_has_every_round(runs):
    _, rounds = default_method.study(runs).tables
    source, adapted = (runs.online(method, runs.fog)["miou"] for method in ("source", "steady"))
    assert len(rounds.rows) == 10
    assert rounds.rows[0][1] == pytest.approx(adapted - source)


@pytest.mark.parametrize(
    "script", [*(f"table{n}" for n in range(1, 6)), *(f"figure{n}" for n in range(1, 5))]
)
def test_every_script_asks_for_real_methods_and_lays_out_their_results(runs, monkeypatch, script):
    """The frozen model stands in for each method, since compiling them all takes minutes."""
    (report,) = runs.run("source", {}, [runs.fog])

    def run(self, method, settings, streams, rounds=1, **protocol):
        make_segmentation_adapter(method, **settings)
        return [report] * (rounds * len(streams))

    monkeypatch.setattr(run_cache.RunCache, "run", run)
    result = importlib.import_module(f"experiments.segmentation.{script}").study(runs)
    assert (result.figure is not None) == script.startswith("figure")
    for headers, rows in result.tables:
        assert {len(row) for row in rows} == {len(headers)}
    assert np.isfinite(result.tables[-1].rows[-1][-1])


def test_training_from_scratch_learns(model, tmp_path):
    samples = list_samples(*write_folders(tmp_path, 1))
    save(np.uint8(picture(0)[..., 0] > 128), samples[0].labels)
    untrained = SegmenterFiles(model).untrained()
    trained = train.train(untrained, samples, epochs=80, batch_size=1, rate=0.02)
    stream = LabelledStream((DriftedSample(samples[0]),), LabelScheme(5))
    _, report = run_stream(make_segmentation_adapter("source").init(trained), stream)
    assert report["pixel_accuracy"] > 75
