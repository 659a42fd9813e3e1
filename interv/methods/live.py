"""Learnable in-context vectors (Peng et al., 2024): a vector at every layer, distilled from demonstrations."""

import torch
from torch import Tensor

from interv.engine.tutor import Lesson
from interv.interventions.base import Intervention
from interv.interventions.static import Static
from interv.methods.lab import Lab
from interv.methods.training import Course, Weights, divergence, train


def fit(lab: Lab, *, epochs: int = 10, kind: str = "resid") -> Intervention:
    sites = lab.sites(kind)
    lab.tutor.prepare(lab.lessons)

    def edit(weights: Weights) -> Static:
        vectors = dict(zip(sites, weights["alpha"][:, None] * weights["vector"], strict=True))
        return Static(vectors, at="all", operation="add_renorm")

    def loss(weights: Weights, batch: list[Lesson]) -> Tensor:
        attempt = lab.tutor.attempt(batch, edit(weights), text=True)
        assert attempt.text_loss is not None
        return divergence(lab.tutor.logits(batch), attempt.logits) + 0.5 * attempt.text_loss

    vectors = 0.01 * torch.randn(len(sites), lab.anatomy.width(sites[0]), generator=lab.random())
    start, rates = {"vector": vectors, "alpha": torch.full([len(sites)], 0.1)}, {"vector": 1e-3, "alpha": 1e-2}
    return train(lab, Course(weights=start, rates=rates, edit=edit, loss=loss, epochs=epochs, batch=8), lab.lessons)
