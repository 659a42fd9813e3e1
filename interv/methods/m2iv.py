"""In the style of M²IV (Li et al., 2025): distilled vectors at every attention and MLP output.

Its code and its loss weights were not available, so the weights and rates are those of LIVE.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interv.engine.tutor import Lesson
from interv.interventions.base import Intervention
from interv.interventions.static import Static
from interv.methods.lab import Lab
from interv.methods.training import Course, Weights, divergence, train

_OFF_DIAGONAL = 0.005


def discord(attention: Float[Tensor, "token width"], mlp: Float[Tensor, "token width"]) -> Tensor:
    """How far the two branches' cross-correlation is from the identity, for each feature."""
    ours, theirs = (normalize(each - each.mean(dim=0), dim=0) for each in (attention, mlp))
    same = (matrix := ours.T @ theirs).diagonal()
    return ((1 - same).square().sum() + _OFF_DIAGONAL * (matrix.square().sum() - same.square().sum())) / len(same)


def fit(lab: Lab, *, epochs: int = 10, synergy: float = 0.0) -> Intervention:
    sites = lab.sites("attn", "mlp")
    lab.tutor.prepare(lab.lessons)

    def edit(weights: Weights) -> Static:
        return Static(dict(zip(sites, weights["alpha"][:, None] * weights["vector"], strict=True)), at="all")

    def loss(weights: Weights, batch: list[Lesson]) -> Tensor:
        attempt = lab.tutor.attempt(batch, edit(weights), sites if synergy else ())
        states = list(attempt.states.values())
        apart = sum(map(discord, states[::2], states[1::2])) / (len(sites) // 2)
        return divergence(lab.tutor.logits(batch), attempt.logits) + 0.5 * attempt.loss + synergy * apart

    depths = torch.tensor([site.layer / len(lab.anatomy.blocks) for site in sites])
    start = {
        "vector": 0.01 * torch.randn(len(sites), lab.anatomy.hidden_size, generator=lab.random()),
        "alpha": 0.1 * depths.where(torch.tensor([site.kind == "mlp" for site in sites]), 1 - depths),
    }
    rates = {"vector": 1e-3, "alpha": 1e-2}
    return train(lab, Course(weights=start, rates=rates, edit=edit, loss=loss, epochs=epochs, batch=8), lab.lessons)
