import json

import pytest

from tests.evaluation.scenes import finish, start_python, write_clips


def cli(*arguments):
    return start_python("-m", "trust_jax", *arguments)


def test_tune_then_detect_then_evaluate(tmp_path):
    data, settings, out = write_clips(tmp_path, (12, 9)), tmp_path / "s.json", tmp_path / "out"
    labels = f"--labels={data / 'clips'}"
    flags = [labels, f"--out={settings}", "--method=vanilla", "--trials=8", "--held_out=clip1"]
    (tuned,) = finish(cli("tune", data / "recordings", *flags))
    recording = data / "recordings/clip1.clear.npz"
    finish(cli("detect", recording, f"--settings={settings}", f"--out={out}"))
    (printed,) = finish(cli("evaluate", out, labels, "--class_map=person:person"))

    assert json.loads(settings.read_text())["settings"]
    map50 = f"{json.loads((out / 'metrics.json').read_text())['map50']:.2f}"
    assert map50 in printed
    assert (
        next(row for row in tuned.splitlines() if "held out" in row).split("|")[4].strip() == map50
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "out"], "--labels"),
        (["evaluate", "--labels=a.json"], "an INPUT"),
        (["evaluate", "out", "--labels=a.json", "--class_map=person"], "person:pedestrian"),
        (["tune", "a.npz", "--labels=a.json"], "--out"),
    ],
)
def test_a_bad_command_line_gives_one_line(arguments, message):
    process = cli(*arguments)
    (line,) = process.communicate()[1].splitlines()
    assert message in line
    assert process.returncode == 2
