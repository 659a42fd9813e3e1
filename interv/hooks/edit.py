"""What an edit must offer, to the hooks and to the engine."""

from collections.abc import Mapping
from typing import Protocol, TypeGuard

from jaxtyping import Bool, Float
from torch import Tensor

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.identity import ModelIdentity
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector


class Edit(Protocol):
    """What the hooks and the engine need of an intervention: where, which value, and how."""

    at: Selector
    identity: ModelIdentity | None

    @property
    def reads(self) -> Site | None:
        """The site whose state at the last prompt token decides the values."""

    @property
    def sites(self) -> tuple[Site, ...]: ...

    def widths(self) -> list[tuple[Site, int]]:
        """The number of features that it expects at each site that it reads or writes."""

    def values(self, state: Float[Tensor, "batch width"] | None) -> Mapping[Site, Tensor]:
        """By site: [width], [batch, width] or [batch, token, width]. Logits have their own axes for the width."""

    def combine(self, activation: Tensor, value: Tensor) -> Tensor: ...


class RoutingEdit(Edit, Protocol):
    """Its values are coefficients, from which it makes a bias on attention logits."""

    skip: int  # how many of a prompt's first keys get no bias

    def project_keys(self, site: Site, keys: Float[Tensor, "batch key width"]) -> Float[Tensor, "batch key rank"]: ...

    def bias(
        self,
        site: Site,
        coefficients: Float[Tensor, "batch rank"],
        queries: Float[Tensor, "batch row width"],
        keys: Float[Tensor, "#batch key rank"],
        own: Bool[Tensor, "batch key"],
    ) -> Float[Tensor, "batch row head key"]: ...


class GatedEdit(Edit, Protocol):
    """Its value at a layer's heads is scaled, for each token and head, by what that head's attention found."""

    def gates(
        self, site: Site, queries: Float[Tensor, "batch row head dim"], log_sums: Float[Tensor, "batch row head"]
    ) -> Float[Tensor, "batch row head"]:
        """`log_sums` has the logarithm of each softmax's denominator."""


def gated(edit: Edit) -> TypeGuard[GatedEdit]:
    return hasattr(edit, "gates")


def routes(edit: Edit) -> TypeGuard[RoutingEdit]:
    return hasattr(edit, "project_keys")


def parts(edit: Edit) -> list[Edit]:
    """The edit, then its follow-up for the generated tokens if it has one."""
    if (follow_up := getattr(edit, "follow_up", None)) is None:
        return [edit]
    if not isinstance(at := getattr(follow_up, "at", None), str) or at != "generated" or len(parts(follow_up)) > 1:
        raise IntervError('A follow-up is one edit of the generated tokens, as in iv.Static(vectors, at="generated").')
    return [edit, follow_up]


def check_edit(anatomy: Anatomy, edit: Edit) -> None:
    """Raise unless the edit fits the model."""
    if not hasattr(edit, "combine"):
        raise IntervError(f"Expected an intervention, not {type(edit).__name__}. Use iv.Static or iv.load(path).")
    if edit.identity is not None:
        edit.identity.require(anatomy)
    for site, width in (pair for part in parts(edit) for pair in part.widths()):
        if site.has_keys and anatomy.width(site) != width:
            raise IntervError(
                f"{site} has {anatomy.width(site)} heads in this model, and the value has {width}. "
                "Give it [head, key] as its last axes, or name one head."
            )
        if anatomy.width(site) != width:
            raise IntervError(
                f"{site} has width {anatomy.width(site)} in this model, but the intervention has {width} there. "
                "Use the model that it was made for."
            )
