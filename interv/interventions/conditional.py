"""An edit that each query steers for itself, in the same pass."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector
from interv.interventions.predicted import Layer, Predicted, stored_layers


class Conditional(Predicted):
    """The value at each site is `mean + coefficients @ basis`.

    `predictor` maps the state at `reads`, on the last prompt token, to all sites' coefficients, in the order of
    `means`. They are fixed there for the rest of the answer.
    """

    kind = "conditional"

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
        if any(site.has_keys for site in self.sites):
            raise IntervError("Attention logits have no fixed width to predict. Use iv.Routing for them.")
        if set(bases) != set(means):
            raise IntervError("The means and the bases must be for the same sites.")
        for index, site in enumerate(self.sites):
            self._hold(f"mean_{index}", means[site])
            self._hold(f"basis_{index}", bases[site])
            if bases[site].ndim != 2 or bases[site].shape[1:] != means[site].shape:
                raise IntervError(f"{site} needs a mean of shape [width] and a basis of shape [rank, width].")
        self._hold_predictor(predictor, [len(bases[site]) for site in self.sites])

    @property
    def means(self) -> dict[Site, Tensor]:
        return self._by_site("mean")

    @property
    def bases(self) -> dict[Site, Tensor]:
        return self._by_site("basis")

    def widths(self) -> list[tuple[Site, int]]:
        return [(self.reads, self.predictor[0][0].shape[1]), *((site, len(m)) for site, m in self.means.items())]

    def values(self, state: Tensor | None) -> dict[Site, Tensor]:
        means, bases, coefficients = self.means, self.bases, self.coefficients(state)
        with torch.autocast(means[self.sites[0]].device.type, enabled=False):
            return {site: means[site] + part @ bases[site].to(part.dtype) for site, part in coefficients.items()}

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        assert reads is not None
        means, bases = ({s: tensors[f"{name}_{i}"] for i, s in enumerate(sites)} for name in ("mean", "basis"))
        return cls(means, bases, stored_layers(tensors), reads=reads, **how)
