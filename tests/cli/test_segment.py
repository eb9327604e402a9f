# ruff: noqa: F811 (a test's argument names the fixture that is imported)
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from experiments.segmentation.reference import Inference
from tests.fakes import write_video
from tests.segmentation.helpers import (  # noqa: F401
    CLASSES,
    labels,
    model,
    picture,
    save,
    write_folders,
)
from trust_jax import read_video
from trust_jax.jobs.segment import MaskWriter
from trust_jax.models.segmenter import SegmenterFiles


@pytest.fixture
def segment(cli, model, tmp_path, monkeypatch):
    """Runs in a folder with three images and their labels."""
    monkeypatch.chdir(tmp_path)
    write_folders(tmp_path, 3)
    return lambda *flags, input="images": cli(
        "segment", input, f"--model={model}", "--out=out", *flags
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_gets_masks_overlays_metrics_and_a_model(segment, tmp_path):
    assert segment("--labels=labels")[0] == 0
    out = tmp_path / "out"
    masks = np.array([PIL.Image.open(out / f"masks/{index}.png") for index in range(3)])
    truth = np.array([labels(index) for index in range(3)])
    masks, truth = masks[truth != 255], truth[truth != 255]
    ious = [
        np.sum((masks == c) & (truth == c)) / np.sum((masks == c) | (truth == c))
        for c in range(CLASSES)
    ]
    assert json.loads((out / "metrics.json").read_text())["miou"] == pytest.approx(
        100 * np.mean(ious)
    )
    assert PIL.Image.open(out / "overlays/2.jpg").size == (54, 30)
    assert Inference(out / "model")(picture(0)).shape == (30, 54)
    assert json.loads((out / "run.json").read_text())["complete"]


def test_source_masks_are_transformers(segment, model, tmp_path):
    assert segment("--method=source", input="images/1.png")[0] == 0
    mask = PIL.Image.open(tmp_path / "out/masks/1.png")
    np.testing.assert_array_equal(mask, Inference(model)(picture(1)))


def test_masks_show_their_classes_in_the_legend_s_colours(segment, tmp_path):
    segment()
    mask = PIL.Image.open(tmp_path / "out/masks/0.png")
    colours = np.reshape(mask.getpalette(), (-1, 3))[:CLASSES].tolist()
    legend = {colour for _, colour in PIL.Image.open(tmp_path / "out/legend.png").getcolors(9999)}
    assert len(legend.intersection(map(tuple, colours))) == CLASSES
    np.testing.assert_array_equal(mask.convert("RGB"), np.take(colours, mask, axis=0))
    assert segment("--labels=out/masks", "--out=again")[0] == 0
    assert json.loads((tmp_path / "again/metrics.json").read_text())["miou"] == 100


def test_a_comparison_has_the_source_model_s_masks_and_scores(segment, model, tmp_path):
    segment("--labels=labels", "--method=source", "--out=source")
    segment("--labels=labels", "--compare", "--max_frames=1")
    assert "ran with --compare" in segment("--labels=labels", "--resume")[1]
    assert segment("--labels=labels", "--compare", "--resume")[0] == 0
    own, source = (json.loads(Path(x, "metrics.json").read_text()) for x in ("out", "source"))
    assert own["source"] | {"version": 1} == source and own["confusion"] != source["confusion"]
    mask = PIL.Image.open("out/source_masks/1.png")
    np.testing.assert_array_equal(mask, Inference(model)(picture(1)))
    both, alone = (np.array(PIL.Image.open(f"{x}/overlays/1.jpg"), int) for x in ("out", "source"))
    assert both.shape == (30, 108, 3) and np.abs(both[16:, :48] - alone[16:, :48]).mean() < 2


def test_ttap_saves_its_prompts(segment, tmp_path):
    assert segment("--method=ttap")[0] == 0
    assert (tmp_path / "out/model/model_prompts.safetensors").exists()


def test_a_video_is_scored_on_its_labelled_frames(segment, tmp_path):
    write_video(tmp_path / "clip.mp4", [picture(seed) for seed in range(5)])
    assert segment("--labels=labels", "--max_frames=4", input="clip.mp4")[0] == 0
    assert sorted(path.name for path in (tmp_path / "out/masks").iterdir())[-1] == "000003.png"
    assert len(list(read_video(tmp_path / "out/overlay.mp4"))) == 4
    assert json.loads((tmp_path / "out/metrics.json").read_text())["frames"] == 3


def test_video_labels_that_count_from_one_are_refused(segment, tmp_path):
    write_video(tmp_path / "clip.mp4", [picture(seed) for seed in range(2)])
    (tmp_path / "labels/0.png").unlink()
    assert "count from 0" in segment("--labels=labels", input="clip.mp4")[1]


def test_results_are_replaced_only_on_request_and_only_by_a_run_that_can_work(segment, tmp_path):
    segment("--labels=labels")
    before = contents(tmp_path / "out")
    assert "--overwrite" in segment()[1]
    assert "would be overwritten" in segment("--overwrite", input="out/overlays")[1]
    assert "would be overwritten" in segment("--overwrite", "--model=out/model")[1]
    (tmp_path / "images/2.png").write_bytes(b"broken")
    assert "2.png cannot be read" in segment("--overwrite")[1]
    assert contents(tmp_path / "out") == before
    assert segment("--overwrite", "--max_frames=1")[0] == 0
    assert not (tmp_path / "out/metrics.json").exists()
    assert not (tmp_path / "out/masks/1.png").exists()


def test_masks_that_segment_did_not_write_are_never_replaced(segment, tmp_path):
    own = save(labels(0), tmp_path / "out/masks/mine.png")
    assert "not written by segment" in segment("--overwrite")[1]
    assert own.exists()


@pytest.mark.parametrize("is_listed", [True, False])
def test_overwriting_keeps_what_the_user_added(segment, tmp_path, is_listed):
    segment("--method=source")
    if not is_listed:
        (tmp_path / "out/.trust-jax-files").unlink()
    own = [save(labels(0), tmp_path / f"out/{name}/mine.png") for name in ("masks", "model")]
    assert segment("--method=source", "--overwrite", "--max_frames=1")[0] == 0
    assert all(map(Path.exists, own)) and not (tmp_path / "out/masks/1.png").exists()
    save(labels(0), tmp_path / "out/masks/1.png")
    assert "1.png was not written" in segment("--overwrite")[1]


@pytest.mark.parametrize("source", ["images", "clip.mp4"])
def test_a_resumed_run_equals_an_uninterrupted_one(segment, tmp_path, source):
    write_video(tmp_path / "clip.mp4", [picture(seed) for seed in range(3)])
    flags = "--method=ttap", "--labels=labels"
    assert segment(*flags, "--out=whole", input=source)[0] == 0
    assert segment(*flags, "--max_frames=1", input=source)[0] == 0
    assert "method=" in segment("--labels=labels", "--resume", input=source)[1]
    assert "other labels" in segment("--method=ttap", "--resume", input=source)[1]
    for _ in range(2):
        assert segment(*flags, "--resume", input=source)[0] == 0
        for path, content in contents(tmp_path / "whole").items():
            name = path.relative_to(tmp_path / "whole")
            if name.suffix in (".png", ".jpg", ".json") or name.name == "model.safetensors":
                assert (tmp_path / "out" / name).read_bytes() == content, name
    assert source == "images" or len(list(read_video(tmp_path / "out/overlay.mp4"))) == 3


def test_settings_may_be_in_the_home_folder(segment, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "s.json").write_text('{"method": "source"}')
    assert segment("--settings=~/s.json")[0] == 0


def test_ctrl_c_keeps_whole_masks_their_metrics_and_the_model(segment, tmp_path, monkeypatch):
    write = MaskWriter.write

    def interrupted(self, picture, mask):
        if picture.name == "1":
            signal.raise_signal(signal.SIGINT)
        write(self, picture, mask)

    monkeypatch.setattr(MaskWriter, "write", interrupted)
    status, errors = segment("--labels=labels")
    assert status == 130
    assert "--resume" in errors
    run, metrics = (
        json.loads((tmp_path / f"out/{n}.json").read_text()) for n in ("run", "metrics")
    )
    assert (run["complete"], run["frames"], metrics["frames"]) == (False, 2, 2)
    assert PIL.Image.open(tmp_path / "out/masks/1.png").size == (54, 30)
    assert (tmp_path / "out/model/model.safetensors").exists()


def test_bad_labels_are_found_before_the_weights_are_fetched(segment, tmp_path, monkeypatch):
    monkeypatch.setattr(SegmenterFiles, "load", None)
    save(labels(0) | 8, tmp_path / "labels/2.png")
    assert "2.png holds the id" in segment("--labels=labels")[1]


def test_a_model_without_its_image_processor_is_refused(segment, model, tmp_path):
    shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("preprocessor*"))
    assert "Save the image processor" in segment("--model=bare")[1]


def test_a_stream_is_refused(segment):
    assert "reads files" in segment(input="-")[1]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--method=tnet", "Nearest"),
        ("--size=540", "960x540"),
        ("--size=1x1", "size must be"),
        ("--labels=nowhere", "not a folder"),
        ("--labels=.", "No image has labels"),
        ("--labels=images", "cannot be told from labels"),
    ],
)
def test_bad_input_writes_nothing(segment, tmp_path, flag, message):
    status, errors = segment(flag)
    assert status != 0
    assert message in errors
    assert not (tmp_path / "out").exists()
