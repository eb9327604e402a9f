import json

import numpy as np
import PIL.Image
import pytest

from experiments import paper_figures
from experiments.random_checkpoints import write_random_checkpoint
from tests.data.miniature_shift import SEQUENCES, write_shift
from tests.evaluation.scenes import finish, start_python, write_clips
from trust_jax import load_recording
from trust_jax.data.shift import CLASS_NAMES
from trust_jax.detection.methods import METHODS


def run_script(name, data, out, *flags):
    """Returns a script's Markdown and JSON, having checked that it drew something."""
    finish(start_python("-m", f"experiments.{name}", f"--data={data}", f"--out={out}", *flags))
    with PIL.Image.open(out / f"{name}.png") as plot:
        assert np.asarray(plot).std() > 10
    return (out / f"{name}.md").read_text(), json.loads((out / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("data"), (12, 9), ("clear", "fog", "night"))


def test_shift_from_its_download_to_the_tables(tmp_path):
    write_shift(tmp_path)
    model = write_random_checkpoint(tmp_path / "model")
    out = tmp_path / "out"
    text, details = run_script("table3", tmp_path, out, f"--model={model}", "--methods=bca_plus")
    for name, (length, *_) in SEQUENCES.items():
        recording = load_recording(out / f"shift_recordings/{name}.npz")
        assert (len(recording), recording.spec.class_names) == (length, CLASS_NAMES)
    for scoring in ("objectness", "paper"):
        row = details["results"][scoring]["bca_plus"]
        assert (row["settings"]["scoring"], row["frames"]) == (scoring, 12)
        assert list(row["per_condition"]) == ["daytime clear", "daytime foggy", "night clear"]
        assert len(row["per_shift_type"]) == 3
    assert "not SHIFT" not in text

    flags = "--norecord", "--methods=vanilla", "--scoring=paper"
    _, ablation = run_script("table4", tmp_path, out, *flags)
    per_video = details["results"]["paper"]["vanilla"]["per_video"]
    assert ablation["results"]["paper"]["vanilla"]["per_video"] == {
        "028b-3dfe": per_video["028b-3dfe"]
    }


def test_table_1_on_clips_has_daytime_columns_and_true_means(clips, tmp_path):
    text, details = run_script(
        "table1", clips, tmp_path, "--methods=vanilla", "--scoring=objectness"
    )
    cells = details["results"]["objectness"]["vanilla"]["per_condition"]
    assert list(cells) == ["daytime clear", "daytime foggy"]
    ours, papers = (line.split("|") for line in text.splitlines() if line.startswith("| vanilla"))
    assert ours[4].strip() == f"{np.mean([cell['map50'] for cell in cells.values()]):.2f}"
    assert papers[7].strip() == "26.69"
    assert "not SHIFT" in text


def test_the_papers_rows_are_all_methods():
    assert METHODS.keys() >= paper_figures.METHODS
    assert (len(paper_figures.TABLE_4), len(paper_figures.TABLE_3["vanilla"])) == (9, 13)


def test_sensitivity_ranks_the_setting_that_matters_first(clips, tmp_path):
    flags = "--method=vanilla", "--search=confident_score,duplicate_weight", "--points=2"
    _, details = run_script("sensitivity", clips, tmp_path, *flags)
    changes = {name: [p["mean"] for p in points] for name, points in details["curves"].items()}
    assert list(changes) == ["duplicate_weight", "confident_score"]
    assert changes["confident_score"] == [0, 0]  # It sets only what is shown.
    assert changes["duplicate_weight"][0] != 0


def test_cost_counts_one_compilation_and_scales_tenfold(clips, tmp_path):
    flags = "--methods=vanilla", "--method=vanilla", "--videos=clip0.*"
    _, details = run_script("cost", clips, tmp_path, *flags)
    assert details["sweep"]["compilations"] == 1
    sizes = {name: [size for size, _ in costs] for name, costs in details["growth"].items()}
    assert sizes == {"frames": [12, 120], "videos": [3, 30]}
    assert details["methods"]["vanilla"]["chunk_megabytes"] > 0
