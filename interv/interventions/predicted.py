"""Edits whose coefficients a small predictor reads from the query's own state, in the same pass."""

from collections.abc import Iterable, Sequence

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


def stored_layers(tensors: dict[str, Tensor]) -> list[Layer]:
    depth = sum(name.startswith("weight_") for name in tensors)
    return [(tensors[f"weight_{index}"], tensors[f"bias_{index}"]) for index in range(depth)]


class Predicted(Intervention):
    """`predictor` maps the state at `reads`, on the last prompt token, to all sites' coefficients, in their order."""

    reads: Site

    def __init__(self, sites: Iterable[Site], *, reads: Site, at: Selector, operation: str) -> None:
        super().__init__(sites, at=at, operation=operation, reads=reads)
        if not isinstance(reads, Site) or reads.has_keys:
            raise IntervError(f'reads= takes a site of fixed width, such as iv.Site("resid_pre", 3), not {reads!r}.')
        if reads.order > (first := min(self.sites, key=lambda site: site.order)).order:
            raise IntervError(
                f"{reads} is computed after the edit at {first}. Read a site at or before the first edit."
            )

    def _hold_predictor(self, predictor: Sequence[Layer], ranks: list[int]) -> None:
        for index, (weight, bias) in enumerate(predictor):
            self._hold(f"weight_{index}", weight)
            self._hold(f"bias_{index}", bias)
            fits = weight.ndim == 2 and bias.shape == weight.shape[:1]
            if not fits or (index and weight.shape[1] != len(predictor[index - 1][1])):
                raise IntervError(
                    f"Layer {index} of the predictor needs a weight [outputs, inputs] and a bias [outputs], "
                    "with the outputs of the layer before as its inputs."
                )
        self.ranks, self.rank, self.depth = ranks, sum(ranks), len(predictor)
        if not predictor or len(predictor[-1][1]) != self.rank:
            raise IntervError(f"The predictor must give {self.rank} coefficients, one for each row of the bases.")

    def _series(self, name: str, count: int) -> list[Tensor]:
        return [getattr(self, f"{name}_{index}") for index in range(count)]

    def _by_site(self, name: str) -> dict[Site, Tensor]:
        return dict(zip(self.sites, self._series(name, len(self.sites)), strict=True))

    @property
    def predictor(self) -> list[Layer]:
        return list(zip(self._series("weight", self.depth), self._series("bias", self.depth), strict=True))

    def coefficients(self, state: Tensor | None) -> dict[Site, Float[Tensor, "batch rank"]]:
        assert state is not None
        held = (*self.buffers(recurse=False), *self.parameters(recurse=False))
        precise = torch.float64 if any(tensor.dtype == torch.float64 for tensor in held) else torch.float32
        layers = [(weight.to(precise), bias.to(precise)) for weight, bias in self.predictor]
        with torch.autocast(layers[0][0].device.type, enabled=False):
            return dict(zip(self.sites, run_layers(layers, state).split(self.ranks, dim=-1), strict=True))
