"""Edits that test what a conditional edit's success is owed to. None of them could be deployed."""

import torch
from jaxtyping import Float
from torch import Tensor

from interv.interventions.base import Intervention
from interv.interventions.conditional import Conditional
from interv.interventions.static import Static
from interv.theory.diagnostics import Subspace


def controls(
    edit: Conditional,
    space: Subspace,
    scale: float,
    change: Float[Tensor, "query width"],
    states: Float[Tensor, "query width"],
    *,
    seed: int,
) -> dict[str, Intervention]:
    """For a single-site edit that is `scale` times `space`, and queries with this true change and these read states.

    Each control has one value for each query, and the edit's own timing and follow-up.
    """
    (site,), random = edit.sites, torch.Generator().manual_seed(seed)
    oracle = scale * space.projected(change, edit.rank)
    values = {
        "oracle": oracle,
        "shuffled": edit.values(states)[site][_derangement(len(states), random)],
        "random": _rotated(oracle, torch.cat([space.mean[None], space.directions[: edit.rank]]), random),
    }
    found: dict[str, Intervention] = {name: Static({site: value}, at=edit.at) for name, value in values.items()}
    for control in found.values():
        control.follow_up = edit.follow_up
    return found


def _derangement(count: int, random: torch.Generator) -> Tensor:
    """A random cycle through all the queries, so that none keeps its own place."""
    order = torch.randperm(count, generator=random)
    return order.roll(1)[order.argsort()]


def _rotated(values: Tensor, span: Tensor, random: torch.Generator) -> Tensor:
    """Values that lie in the span of some rows, moved to a random subspace with all lengths and angles kept."""
    own = torch.linalg.qr(span.double().T).Q
    other, triangle = torch.linalg.qr(torch.randn(own.shape, generator=random, dtype=torch.float64))
    return (values.double() @ own @ (other * triangle.diagonal().sign()).T).float()  # QR alone favours some signs
