"""An edit that scales an activation and adds to it."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector
from interv.interventions.base import Intervention


class Affine(Intervention):
    """Each site's activation becomes `scale * activation + shift`. A scale is one number, or one for each feature."""

    kind = "affine"

    def __init__(
        self, scales: Mapping[Site, Tensor], shifts: Mapping[Site, Float[Tensor, " width"]], *, at: Selector = "last"
    ) -> None:
        super().__init__(shifts, at=at, operation="add")
        for index, site in enumerate(self.sites):
            self._hold(f"scale_{index}", scale := scales[site])
            self._hold(f"shift_{index}", shift := shifts[site])
            if site.has_keys or shift.ndim != 1 or scale.shape not in ((), shift.shape):
                raise IntervError(f"{site} needs a shift of shape [width], and a scale of that shape or one number.")

    def widths(self) -> list[tuple[Site, int]]:
        return [(site, len(getattr(self, f"shift_{index}"))) for index, site in enumerate(self.sites)]

    def values(self, state: Tensor | None) -> dict[Site, Tensor]:
        """The scale and the shift, end to end."""
        pairs = ((getattr(self, f"scale_{i}"), getattr(self, f"shift_{i}")) for i in range(len(self.sites)))
        return {site: torch.cat(torch.broadcast_tensors(*pair)) for site, pair in zip(self.sites, pairs, strict=True)}

    def _operate(self, activation: Tensor, value: Tensor) -> Tensor:
        scale, shift = value.chunk(2, dim=-1)
        return torch.addcmul(shift, scale, activation)

    @classmethod
    def from_tensors(cls, sites: list[Site], reads: Site | None, tensors: dict[str, Tensor], **how: Any) -> Self:
        scales, shifts = ({s: tensors[f"{name}_{i}"] for i, s in enumerate(sites)} for name in ("scale", "shift"))
        return cls(scales, shifts, at=how["at"])
