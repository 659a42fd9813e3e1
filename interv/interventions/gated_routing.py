"""A low-rank bias on the attention logits of every token, which each query weighs for each head."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector
from interv.interventions.predicted import Layer, Predicted, stored_layers
from interv.interventions.routing import projected


class GatedRouting(Predicted):
    """Adds γₕ Σⱼ αⱼ (q · queryⱼ) (k · keyⱼ) to the logits of head h, at the prompt's keys.

    For each layer the predictor gives `rank` numbers whose tanh is α, then one for each head whose sigmoid is γ.
    """

    kind = "gated_routing"
    skip = 0

    def __init__(
        self, bases: Mapping[Site, Sequence[Tensor]], predictor: Sequence[Layer], *, reads: Site, at: Selector = "all"
    ) -> None:
        super().__init__(bases, at=at, operation="add", reads=reads)
        if not isinstance(at, str) or at not in ("all", "prompt"):
            raise IntervError('This routing acts on the whole prompt. Use at="all" or "prompt", or iv.Routing.')
        for index, (site, (query, key)) in enumerate(bases.items()):
            if site != Site("attn_logits", site.layer) or (query.ndim, key.ndim, len(query)) != (2, 2, len(key)):
                raise IntervError(
                    f"{site} must be a whole layer's logits, with [rank, query width], [rank, key width]."
                )
            self._hold(f"query_{index}", query)
            self._hold(f"key_{index}", key)
        ranks = [len(query) for query, _ in bases.values()]
        self.heads = (len(predictor[-1][1]) - sum(ranks)) // len(ranks)
        self._hold_predictor(predictor, [rank + self.heads for rank in ranks])

    def widths(self) -> list[tuple[Site, int]]:
        widths = [(self.reads, self.predictor[0][0].shape[1]), *((site, self.heads) for site in self.sites)]
        for kind, name in (("q", "query"), ("k", "key")):
            widths += [(Site(kind, site.layer), basis.shape[1]) for site, basis in self._by_site(name).items()]
        return widths

    def values(self, state: Tensor | None) -> dict[Site, Tensor]:
        return self.coefficients(state)

    def weights(self, coefficients: Tensor) -> tuple[Float[Tensor, "batch rank"], Float[Tensor, "batch head"]]:
        """α and γ."""
        return coefficients[:, : -self.heads].tanh(), coefficients[:, -self.heads :].sigmoid()

    def project_keys(self, site: Site, keys: Tensor) -> Tensor:
        return projected(keys, self._by_site("key")[site])

    def bias(self, site: Site, coefficients: Tensor, queries: Tensor, keys: Tensor, own: Tensor) -> Tensor:
        rows = projected(queries, self._by_site("query")[site])
        alpha, gamma = self.weights(coefficients.to(rows))
        shared = einsum(rows * alpha[:, None], keys, "b row rank, b key rank -> b row key")
        return shared.where(own.to(rows.device)[:, None], 0)[:, :, None] * gamma[:, None, :, None]

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        assert reads is not None
        bases = {site: (tensors[f"query_{i}"], tensors[f"key_{i}"]) for i, site in enumerate(sites)}
        return cls(bases, stored_layers(tensors), reads=reads, at=how["at"])
