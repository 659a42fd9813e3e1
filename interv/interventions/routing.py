"""An edit to where attention goes, which adds no content of its own."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.interventions.predicted import Layer, Predicted, stored_layers


class Factors(NamedTuple):
    """One layer's low-rank bias. Queries and keys are read before rotary embedding, with all heads side by side."""

    query: Float[Tensor, "rank query_width"]
    key: Float[Tensor, "rank key_width"]
    heads: Float[Tensor, "rank head"]


class Routing(Predicted):
    """Adds Σⱼ cⱼ (q · queryⱼ) (k · keyⱼ) headsⱼ to a layer's attention logits, with c predicted as in `Conditional`.

    The bias is centred over the prompt's keys after the first `skip`. Those, and generated keys, get none.
    """

    kind = "routing"

    def __init__(
        self,
        factors: Mapping[Site, Sequence[Tensor]],
        predictor: Sequence[Layer],
        *,
        reads: Site,
        at: str = "last",
        skip: int = 1,
    ) -> None:
        super().__init__(factors, at=at, operation="add", reads=reads)
        if not isinstance(at, str) or at not in ("last", "answer", "generated"):
            raise IntervError('Routing needs all of the prompt\'s keys. Use at="last", "answer" or "generated".')
        if operator.index(skip) < 0:
            raise IntervError(f"skip is a number of keys, from 0; got {skip}.")
        self.skip = operator.index(skip)
        self.register_buffer("skipped_keys", torch.tensor(self.skip))
        for index, (site, own) in enumerate(factors.items()):
            if not site.has_keys or site.head is not None:
                raise IntervError(
                    f'Routing edits a whole layer\'s logits, such as iv.Site("attn_logits", 3), not {site}.'
                )
            if len(own) != 3 or any(factor.ndim != 2 or len(factor) != len(own[0]) for factor in own):
                raise IntervError(f"{site} needs three factors: [rank, query width], [rank, key width], [rank, head].")
            for name, factor in zip(Factors._fields, own, strict=True):
                self._hold(f"{name}_{index}", factor)
        self._hold_predictor(predictor, [len(own[0]) for own in factors.values()])

    @property
    def factors(self) -> dict[Site, Factors]:
        return {s: Factors(*(getattr(self, f"{n}_{i}") for n in Factors._fields)) for i, s in enumerate(self.sites)}

    def widths(self) -> list[tuple[Site, int]]:
        widths = [(self.reads, self.predictor[0][0].shape[1])]
        for site, factors in self.factors.items():
            places = Site("q", site.layer), Site("k", site.layer), site
            widths += [(place, factor.shape[1]) for place, factor in zip(places, factors, strict=True)]
        return widths

    def values(self, state: Tensor | None) -> dict[Site, Tensor]:
        return self.coefficients(state)

    def project_keys(self, site: Site, keys: Float[Tensor, "batch key width"]) -> Float[Tensor, "batch key rank"]:
        return projected(keys, self.factors[site].key)

    def bias(
        self,
        site: Site,
        coefficients: Float[Tensor, "batch rank"],
        queries: Float[Tensor, "batch row width"],
        keys: Float[Tensor, "#batch key rank"],
        own: Bool[Tensor, "batch key"],
    ) -> Float[Tensor, "batch row head key"]:
        factors = self.factors[site]
        weights = projected(queries, factors.query)
        with torch.autocast(weights.device.type, enabled=False):
            weights = (weights * coefficients.to(weights)[:, None])[:, :, None] * factors.heads.T.to(weights)
            bias = einsum(weights, keys, "b row head rank, b key rank -> b row head key")
        own = own.to(bias.device)[:, None, None]
        mean = bias.where(own, 0).sum(dim=-1, keepdim=True) / own.sum(dim=-1, keepdim=True).clamp(min=1)
        return (bias - mean).where(own, 0)

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        assert reads is not None
        factors = {site: [tensors[f"{name}_{i}"] for name in Factors._fields] for i, site in enumerate(sites)}
        return cls(factors, stored_layers(tensors), reads=reads, at=how["at"], skip=int(tensors["skipped_keys"]))


def projected(states: Tensor, factor: Tensor) -> Tensor:
    precise = torch.promote_types(states.dtype, torch.float32)
    with torch.autocast(states.device.type, enabled=False):
        return states.to(precise) @ factor.T.to(states.device, precise)
