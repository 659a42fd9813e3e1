"""The paper's figures 3 and 4."""

import io
from collections.abc import Sequence
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interv.study import hypotheses
from interv.study.observation import Observation
from interv.study.resampling import bounds, complete, residuals, trend

_PANELS = {
    "figure3": (hypotheses.SHAREDNESS, hypotheses.PREDICTABILITY),
    "figure4": (hypotheses.DISPERSION, hypotheses.GAP),
}
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # colour-blind safe


def figures(observations: Sequence[Observation]) -> dict[str, Figure]:
    found = {}
    for name, claims in _PANELS.items():
        figure = found[name] = Figure(figsize=(3.4 * len(claims), 3.8), layout="constrained")
        for ax, claim in zip(figure.subplots(1, len(claims)), claims, strict=True):
            _panel(ax, claim, observations)
        points = figure.axes[0].collections[: len(_series(observations))]
        labels = [f"{model.rpartition('/')[2]}, {kind}" for model, kind in _series(observations)]
        legend = figure.legend(points, labels, loc="outside lower center", ncols=2, frameon=False, fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)
    return found


def _kind(each: Observation) -> tuple[str, str]:
    return each.model, "natural" if each.alpha is None else "controlled"


def _series(observations: Sequence[Observation]) -> list[tuple[str, str]]:
    return list(dict.fromkeys(map(_kind, observations)))


def _panel(ax: Axes, claim: hypotheses.Claim, observations: Sequence[Observation]) -> None:
    kept, values = complete(claim.columns(observations))
    shown, equal = [observations[index] for index in kept], np.ones((1, len(kept)))

    def coordinates(weights: np.ndarray) -> list[np.ndarray]:
        return [residuals(weights, each, *values[2:]) if claim.control else each for each in values[:2]]

    x, y = (each.ravel() for each in coordinates(equal)) if shown else values[:2]
    colours = dict(zip(dict.fromkeys(each.model for each in observations), cycle(_COLOURS)))
    for model, kind in _series(observations):
        own = np.array([_kind(each) == (model, kind) for each in shown], dtype=bool)
        ax.scatter(x[own], y[own], 18, colours[model], marker="^" if kind == "natural" else "o", alpha=0.75, lw=0)
    rho = claim.correlation(observations)
    if rho.value is not None:
        at = np.linspace(x.min(), x.max(), 30)
        ax.plot(at, trend(equal, x, y, at=at)[0], color="0.2", lw=1)
        band = bounds(lambda weights: trend(weights, *coordinates(weights), at=at), [each.cluster for each in shown])
        if band is not None:
            ax.fill_between(at, *band, color="0.2", alpha=0.12, lw=0)
    value = "undefined" if rho.value is None else f"= {rho.value:.2f}"
    interval = " ({:.2f} to {:.2f})".format(*rho.interval) if rho.interval else ""
    given = f"\ngiven {claim.control.label}" if claim.control else ""
    ax.set(xlabel=claim.diagnostic.label + given, ylabel=claim.outcome.label + given)
    ax.set_title(f"{'partial ' * bool(given)}ρ {value}{interval}\nn = {rho.episodes}", fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)


def as_svg(figure: Figure) -> str:
    """The same bytes every time."""
    with matplotlib.rc_context({"svg.hashsalt": "interv", "svg.fonttype": "none"}):
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
