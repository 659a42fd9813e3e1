"""An edit that stands in for the attention that demonstrations would have drawn."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector
from interv.interventions.base import Intervention

_PARTS = ("value", "weight", "bias")


class HeadShift(Intervention):
    """Adds μ·value to each head's output, with μ = sigmoid(weight · q + bias − log Σ exp logits).

    Each layer has a value and a weight of shape [head, dim], and a bias [head]. q is taken after rotary embedding, and
    the sum runs over the keys that the token attends to.
    """

    kind = "head_shift"

    def __init__(self, layers: Mapping[Site, Sequence[Tensor]], *, at: Selector = "all") -> None:
        super().__init__(layers, at=at, operation="add")
        for index, (site, (value, weight, bias)) in enumerate(layers.items()):
            if (
                site != Site("heads", site.layer)
                or value.ndim != 2
                or (weight.shape, *bias.shape) != (value.shape, len(value))
            ):
                raise IntervError(f"{site} must be all of a layer's heads, with [head, dim], [head, dim] and [head].")
            for name, tensor in zip(_PARTS, (value, weight, bias), strict=True):
                self._hold(f"{name}_{index}", tensor)

    def widths(self) -> list[tuple[Site, int]]:
        values = [getattr(self, f"value_{index}") for index in range(len(self.sites))]
        pairs = list(zip(self.sites, values, strict=True))
        return [(s, v.numel()) for s, v in pairs] + [(Site("attn_logits", s.layer), len(v)) for s, v in pairs]

    def values(self, state: Tensor | None) -> dict[Site, Tensor]:
        return {site: getattr(self, f"value_{index}").flatten() for index, site in enumerate(self.sites)}

    def gates(self, site: Site, queries: Tensor, log_sums: Tensor) -> Tensor:
        weight, bias = (getattr(self, f"{name}_{self.sites.index(site)}").to(log_sums) for name in _PARTS[1:])
        return ((queries.to(log_sums) * weight).sum(dim=-1) + bias - log_sums).sigmoid()

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        return cls({site: [tensors[f"{name}_{i}"] for name in _PARTS] for i, site in enumerate(sites)}, at=how["at"])
