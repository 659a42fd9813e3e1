"""Each edit's accuracy against the time that it took to fit."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interv.methods.catalog import METHODS


def plot_costs(baselines: Mapping[str, Any], methods: Mapping[str, Any], ax: Axes | None = None) -> Figure:
    ax = ax or Figure(figsize=(7, 4.2), layout="constrained").subplots()
    for (name, each), style in zip(baselines.items(), (":", "--"), strict=True):
        ax.axhline(100 * each.accuracy.value, color="0.4", ls=style, lw=1, label=name)
    for (name, each), marker in zip(methods.items(), cycle("os^vDPX<>"), strict=False):
        value, (low, high) = each.accuracy.value, each.accuracy.interval
        look = {"marker": marker, "color": "#D55E00" if name in METHODS else "#0072B2", "ls": "", "elinewidth": 0.6}
        spread = [[100 * (value - low)], [100 * (high - value)]]
        ax.errorbar(max(each.cost.seconds_to_fit, 0.01), 100 * value, spread, label=name, **look)  # type: ignore[arg-type]
    ax.set(xscale="log", xlabel="Time to fit, s", ylabel="Test accuracy, %", ylim=(-3, 103))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    ax.spines[["top", "right"]].set_visible(False)
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    return figure
