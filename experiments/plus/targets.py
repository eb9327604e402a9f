"""trust_plus's gains at its defaults: causal and offline, on other scores and other frame rates.

python -m experiments.plus.targets --data=CLIPS --mot15=MOT15
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from absl import flags

from experiments import study
from experiments.plus import altered, trials
from experiments.plus.trials import NMS_CHOICES, Scores, Trial
from trust_jax.data.dataset import LabelledRecording, labelled_recordings
from trust_jax.data.recording.read import load_recording
from trust_jax.detection.methods import make_adapter
from trust_jax.evaluation.report import markdown
from trust_jax.runs.results import BoxTable

FLAGS = flags.FLAGS

MOT15 = {
    "ETH-Sunnyday": ((640, 480), 14),
    "TUD-Campus": ((640, 480), 25),
    "Venice-2": ((1920, 1080), 30),
}
"""Each sequence's size and frame rate, which its det.txt does not give."""

_FAST_FPS, _SLOW_FPS = 25, 5
_DETECT_EVERY = 3


def measure() -> study.Output:
    data = trials.load_data()
    rates = [(video, video.load().fps) for video in data.videos]
    fast = [video for video, fps in rates if fps >= _FAST_FPS]
    sets = {
        "Recordings": _score(map(Trial.of, data.videos), also="trust"),
        "Grounding DINO-like": _score(altered.mimicked(data.videos), also="trust"),
        "MOT15": _score(_mot15(FLAGS.mot15)),
        f"Fast clips, detect_every={_DETECT_EVERY}": _score(
            map(Trial.of, fast), detect_every=_DETECT_EVERY
        ),
        **{
            f"Fast clips, 1 frame in {stride}": _score(altered.thinned(v, stride) for v in fast)
            for stride in (1, 2, 3, 5)
        },
        f"All clips, near {_SLOW_FPS} frames a second": _score(
            altered.thinned(video, max(round(fps / _SLOW_FPS), 1)) for video, fps in rates
        ),
    }
    sets = {name: scores for name, scores in sets.items() if scores.names}
    baselines = {name: scores.best(NMS_CHOICES) for name, scores in sets.items()}
    gains = {
        f"{name}: {method}": scores.gain(method, baselines[name])
        for name, scores in sets.items()
        for method in _adapted(scores)
    }
    sections = [
        "# trust_plus against vanilla with its best NMS",
        f"Points, as the mean over recordings. Fast clips have {_FAST_FPS} frames a second or "
        f"more. {data.describe()}",
        trials.gain_table("Data and method", gains),
        markdown(
            ["Data", "Recordings", "Best NMS", "mAP@0.5", "mAP@[.5:.95]"],
            [
                [name, len(s.names), baselines[name], *s.points(baselines[name]).mean(axis=0)]
                for name, s in sets.items()
            ],
        ),
        _per_class(sets["Recordings"]),
        *(_per_recording(name, sets[name]) for name in ("Recordings", "MOT15") if name in sets),
    ]
    figure = trials.plot_intervals(
        "Gain over vanilla", "mAP@0.5", {name: gain.map50 for name, gain in gains.items()}
    )
    return study.Output("\n\n".join(sections), {"gains": gains, "scores": sets}, figure)


def _score(videos: Iterable[Trial], also: str | None = None, detect_every: int = 1) -> Scores:
    return Scores.of(videos, functools.partial(_runs, also, detect_every))


def _runs(also: str | None, detect_every: int, video: Trial) -> dict[str, BoxTable]:
    """vanilla sees every frame, whatever `detect_every` is."""
    runs = {name: video.predict(make_adapter("vanilla", **s)) for name, s in NMS_CHOICES.items()}
    if also:
        runs[also] = video.predict(make_adapter(also))
    skipping = video._replace(recording=video.recording.detect_every(detect_every))
    return runs | skipping.causal_and_offline()


def _mot15(folder: str | None) -> Iterator[Trial]:
    videos: Sequence[LabelledRecording] = labelled_recordings([folder], folder) if folder else ()
    for video in videos:
        size, fps = MOT15[video.name]
        yield Trial.of(video, load_recording(video.path, image_size=size, fps=fps))


def _adapted(scores: Scores) -> list[str]:
    return [method for method in scores.methods if method not in NMS_CHOICES]


def _per_class(scores: Scores) -> str:
    methods = scores.best(NMS_CHOICES), *_adapted(scores)
    rows = []
    for name in sorted({name for run in scores.methods[methods[0]] for name in run.per_class}):
        base, *others = np.array(
            [[p.per_class[name] for p in scores.methods[m] if name in p.per_class] for m in methods]
        )
        changes = ["{:+.2f} / {:+.2f}".format(*(other - base).mean(axis=0)) for other in others]
        rows.append([name, len(base), "{:.2f} / {:.2f}".format(*base.mean(axis=0)), *changes])
    return markdown(["AP@0.5 / AP@[.5:.95]", "Recordings", "vanilla", *methods[1:]], rows)


def _per_recording(title: str, scores: Scores) -> str:
    base = scores.points(scores.best(NMS_CHOICES))[:, 0]
    changes = [map("{:+.2f}".format, scores.points(m)[:, 0] - base) for m in _adapted(scores)]
    return markdown(
        [f"{title}, mAP@0.5", "vanilla", *_adapted(scores)],
        zip(scores.names, base, *changes, strict=True),
    )


if __name__ == "__main__":
    flags.DEFINE_string("mot15", None, f"A folder with any of {', '.join(MOT15)}, as published.")
    study.run("targets", measure)
