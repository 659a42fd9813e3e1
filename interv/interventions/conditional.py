"""An edit that each query steers for itself, in the same pass."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector
from interv.interventions.base import Intervention

Layer = tuple[Float[Tensor, "outputs inputs"], Float[Tensor, " outputs"]]


def run_layers(layers: Sequence[Layer], state: Float[Tensor, "batch width"]) -> Float[Tensor, "batch rank"]:
    """Affine layers with a GELU between each two: one layer is a ridge predictor, and two are an MLP."""
    for index, (weight, bias) in enumerate(layers):
        state = nn.functional.linear(nn.functional.gelu(state) if index else state.to(weight), weight, bias)
    return state


class Conditional(Intervention):
    """The value at each site is `mean + coefficients @ basis`.

    `predictor` maps the state at `reads`, on the last prompt token, to all sites' coefficients, in the order of
    `means`. They are fixed there for the rest of the answer.
    """

    kind = "conditional"
    reads: Site

    def __init__(
        self,
        means: Mapping[Site, Float[Tensor, " width"]],
        bases: Mapping[Site, Float[Tensor, "rank width"]],
        predictor: Sequence[Layer],
        *,
        reads: Site,
        at: Selector = "last",
        operation: str = "add",
    ) -> None:
        super().__init__(means, at=at, operation=operation, reads=reads)
        if not isinstance(reads, Site):
            raise IntervError(f'reads= takes a site such as iv.Site("resid_pre", 3), not {reads!r}.')
        if any(site.has_keys for site in (reads, *self.sites)):
            raise IntervError('Attention logits have no fixed width to read or predict. Use "q", "k" or "heads".')
        if reads.order > (first := min(self.sites, key=lambda site: site.order)).order:
            raise IntervError(
                f"{reads} is computed after the edit at {first}. Read a site at or before the first edit."
            )
        if set(bases) != set(means):
            raise IntervError("The means and the bases must be for the same sites.")
        for index, site in enumerate(self.sites):
            self._hold(f"mean_{index}", means[site])
            self._hold(f"basis_{index}", bases[site])
            if bases[site].ndim != 2 or bases[site].shape[1:] != means[site].shape:
                raise IntervError(f"{site} needs a mean of shape [width] and a basis of shape [rank, width].")
        for index, (weight, bias) in enumerate(predictor):
            self._hold(f"weight_{index}", weight)
            self._hold(f"bias_{index}", bias)
            fits = weight.ndim == 2 and bias.shape == weight.shape[:1]
            if not fits or (index and weight.shape[1] != len(predictor[index - 1][1])):
                raise IntervError(
                    f"Layer {index} of the predictor needs a weight [outputs, inputs] and a bias [outputs], "
                    "with the outputs of the layer before as its inputs."
                )
        self.rank, self.depth = sum(len(basis) for basis in bases.values()), len(predictor)
        if not predictor or len(predictor[-1][1]) != self.rank:
            raise IntervError(f"The predictor must give {self.rank} coefficients, one for each row of the bases.")

    def _series(self, name: str, count: int) -> list[Tensor]:
        return [getattr(self, f"{name}_{index}") for index in range(count)]

    @property
    def means(self) -> dict[Site, Tensor]:
        return dict(zip(self.sites, self._series("mean", len(self.sites)), strict=True))

    @property
    def bases(self) -> dict[Site, Tensor]:
        return dict(zip(self.sites, self._series("basis", len(self.sites)), strict=True))

    @property
    def predictor(self) -> list[Layer]:
        return list(zip(self._series("weight", self.depth), self._series("bias", self.depth), strict=True))

    def widths(self) -> list[tuple[Site, int]]:
        return [(self.reads, self.predictor[0][0].shape[1]), *((site, len(m)) for site, m in self.means.items())]

    def values(self, state: Tensor | None) -> dict[Site, Tensor]:
        assert state is not None
        means, bases, predictor = self.means, self.bases, self.predictor
        held = (*means.values(), *bases.values(), *(tensor for layer in predictor for tensor in layer))
        precise = torch.float64 if any(tensor.dtype == torch.float64 for tensor in held) else torch.float32
        layers = [(weight.to(precise), bias.to(precise)) for weight, bias in predictor]
        with torch.autocast(layers[0][0].device.type, enabled=False):
            parts = run_layers(layers, state).split([len(basis) for basis in bases.values()], dim=-1)
            return {s: means[s] + part @ bases[s].to(precise) for s, part in zip(self.sites, parts, strict=True)}

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        assert reads is not None
        means, bases = ({s: tensors[f"{name}_{i}"] for i, s in enumerate(sites)} for name in ("mean", "basis"))
        depth = sum(name.startswith("weight_") for name in tensors)
        predictor = [(tensors[f"weight_{index}"], tensors[f"bias_{index}"]) for index in range(depth)]
        return cls(means, bases, predictor, reads=reads, **how)
