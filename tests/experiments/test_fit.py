"""The search for trust_plus's constants, and the quick scores that steer it."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

from experiments.clips import clip_videos
from experiments.plus import constants, detection, fit, links, stages, surrogate, trials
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


def test_every_constant_belongs_to_one_stage():
    assert sorted(itertools.chain(*map(fit.constants_of, fit.STAGES))) == sorted(Fit().named())


def test_the_links_loss_is_that_of_all_possible_matchings():
    end, start, odds = np.array([0, 0, 1]), np.array([0, 1, 1]), np.array([4.0, 2, 3])
    matchings = [(), (0,), (1,), (2,), (0, 2)]
    weights = np.array([odds[list(each)].prod() for each in matchings])
    chances = (
        np.array([weights @ [pair in x for x in matchings] for pair in (0, 2)]) / weights.sum()
    )
    sides = [links.Side(x, np.array([1, 0, 1]), np.zeros(3), np.ones(3)) for x in (end, start)]
    loss = links.loss(SimpleNamespace(log_odds=np.log), odds, *sides)
    assert loss == pytest.approx(-np.log(chances + links._WRONG_LABELS).mean(), rel=1e-5)


def test_no_video_is_scored_with_constants_that_have_seen_it(shared, monkeypatch):
    monkeypatch.setattr(trials.flags, "FLAGS", type("Flags", (), {"data": shared}))
    sets = {"MOT17": trials.load("MOT17")}
    for name in "first", "second":
        seen = fit.part(sets, name)["MOT17"]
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
    best = np.array([0.2, 0.7, 0.9, 0.5, Fit().offline.caution])

    def measure(fits):
        return [{"MOT17": [-np.sum((each.offline - best) ** 2), 0]} for each in fits]

    stage = fit.STAGES["offline"]._replace(prepare=lambda *_: measure, generations=40)
    monkeypatch.setitem(fit.STAGES, "offline", stage)
    found = fit.search("offline", Fit(), {})
    assert found.offline == pytest.approx(best, abs=0.02)
    assert found._replace(offline=Fit().offline) == Fit()
