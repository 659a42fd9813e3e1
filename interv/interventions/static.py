"""An edit whose values do not depend on the query."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor

from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector
from interv.interventions.base import Intervention


class Static(Intervention):
    """One value a site: [width], [batch, width], or [batch, token, width] laid out as a record at the same tokens.

    Attention logits have [head, key] in place of the width, or [key] for one head.
    Pass an `nn.Parameter` to train a value.
    """

    kind = "static"

    def __init__(self, vectors: Mapping[Site, Tensor], *, at: Selector = "last", operation: str = "add") -> None:
        super().__init__(vectors, at=at, operation=operation)
        for index, site in enumerate(self.sites):
            self._hold(f"value_{index}", vector := vectors[site])
            if not 0 <= vector.ndim - site.axes <= 2:
                axes = "head, key" if site.axes == 2 else "key" if site.has_keys else "width"
                raise IntervError(
                    f"The value at {site} has shape {list(vector.shape)}. "
                    f"Give [{axes}], [batch, {axes}] or [batch, token, {axes}]."
                )

    @property
    def vectors(self) -> dict[Site, Tensor]:
        return {site: getattr(self, f"value_{index}") for index, site in enumerate(self.sites)}

    def widths(self) -> list[tuple[Site, int]]:
        return [(s, 1 if s.has_keys and s.axes == 1 else v.shape[-s.axes]) for s, v in self.vectors.items()]

    def values(self, state: Tensor | None) -> dict[Site, Tensor]:
        return self.vectors

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        return cls({site: tensors[f"value_{index}"] for index, site in enumerate(sites)}, **how)
