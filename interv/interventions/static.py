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

    Pass an `nn.Parameter` to train a value.
    """

    kind = "static"

    def __init__(self, vectors: Mapping[Site, Tensor], *, at: Selector = "last", operation: str = "add") -> None:
        super().__init__(vectors, at=at, operation=operation)
        for index, site in enumerate(self.sites):
            self._hold(f"value_{index}", vector := vectors[site])
            if not 1 <= vector.ndim <= 3:
                raise IntervError(f"The value at {site} has shape {list(vector.shape)}; its last axis is the width.")

    @property
    def vectors(self) -> dict[Site, Tensor]:
        return {site: getattr(self, f"value_{index}") for index, site in enumerate(self.sites)}

    def widths(self) -> list[tuple[Site, int]]:
        return [(site, vector.shape[-1]) for site, vector in self.vectors.items()]

    def values(self, state: Tensor | None) -> dict[Site, Tensor]:
        return self.vectors

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        return cls({site: tensors[f"value_{index}"] for index, site in enumerate(sites)}, **how)
