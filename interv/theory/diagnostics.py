"""The diagnostics, as plain functions of tensors. A ratio with nothing to divide by is None."""

import math
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

Change = Float[Tensor, "query width"]

VARIANCE_KEPT = 0.9
MAX_RANK = 32


def _share(part: Tensor, whole: Tensor) -> float | None:
    return float(part / whole) if whole > 0 else None


def r_squared(actual: Tensor, predicted: Tensor, baseline: Tensor) -> float | None:
    """1 less the squared error of `predicted` over that of `baseline`. Not clipped."""
    error, spread = ((actual.double() - each).square().sum() for each in (predicted, baseline))
    return _share(spread - error, spread)


def sharedness(change: Change) -> float | None:
    """Fraction of the change's energy that all queries have in common."""
    change = change.double()
    return _share(change.mean(dim=0).square().sum(), change.square().sum(dim=1).mean())


def effective_rank(variances: Float[Tensor, " direction"]) -> float | None:
    """The participation ratio: k for k equally strong directions."""
    return _share(variances.sum().square(), variances.square().sum())


def dispersion(recoveries: Float[Tensor, " site"]) -> float | None:
    """κ, the normalised entropy of positive recoveries: 0 if one site carries the effect, 1 if all do equally."""
    support = recoveries.double().clamp(min=0)
    if len(support) < 2 or not support.sum() > 0:
        return None
    return float(torch.special.entr(support / support.sum()).sum()) / math.log(len(support))


@dataclass(frozen=True)
class Subspace:
    """A change's shared component, and the principal directions of what is left, strongest first."""

    mean: Float[Tensor, " width"]
    directions: Float[Tensor, "direction width"]  # at most MAX_RANK
    variances: Float[Tensor, " all_directions"]

    @classmethod
    def fit(cls, change: Change) -> "Subspace":
        mean = change.double().mean(dim=0)
        centred = change.double() - mean
        # There are far fewer queries than features, so the queries' Gram matrix is the small problem.
        energies, loadings = (part.flip(-1) for part in torch.linalg.eigh(centred @ centred.T))
        real = energies > 1e-12 * change.double().square().sum()  # below this lies float32 rounding
        directions = (loadings[:, real].T[:MAX_RANK] @ centred) / energies[real][:MAX_RANK, None].sqrt()
        # A direction's sign is arbitrary: make its largest entry positive.
        directions *= directions.gather(1, directions.abs().argmax(dim=1, keepdim=True)).sign()
        return cls(mean.float(), directions.float(), energies[real] / len(change))

    @property
    def rank(self) -> int:
        """The fewest directions that explain 90% of the variance, up to 32."""
        before = self.variances.cumsum(dim=0) - self.variances
        return min(int((before < VARIANCE_KEPT * self.variances.sum()).sum()), MAX_RANK)

    def coefficients(self, change: Change, rank: int) -> Float[Tensor, "query rank"]:
        return (change.float() - self.mean) @ self.directions[:rank].T

    def projected(self, change: Change, rank: int) -> Change:
        """The shared component, and the part of each query's own change that lies in the first directions."""
        return self.mean + self.coefficients(change, rank) @ self.directions[:rank]

    def randomised(self, seed: int) -> "Subspace":
        """With the same mean and rank, and directions that owe nothing to the change."""
        noise = torch.randn(len(self.mean), self.rank, generator=torch.Generator().manual_seed(seed))
        return replace(self, directions=torch.linalg.qr(noise).Q.T)

    def reconstruction(self, held_out: Change) -> float | None:
        """How much of new queries' variation about the shared component lies in the basis."""
        return r_squared(held_out, self.projected(held_out, self.rank), self.mean)
