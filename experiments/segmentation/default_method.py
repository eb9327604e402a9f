"""The default method against the source model: real shifts, clear daytime and ten rounds.

--frames shortens only the streams of the ten rounds.
"""

import numpy as np

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Table, run
from trust_jax.segmentation.presets import DEFAULT_METHOD

ROUNDS = 10


def study(runs: RunCache) -> Result:
    streams = {**runs.suite.others, "clear": runs.suite.clear}
    source, adapted = (
        [runs.run(method, {}, [stream])[0]["miou"] for stream in streams.values()]
        for method in ("source", DEFAULT_METHOD)
    )
    online = Table(["Method", *streams], [["source", *source], [DEFAULT_METHOD, *adapted]])

    reports = runs.run(DEFAULT_METHOD, {}, list(runs.weather.values()), ROUNDS)
    gains = np.reshape([report["miou"] for report in reports], (ROUNDS, -1))
    gains -= [runs.online("source", stream)["miou"] for stream in runs.weather.values()]
    rows = [[str(index + 1), *row] for index, row in enumerate(gains.tolist())]
    return Result([online, Table(["Gain over the source in round", *runs.weather], rows)])


if __name__ == "__main__":
    run("default_method", study)
