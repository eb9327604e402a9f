import numpy as np
import pytest

from tests.evaluation.scenes import noisy, perfect, scene_labels, stock_pycocotools
from trust_jax.evaluation.alignment import Alignment
from trust_jax.evaluation.average_precision import Scorer
from trust_jax.evaluation.report import VideoResult, format_report, markdown, summarise


def result(name, labels, found):
    alignment = Alignment(labels, found.class_names, found.num_frames)
    return VideoResult(name, name, alignment.labels, Scorer(alignment).matches(found))


def shift_labels(timeofday, shift_type):
    tags = {"timeofday": timeofday, "weather": "clear", "shift_type": shift_type}
    return scene_labels(401).tagged(tags)


def test_conditions_shift_types_and_challenge_windows():
    day, night = shift_labels("daytime", "clear_to_foggy"), shift_labels("night", "clear_to_rainy")
    found = perfect(day)
    blind_at_the_peak = found.select((found.frame < 180) | (found.frame > 220))
    report = summarise([result("a", day, blind_at_the_peak), result("b", night, noisy(401))])

    expected = stock_pycocotools((night, noisy(401)))[0]
    assert report["per_condition"]["night clear"]["map50"] == pytest.approx(expected)
    assert report["per_shift_type"]["clear_to_rainy"]["map50"] == pytest.approx(expected)
    assert [window["videos"] for window in report["per_window"].values()] == [2, 2, 2]
    whole = 100 * 90 / 101  # Recall stops at 360 / 401, which passes 90 of the 101 recall points.
    assert {name: row["map"] for name, row in report["shift_challenge"].items()} == pytest.approx(
        {
            "all": whole,
            "source": 100,
            "target": 0,
            "return": 100,
            "drop": 100,
            "overall": whole - 200,
        }
    )
    assert "SHIFT challenge" in format_report(report)


def test_a_video_without_tags_has_no_breakdown():
    report = summarise([result("a", scene_labels(3), noisy(3))])
    assert report["per_condition"] == report["per_window"] == report["shift_challenge"] == {}
    assert format_report(report).count("|:") == 1


def test_names_stay_text_in_a_table():
    row = markdown(["Class", "AP", "HOTA"], [["a|b\n<i>", 1.234, np.nan]]).splitlines()[2]
    assert " ".join(row.split()) == r"| a\|b &lt;i> | 1.23 | - |"
