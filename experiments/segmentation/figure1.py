"""Figure 1, on fog: BatchNorm's statistics, batch sizes, and true labels (an oracle)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import flags
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.segmentation.run_cache import RunCache
from experiments.segmentation.study import Result, Table, run
from trust_jax.segmentation.steps import detailed_step

BATCH_SIZES = tuple(range(1, 11))
RULES = ("tent", "tent_layer_norm", "tent_group_norm", "local_renorm", "global_renorm")
SUBSETS = ("tent", "tent_all_but_bn", "tent_all")
TRUE_SHARES = (0.0, 0.01, 0.1, 1.0)


def study(runs: RunCache, batch_sizes: Sequence[int] = BATCH_SIZES) -> Result:
    """Every method runs at its preset's learning rate."""
    figure = Figure(figsize=(15, 4.2), layout="constrained")
    means, variances, by_size, by_share = figure.subplots(1, 4)

    def miou(method: str, **protocol: Any) -> float:
        return runs.run(method, {}, [runs.fog], **protocol)[0]["miou"]

    statistics = _statistics(runs, means, variances)
    sizes = [[name, *(miou(name, batch_size=n) for n in batch_sizes)] for name in RULES]
    shares = [[name, *(miou(name, true_share=s) for s in TRUE_SHARES)] for name in SUBSETS]
    tables = [
        Table(["Batch size", *map(str, batch_sizes)], sizes),
        Table(["Share of true labels", *(f"{share:.0%}" for share in TRUE_SHARES)], shares),
    ]
    for axes, (headers, rows) in zip((by_size, by_share), tables, strict=True):
        for name, *scores in rows:
            axes.plot(headers[1:], scores, marker="o", label=name)
        axes.axhline(miou("source"), color="grey", linestyle="--", label="source")
        axes.set(xlabel=headers[0], ylabel="mIoU (%)")
        _add_legend(axes)
    return Result([statistics, *tables], figure)


def _statistics(runs: RunCache, *panels: Axes) -> Table:
    """TENT leaves the features alone, so one run gives both a batch's and the moving moments."""
    state, history = runs.start("tent_bn_initialised", {}), []
    for image, _ in runs.fog:
        state, _ = detailed_step(state, image)
        history.append(state.learned.statistics[:2])
    batch, moving = np.moveaxis(np.array(history), 1, 0)  # Each is [frames, 2, channels].
    pooled = np.stack([batch[:, 0].mean(0), batch[:, 1].mean(0) + batch[:, 0].var(0)])
    source = np.array(runs.segmenter.network.head.moments)
    estimates = {"training": source[None], "TENT": batch, "TENT (BN initialised)": moving}
    for index, (axes, name) in enumerate(zip(panels, ("mean", "variance"), strict=True)):
        for label, moments in {"whole test stream": pooled[None], **estimates}.items():
            axes.plot(np.broadcast_to(moments[:, index].mean(-1), len(batch)), label=label)
        axes.set(xlabel="Step", ylabel=f"BatchNorm's {name}, over channels")
        _add_legend(axes)
    errors = [
        [name, *np.abs(moments - pooled).mean((0, 2)).tolist()]
        for name, moments in estimates.items()
    ]
    return Table(["Mean distance from the test stream's", "mean", "variance"], errors)


def _add_legend(axes: Axes) -> None:
    axes.legend(fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


if __name__ == "__main__":
    _SIZES = flags.DEFINE_multi_integer("batch_size", BATCH_SIZES, "Repeat it for each size.", 1)
    run("figure1", lambda runs: study(runs, _SIZES.value))
