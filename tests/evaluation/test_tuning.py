import json

import numpy as np
import pytest

from experiments.clips import clip_videos
from tests.evaluation.scenes import write_clips
from trust_jax import SATURATING, chain, detect, make_adapter
from trust_jax.cli.main import main
from trust_jax.detection.nms import NMS
from trust_jax.errors import InputError
from trust_jax.evaluation.benchmark import Benchmark
from trust_jax.jobs.evaluate import evaluate
from trust_jax.jobs.tune import search, split, tune
from trust_jax.options import EvaluateOptions
from trust_jax.options import TuneOptions as Options

# Every object is seen twice, so suppressing duplicates pays.
NO_NMS = {"nms_iou": 1.0, "duplicate_weight": 0.0}
FLAGS = {
    "method": "vanilla",
    "settings": NO_NMS,
    "search": ["nms_iou"],
    "trials": 16,
    "held_out": ["clip2"],
}


@pytest.fixture
def videos(tmp_path):
    return clip_videos(write_clips(tmp_path, (12, 9, 10), ("clear", "fog")))


def test_the_reported_gain_is_that_of_the_written_settings_on_unseen_clips(videos, tmp_path):
    tuned = tune(
        tmp_path / "recordings", tmp_path / "clips", tmp_path / "new/settings.json", **FLAGS
    )
    written = json.loads((tmp_path / "new/settings.json").read_text())
    assert (written["method"], written["settings"]) == ("vanilla", tuned.settings)
    assert tuned.held_out.videos == ["clip2.clear", "clip2.fog"]
    assert not set(tuned.held_out.videos) & set(tuned.searched.videos)
    adapters = [make_adapter("vanilla", **settings) for settings in (NO_NMS, written["settings"])]
    before, after = Benchmark(videos[-2:]).sweep(adapters)[..., 0].mean(axis=1)
    assert tuned.held_out.gain.mean == pytest.approx(after - before)
    assert after > before + 1


def test_tuned_thresholds_are_refused_on_another_score_scale(videos, tmp_path, capsys):
    file, out, path = tmp_path / "settings.json", tmp_path / "out", videos[0].path
    tuned = tune(tmp_path / "recordings", tmp_path / "clips", file, **FLAGS)
    other = "moderate" if videos[0].load().spec.score_scale == SATURATING else "saturating"
    with pytest.raises(InputError, match="another score scale"):
        detect(path, None, out, method="vanilla", settings=tuned.settings, score_scale=other)
    command = ["detect", str(path), f"--settings={file}", f"--out={out}", "--overwrite"]
    assert main([*command, f"--score_scale={other}"]) == 1 and not out.exists()
    assert "their duplicate_weight would not fit" in capsys.readouterr().err
    assert main(command) == 0

    written = json.loads(file.read_text())
    file.write_text(json.dumps(written | {"score_scales": [[0.1, 0.2, 0.3, 0]]}))
    with pytest.raises(InputError, match="another score scale"):
        tune(tmp_path / "recordings", tmp_path / "clips", **FLAGS | {"settings": file})
    # An overlap suits any scale, and version 1 named none.
    old = {"version": 1, "method": "vanilla", "settings": NO_NMS}
    for content in written | {"settings": {"nms_iou": 0.5}}, old:
        file.write_text(json.dumps(content))
        assert main([*command, f"--score_scale={other}"]) == 0


def test_held_out_videos_cannot_steer_the_search_but_can_reject_it(videos):
    tuned = search(videos, Options(**FLAGS))
    for video in videos[-2:]:  # Now each weaker duplicate is the only one with the right class.
        arrays = dict(np.load(video.path))
        arrays["class_probs"][:, :4] = arrays["class_probs"][:, :4, ::-1]
        np.savez(video.path, **arrays)
    again = search(videos, Options(**FLAGS))
    assert again.searched == tuned.searched
    assert again.held_out.gain.mean < 0
    assert again.settings == NO_NMS


@pytest.mark.parametrize("seed", range(4))
def test_copies_of_a_clip_stay_together(videos, seed):
    searched, held_out = split(videos, Options(seed=seed))
    assert (len(searched), len(held_out), len({video.clip for video in held_out})) == (4, 2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": ["clip0", "clip1", "clip2"]}, "another to hold out"),
        ({"held_out": ["clip9"]}, "Unknown clip"),
        ({"method": "vanilla", "search": ["nms"]}, "'nms_iou'"),
        ({"method": "vanila"}, "Unknown method"),
    ],
)
def test_bad_options_are_refused(videos, options, message):
    with pytest.raises(InputError, match=message):
        search(videos, Options(**options))


def test_a_method_that_needs_plain_frames_is_not_tuned_on_views(videos):
    np.savez(videos[0].path, **dict(np.load(videos[0].path)) | {"views": True})
    with pytest.raises(InputError, match="needs plain frames"):
        search(videos, Options(method="tracking"))


def test_an_existing_file_is_kept(videos, tmp_path):
    (mine := tmp_path / "mine.json").write_text("{}")
    for out, message in (mine, "--overwrite"), (videos[0].path, "one of the inputs"):
        with pytest.raises(InputError, match=message):
            tune(tmp_path / "recordings", tmp_path / "clips", out, **FLAGS)
    assert len(videos[0].load()) == 12 and mine.read_text() == "{}"


def test_its_own_file_may_be_replaced_among_the_labels(videos, tmp_path):
    out, labels = tmp_path / "clips/settings.json", tmp_path / "clips"
    tune(tmp_path / "recordings", labels, out, **FLAGS)
    again = tune(tmp_path / "recordings", labels, out, overwrite=True, seed=1, **FLAGS)
    assert json.loads(out.read_text())["settings"] == again.settings


def test_a_user_s_own_chain_is_tuned_like_the_built_in_method(videos, tmp_path):
    own = FLAGS | {"method": chain(NMS)}
    tuned = tune(tmp_path / "recordings", tmp_path / "clips", **own)
    assert tuned == search(videos, Options(**FLAGS)) and tuned.settings != NO_NMS


@pytest.mark.parametrize("metric", ["f1", "hota"])
def test_the_reported_figure_is_that_of_evaluate(videos, tmp_path, metric):
    flags = {"method": "tracking", "search": ["confident_score"], "held_out": ["clip2"]}
    tuned = tune(tmp_path / "recordings", tmp_path / "clips", metric=metric, trials=2, **flags)
    detect([video.path for video in videos[-2:]], None, tmp_path / "out", method="tracking")
    report = evaluate(tmp_path / "out", EvaluateOptions(labels=tmp_path / "clips"))
    expected = np.mean([video[metric] for video in report["per_video"].values()])
    assert 0 < tuned.held_out.before == pytest.approx(expected)
    run = tmp_path / "out/clip2.fog/run.json"
    with pytest.raises(InputError, match="belongs to a run"):
        tune(tmp_path / "recordings", tmp_path / "clips", run, overwrite=True)
