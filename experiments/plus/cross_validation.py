"""Chooses trust_plus's fitted settings on some clips, and measures the gain on the one left out.

python -m experiments.plus.cross_validation --data=CLIPS
"""

import numpy as np
from absl import flags

from experiments import study
from experiments.plus import trials
from experiments.plus.trials import Scores, Trial
from trust_jax.detection.methods import make_adapter
from trust_jax.evaluation.report import markdown
from trust_jax.runs.results import BoxTable

FLAGS = flags.FLAGS


def measure() -> study.Output:
    data = trials.load_data()
    settings = trials.candidates(trials.FITTED, FLAGS.trials)
    names = ["defaults", *(f"draw {index}" for index in range(1, len(settings)))]

    def runs(trial: Trial) -> dict[str, BoxTable]:
        adapters = (make_adapter("trust_plus", **candidate) for candidate in settings)
        return {
            "vanilla": trial.raw(),
            **dict(zip(names, map(trial.predict, adapters), strict=True)),
        }

    scores = Scores.of(map(Trial.of, data.videos), runs)
    differences = np.stack([scores.points(name) - scores.points("vanilla") for name in names])
    choices = trials.held_out_choices(differences[..., 0], scores.clips)
    best, each = scores.best(names), {name: scores.gain(name, "vanilla") for name in names}
    gains = {
        "Chosen without the clip scored": scores.summarise(
            differences[choices, np.arange(len(choices))]
        ),
        f"Chosen on all clips ({best})": each[best],
        "The defaults": each["defaults"],
        "The worst candidate": min(each.values()),
    }
    chosen = {clip: names[index] for clip, index in zip(scores.clips, choices, strict=True)}
    sections = [
        "# Cross-validation of trust_plus",
        f"Points over vanilla without NMS. {len(names)} candidates. {data.describe()}",
        trials.gain_table("Settings", gains),
        markdown(["Clip left out", "Choice of the others"], chosen.items()),
        markdown(
            ["Candidate", *trials.FITTED, "mAP@0.5", "mAP@[.5:.95]", "Worst"],
            [
                [name, *(candidate.get(key, "") for key in trials.FITTED), *each[name][:3]]
                for name, candidate in zip(names, settings, strict=True)
            ],
        ),
    ]
    details = {"candidates": settings, "chosen": chosen, "gains": gains, "scores": scores}
    figure = trials.plot_intervals(
        "Candidate settings", "Gain in mAP@0.5", {name: gain.map50 for name, gain in each.items()}
    )
    return study.Output("\n\n".join(sections), details, figure)


if __name__ == "__main__":
    flags.DEFINE_integer("trials", 20, "How many candidates, the defaults among them.", 1)
    study.run("cross_validation", measure)
