"""The search for trust_plus's constants, and the quick scores that steer it."""

import json

import numpy as np
import pytest

from experiments.clips import clip_videos
from experiments.plus import constants, detection, fit, stages, surrogate, trials
from experiments.plus.constants import Fit
from tests.evaluation.scenes import write_clips
from trust_jax.evaluation.tracking import count_tracks, pooled_tracking


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    video = clip_videos(write_clips(tmp_path_factory.mktemp("data"), (12, 9)))[0]
    return trials.Trial(video.name, False, video.load(), video.labels)


def test_the_folds_hold_every_constant_and_no_other():
    folds = json.loads(constants.FOLDS.read_bytes())
    assert folds["first"].keys() == folds["second"].keys() == Fit().named().keys()


def test_no_video_is_scored_with_constants_that_have_seen_it(shared, monkeypatch):
    monkeypatch.setattr(trials.flags, "FLAGS", type("Flags", (), {"data": shared}))
    sets = {"MOT17": trials.load("MOT17")}
    for name, is_second in ("first", False), ("second", True):
        seen = fit.half(sets, is_second)["MOT17"]
        assert seen and all(video.fit != constants.fitted_on(name) for video in seen)


def test_the_surrogate_is_near_the_real_metrics(shared):
    video = clip_videos(shared)[0]
    trial = trials.Trial(video.name, False, video.load(), video.labels).without_features()
    found = trial.boxes()
    judged = surrogate.Judged.of(trial.alignment, found)
    hota, _ = surrogate.hota([judged.tracking(found.score >= trial.threshold, found.track_id)])
    real = pooled_tracking([count_tracks(trial.alignment, found, trial.threshold)]).hota
    assert hota == pytest.approx(real, abs=4)
    _, *shown = judged.detection(found.score, trial.threshold)
    assert shown == pytest.approx(detection.points(trial, found)[1:3], abs=1.5)


def test_rescoring_kept_evidence_equals_running_the_method(trial):
    candidates = [Fit(), Fit().changed({"causal_penalty": 40.0, "causal.full_agreement": 1.0})]
    quick = [x["Clips"] for x in stages.causal(Fit(), {"Clips": [trial]})(candidates)]
    assert quick[0][2] > quick[1][2] + 10
    for candidate, figures in zip(candidates, quick, strict=True):
        found = trial._replace(fit=candidate).boxes()
        judged = surrogate.Judged.of(trial.alignment, found)
        assert figures == pytest.approx(judged.detection(found.score, trial.threshold), abs=0.01)


def test_the_search_finds_a_known_best_and_changes_only_its_stage(monkeypatch):
    best = np.array([0.2, 2.0, 0.9, 0.5])

    def measure(fits):
        return [{"MOT17": [-np.sum((each.offline - best) ** 2), 0]} for each in fits]

    monkeypatch.setitem(fit.STAGES, "offline", fit.Stage(lambda *_: measure, 40))
    found = fit.search("offline", Fit(), {})
    assert found.offline == pytest.approx(best, abs=0.02)
    assert found._replace(offline=Fit().offline) == Fit()
