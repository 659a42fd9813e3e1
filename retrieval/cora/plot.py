"""A picture of how the layers were chosen."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from interv.errors import IntervError
from retrieval.cora.layers import Choice


def plot_layers(choice: Choice, ax: Axes | None = None) -> Figure:
    if choice.similarity is None:
        raise IntervError('There is no CKA matrix to plot. It needs layers="cka" and inputs whose text differs.')
    ax = ax or Figure(figsize=(4.8, 4), layout="constrained").subplots()
    figure = ax.figure.figure  # of a subfigure too
    assert isinstance(figure, Figure)
    figure.colorbar(ax.imshow(choice.similarity, origin="lower", cmap="viridis", vmax=1), ax=ax, label="Linear CKA")
    ax.scatter(choice.layers, choice.layers, s=70, facecolors="none", edgecolors="black", linewidths=1.5)
    ax.set(xlabel="Layer", ylabel="Layer", title=f"Chosen layers: {', '.join(map(str, choice.layers))}")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    return figure
