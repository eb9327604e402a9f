"""The default method against the source model: real shifts, clear daytime and ten rounds.

--frames shortens only the streams of the ten rounds.
"""

import numpy as np

from experiments.segmentation.lab import Lab
from experiments.segmentation.study import Result, Table, run
from trust_jax.segmentation.presets import DEFAULT_METHOD

ROUNDS = 10


def study(lab: Lab) -> Result:
    streams = {**lab.suite.others, "clear": lab.suite.clear}
    source, adapted = (
        [lab.run(method, {}, [stream])[0]["miou"] for stream in streams.values()]
        for method in ("source", DEFAULT_METHOD)
    )
    online = Table(["Method", *streams], [["source", *source], [DEFAULT_METHOD, *adapted]])

    reports = lab.run(DEFAULT_METHOD, {}, list(lab.weather.values()), ROUNDS)
    gains = np.reshape([report["miou"] for report in reports], (ROUNDS, -1))
    gains -= [lab.online("source", stream)["miou"] for stream in lab.weather.values()]
    rows = [[str(index + 1), *row] for index, row in enumerate(gains.tolist())]
    return Result([online, Table(["Gain over the source in round", *lab.weather], rows)])


if __name__ == "__main__":
    run("default_method", study)
