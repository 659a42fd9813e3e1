"""Figures. They are made without pyplot, so they leave a notebook's backend and open figures alone."""

from matplotlib.figure import Figure

from interv.engine.traces import CONTRASTS
from interv.theory.results import Diagnosis

_STYLES = {"resid": ("#0072B2", "o"), "attn": ("#D55E00", "^"), "mlp": ("#009E73", "s")}  # colour-blind safe


def by_layer(diagnosis: Diagnosis, measure: str, label: str) -> Figure | None:
    """One of the site diagnostics against depth, for each contrast that has it. None if neither does."""
    rows = [row for row in diagnosis.diagnostics if getattr(row, measure) is not None]
    contrasts = [contrast for contrast in CONTRASTS if any(row.contrast == contrast for row in rows)]
    if not contrasts:
        return None
    figure = Figure(figsize=(8, 2.7), layout="constrained")
    axes = figure.subplots(1, len(contrasts), sharey=True, squeeze=False)[0]
    for ax, contrast in zip(axes, contrasts, strict=True):
        for kind, (colour, marker) in _STYLES.items():
            line = [row for row in rows if (row.contrast, row.site.kind) == (contrast, kind)]
            values = [getattr(row, measure) for row in line]
            ax.plot([row.site.layer for row in line], values, color=colour, marker=marker, markersize=3, label=kind)
        ax.set(title=f"{contrast} contrast", xlabel="layer")
        ax.locator_params(axis="x", integer=True)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis="y", color="0.92")
    axes[0].set_ylabel(label)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False, title="site")
    return figure
