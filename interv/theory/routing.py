"""From traced attention logits to a routing edit.

A layer's factors are fitted on the estimation queries with all coefficients at 1. Each predictor query's own
coefficients then follow by least squares, and are the targets of the same predictor that conditional edits use.
"""

from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from interv.interventions.routing import Factors
from interv.theory.predictors import train

Change = Float[Tensor, "query head key"]

_QUERY_DIRECTIONS, _KEY_DIRECTIONS = 32, 64
_PULL = 0.1  # of a coefficient towards 1, relative to a typical query's evidence for it


def _whitening(rows: Tensor, count: int, seed: int) -> Float[Tensor, "direction width"]:
    """The rows' strongest directions about the origin, scaled so that the rows have unit size along each."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        _, sizes, directions = torch.svd_lowrank(rows, q=min(count, *rows.shape), niter=3)
    gains = torch.where(sizes > 1e-4 * sizes[0], len(rows) ** 0.5 / sizes, 0)
    return (directions * gains).T


@dataclass(frozen=True)
class Projections:
    """One layer's zero-shot queries and keys, in the few directions that the fit may use."""

    queries: Float[Tensor, "query direction"]
    keys: Float[Tensor, "query key direction"]  # centred over each query's own, and 0 elsewhere
    query_basis: Float[Tensor, "direction width"]
    key_basis: Float[Tensor, "direction width"]

    @classmethod
    def of(
        cls,
        queries: Float[Tensor, "query width"],
        keys: Float[Tensor, "query key width"],
        own: Bool[Tensor, "query key"],
        *,
        estimation: slice,
        seed: int,
    ) -> "Projections":
        queries, keys = queries.float(), keys.float() * own[:, :, None]
        keys = (keys - keys.sum(dim=1, keepdim=True) / own.sum(dim=1).clamp(min=1)[:, None, None]) * own[:, :, None]
        query_basis = _whitening(queries[estimation], _QUERY_DIRECTIONS, seed)
        key_basis = _whitening(keys[estimation].flatten(0, 1), _KEY_DIRECTIONS, seed)
        return cls(queries @ query_basis.T, keys @ key_basis.T, query_basis, key_basis)

    def terms(self, factors: Factors, part: slice) -> Float[Tensor, "query key rank"]:
        """Each term of the bias, before its coefficient and the heads' gains."""
        return (self.queries[part] @ factors.query.T)[:, None] * (self.keys[part] @ factors.key.T)

    def in_full(self, factors: Factors) -> Factors:
        return Factors(factors.query @ self.query_basis, factors.key @ self.key_basis, factors.heads)


def _first_guess(layer: Projections, wanted: Tensor, part: slice, rank: int, random: torch.Generator) -> Factors:
    """The best bias that is the same for all queries. From small random factors, descent can stall at zero."""
    # The first query direction is what they all share, and as the keys are white this mean is a regression on them.
    shared = einsum(layer.queries[part, 0], layer.keys[part], wanted, "query, query key d, query key head -> d head")
    keys, sizes, heads = torch.linalg.svd(shared / wanted[..., 0].numel(), full_matrices=False)

    def factor(directions: Tensor) -> Tensor:
        spare = torch.randn(rank, directions.shape[1], generator=random) / directions.shape[1] ** 0.5
        return torch.cat([directions * sizes.sqrt()[:, None], 0.1 * spare])[:rank].clone()

    return Factors(torch.eye(1, layer.queries.shape[1]).repeat(rank, 1), factor(keys.T), factor(heads))


@torch.inference_mode(False)
def fit_factors(layer: Projections, change: Change, part: slice, rank: int, *, seed: int) -> Factors:
    """Least squares by gradient descent, in the layer's own directions."""
    random = torch.Generator().manual_seed(seed)
    size = change[part].square().mean().sqrt().clamp(min=1e-12).item()
    wanted = (change[part].float() / size).transpose(1, 2).contiguous()
    layer = Projections(*(tensor.clone() for tensor in vars(layer).values()))  # ordinary, even under inference mode
    factors = _first_guess(layer, wanted, part, rank, random)

    def errors() -> Tensor:
        return (layer.terms(factors, part) @ factors.heads - wanted).square().mean(dim=(1, 2))

    query, key, heads = train(list(factors), errors, len(wanted), random, rate=0.03, steps=300, patience=30)
    return Factors(query, key, heads * size)


def own_coefficients(layer: Projections, factors: Factors, change: Change, part: slice) -> Float[Tensor, "query rank"]:
    """The coefficients that best explain each query's change. A short prompt says little, so they are pulled to 1."""
    terms, heads = layer.terms(factors, part).double(), factors.heads.double()
    gram = (terms.mT @ terms) * (heads @ heads.T)
    left = change[part].double().transpose(1, 2) - terms @ heads
    evidence = einsum(terms, left @ heads.T, "query key rank, query key rank -> query rank")
    pull = _PULL * gram.diagonal(dim1=1, dim2=2).mean(dim=0).clamp(min=1e-30)
    return (1 + torch.linalg.solve(gram + pull.diag(), evidence)).float()
